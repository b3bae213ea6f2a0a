// Evaluates a mask function over a whole block, 64 pairs at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "expr/normal_form.hpp"
#include "mask/block.hpp"

namespace rapt::mask {

struct NodeValues;

/// An evaluator never changes, so threads may share it, each with scratch memory of its own.
class Evaluator {
 public:
  /// A word for each position, in the scratch memory.
  struct Answer {
    const Word* seen;
    const Word* faults;  ///< Null if the bounds rule faults out, or there are no bounds.
  };

  /// Serves the pairs of the form's region. The function's tables must outlive the evaluator.
  explicit Evaluator(expr::NormalForm form);

  const expr::NormalForm& form() const noexcept { return form_; }
  std::size_t scratch_bytes() const noexcept { return scratch_bytes_; }

  /// Whether the answer for (p, j) is always the one for (p - 1, j - 1).
  bool slides() const noexcept {
    return form_.variations[form_.answer] == expr::Variation::by_diagonal;
  }

  /// `bounds` is empty, or has each node's over the pairs that matter, and then the nodes that they
  /// settle cost nothing. The bits of other pairs, of those outside the hull, and of faulty ones
  /// mean nothing. `scratch` is aligned to 8 bytes.
  Answer evaluate(const Block& block, std::span<const expr::Bounds> bounds,
                  std::byte* scratch) const noexcept;

  /// Bits that are the same for equal numbers.
  using Numbers = std::array<std::uint64_t, block_size>;

  /// For a function whose answer is a number that varies with the query alone, or the key alone:
  /// that number for each of the block's positions, or keys.
  Numbers numbers(const Block& block, std::byte* scratch) const noexcept;

 private:
  struct Step {
    bool is_read_by_row = false;  ///< The node is an output, or feeds one that varies by pair.
    std::size_t lanes = 0;        ///< Where a number's values lie in the scratch memory.
  };

  /// Lays out the nodes' values, and marks those that the answer and `fault` need.
  NodeValues* specialise(std::span<const expr::Bounds> bounds, std::optional<expr::Id> fault,
                         std::byte* scratch) const noexcept;

  expr::NormalForm form_;
  std::vector<Step> steps_;
  bool is_narrow_ = true;    ///< Whether 32 bits hold every integer.
  Index band_ = block_size;  ///< How many rows are held at once of the numbers that vary by pair.
  std::size_t scratch_bytes_ = 0;
};

}  // namespace rapt::mask
