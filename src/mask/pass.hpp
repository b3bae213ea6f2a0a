// Computes one node of a mask function for one block.
//
// The pass works on lines of 64 pairs. Lines 0 to 63 are the block's rows, and line -1 is its left
// edge, from the bottom up. That edge and the top row meet every row, key and diagonal. So a node
// that does not vary by pair is computed on them alone, in 127 lanes that share the corner:
//
//     lane     0   1  ...  62  63  64  ...  126
//     row     63  62  ...   1   0   0  ...    0
//     key      0   0  ...   0   0   1  ...   63
//
// Row r of a node that varies by diagonal is then the 64 lanes from 63 - r on.
#pragma once

#include <array>
#include <cstddef>

#include "expr/normal_form.hpp"
#include "mask/block.hpp"
#include "mask/table_read.hpp"

namespace rapt::mask {

using expr::Variation;

inline constexpr Index left_edge = -1;
inline constexpr Index corner_lane = block_size - 1;

/// The lines on which a node that does not vary by pair is computed.
inline Range edges_of(Variation variation) noexcept {
  if (variation == Variation::by_row) return {left_edge, 0};
  return {variation == Variation::by_diagonal ? left_edge : 0, 1};
}

/// A bit for each pair of each line.
class LineWords {
 public:
  Word& operator[](Index line) noexcept { return words_[line - left_edge]; }
  const Word& operator[](Index line) const noexcept { return words_[line - left_edge]; }

  /// From the lines of `edges_of`, fills in the left edge and the first `rows` rows.
  void spread(Variation variation, Index rows) noexcept {
    LineWords& words = *this;
    if (variation == Variation::by_row) {
      Word left = words[left_edge];
      for (Index row = 0; row < rows; ++row, left <<= 1) words[row] = 0 - (left >> corner_lane);
    } else if (variation == Variation::by_diagonal) {
      Word left = words[left_edge];
      Word word = words[0];
      for (Index row = 1; row < rows; ++row) {
        left <<= 1;
        words[row] = word = word << 1 | left >> corner_lane;
      }
    } else {
      words[left_edge] = all_bits_if((words[0] & 1) != 0);
      for (Index row = 1; row < rows; ++row) words[row] = words[0];
    }
  }

 private:
  std::array<Word, block_size + 1> words_;
};

struct NodeValues {
  bool is_needed;
  bool is_settled;
  Variation variation;  ///< `none` if it is settled.
  Index band_mask;      ///< The rows held of a number that varies by pair, less 1.
  void* lanes;          ///< A number's.
  Word repeats;         ///< For a number that varies by pair: the rows equal to the one above.
  LineWords bits;       ///< A bool's.

  /// Where a line is written, and read unless it has a single value.
  template <class T>
  T* lanes_of(Index line) const noexcept {
    T* first = static_cast<T*>(lanes);
    if (variation == Variation::by_pair) return first + (line & band_mask) * block_size;
    if (variation == Variation::none || variation == Variation::by_key) return first + corner_lane;
    return line == left_edge ? first : first + corner_lane - line;
  }

  template <class T>
  Operand<T> operand(Index line) const noexcept {
    const Variation constant_along = line == left_edge ? Variation::by_key : Variation::by_row;
    return {lanes_of<T>(line), variation == Variation::none || variation == constant_along};
  }
};

struct Pass {
  const expr::Graph& function;
  Block block;
  NodeValues* values;  ///< One for each node.
  bool is_narrow;      ///< Whether integers are held in 32 bits.
};

/// Gives its value to a node that does not vary.
void set_constant(const Pass& pass, expr::Id id, expr::Value value) noexcept;

/// Computes a node on some lines, on which its operands have been computed.
void compute(const Pass& pass, expr::Id id, Range lines) noexcept;

}  // namespace rapt::mask
