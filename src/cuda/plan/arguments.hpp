// Builds a kernel's parameter from checked operands.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "core/operand.hpp"
#include "portable/calls.hpp"

namespace rapt::cuda {

/// A parameter holds at most 32,764 bytes.
inline constexpr int max_argument_words = 3800;

/// Collects the kernel arguments whose number varies, without allocating, and describes the arrays
/// that refer to them.
class Arguments {
 public:
  explicit Arguments(const Dims& batch) : batch_(batch) {}

  /// Throws UnsupportedError past the limit.
  void add(Index word);
  void add(const void* address) { add(reinterpret_cast<Index>(address)); }
  void add(const gpu::Array& array);

  /// A tangent kernel's arguments begin with its gpu::Tangents, whose arrays may add words of their
  /// own. So the room is made first, and filled last.
  static constexpr int tangent_words = sizeof(gpu::Tangents) / sizeof(Index);
  void make_room_for_tangents() { size_ = tangent_words; }
  void set(const gpu::Tangents& tangents);

  gpu::Array array(const Operand& operand);
  gpu::Array array(const MutableOperand& operand) {
    return array(Operand{operand.name, operand.tensor, operand.axes});
  }

  /// `values` has one for each head, all alike, or none.
  gpu::Scale scale(const std::vector<double>& values, const Operand& device_metadata);

  const Dims& batch() const { return batch_; }
  int size() const { return size_; }
  std::span<const Index> all() const { return {words_.data(), static_cast<std::size_t>(size_)}; }

 private:
  Dims batch_;
  int size_ = 0;
  std::array<Index, max_argument_words> words_;  // Only the first `size_` are set.
};

gpu::Number number_of(double value);

/// Whether its rows are whole pieces of `bytes`, each aligned to that.
bool has_aligned_rows(const Operand& operand, int bytes);

}  // namespace rapt::cuda
