// A decoding step as flash-attn spells it: where its sequences lie in a cache, where their new
// tokens go, and how those are rotated. The host and a GPU's kernels follow the same rules.
#pragma once

#include "portable/arguments.hpp"
#include "portable/checks.hpp"
#include "portable/launch.hpp"

namespace rapt::gpu {

struct Append : Launch {
  /// q or k.
  struct Rotation {
    Array from;
    Array to;
    Index tokens;  ///< In each sequence.
    Index heads;
    Index step;  ///< From one token's position to the next one's: 1, or 0 if they share one.
  };

  Index sequences;
  Index new_tokens;
  Array filled;  ///< If it is absent, every sequence has `common_filled` tokens.
  Index common_filled;
  Array rows;  ///< Of the table. If it is absent, sequence b has row b.
  Array padding;

  /// A dense cache has no table. Each of its rows is then the one page of a sequence.
  Array table;
  Index table_rows;
  Index table_columns;
  Index page_size;
  Index pool;

  Rotation rotations[2];
  Array cos;
  Array sin;
  Index angles;     ///< The rows of cos and sin.
  Index positions;  ///< How many of those each sequence uses.
  int pairs;
  int channels;
  bool is_interleaved;

  /// What the write and the attention are given. The last three are null where none is needed.
  Index* lengths;
  Index* slots;
  Index* pages;
  std::uint8_t* key_mask;

  std::uint64_t* is_faulty;  ///< On a GPU, a word that starts as zero.

  constexpr Index capacity() const { return table_columns * page_size; }
};

/// The length that marks a sequence as faulty. Attention gives NaN for it.
inline constexpr Index faulty_length = -1;

/// `read(address, type)` gives an integer.
template <class Read>
class AppendedSequence {
 public:
  constexpr AppendedSequence(const Append& call, Index b, const Read& read)
      : call_(call),
        read_(read),
        b_(b),
        row_(own(call.rows, b)),
        filled_(own(call.filled, call.common_filled)),
        padding_(own(call.padding, 0)) {}

  /// `require` takes a Check, and returns whether that holds.
  template <class Require>
  constexpr bool check(const Require& require) const {
    const Index room = call_.capacity() - call_.new_tokens;
    return require({filled_ >= 0 && filled_ <= room,
                    {FaultKind::filled, {b_, filled_, call_.capacity(), call_.new_tokens}}}) &&
           require({row_ >= 0 && row_ < call_.table_rows,
                    {FaultKind::cache_row, {b_, row_, call_.table_rows}}}) &&
           require({padding_ >= 0 && padding_ <= length(),
                    {FaultKind::padding, {b_, padding_, length()}}}) &&
           require({call_.positions == 0 || filled_ + call_.positions <= call_.angles,
                    {FaultKind::angles, {call_.angles, filled_ + call_.positions - 1}}});
  }

  /// The rest is for a sequence that has passed `check`.
  constexpr Index length() const { return filled_ + call_.new_tokens; }
  constexpr Index pages_reached() const {
    return length() == 0 ? 0 : (length() - 1) / call_.page_size + 1;
  }
  constexpr checks::Check check_page(Index n) const {
    return checks::page(b_, n, page(n), length(), call_.pool);
  }

  constexpr Index page(Index n) const {
    const Array& table = call_.table;
    if (table.data == nullptr) return row_;
    return read_(table.data + (row_ * table.entry_stride + n * table.column_stride), table.type);
  }

  constexpr Index slot(Index token) const {
    const Index key = filled_ + token;
    return page(key / call_.page_size) * call_.page_size + key % call_.page_size;
  }

  /// Positions matter only by their differences, so padding is keys that do not exist.
  constexpr bool has_key(Index key) const { return key >= padding_; }

  constexpr Index position(const Append::Rotation& rotation, Index token) const {
    return filled_ + token * rotation.step;
  }

 private:
  constexpr Index own(const Array& array, Index otherwise) const {
    return array.data == nullptr ? otherwise
                                 : read_(array.data + b_ * array.entry_stride, array.type);
  }

  const Append& call_;
  Read read_;
  Index b_;
  Index row_;
  Index filled_;
  Index padding_;
};

/// The channels of a head's nth pair.
struct ChannelPair {
  int first;
  int second;
};

constexpr ChannelPair channel_pair(int n, int pairs, bool is_interleaved) {
  return is_interleaved ? ChannelPair{2 * n, 2 * n + 1} : ChannelPair{n, n + pairs};
}

template <class Real>
constexpr void rotate(Real& first, Real& second, Real cos, Real sin) {
  const Real turned = first * cos - second * sin;
  second = first * sin + second * cos;
  first = turned;
}

}  // namespace rapt::gpu
