// A thread's scores as pairs of a query and a key, whichever of the two the block owns.
#pragma once

#include "cuda/device/layout/fragment.hpp"
#include "cuda/device/layout/sequence.hpp"
#include "cuda/device/score/function.hpp"

namespace rapt::gpu {

inline constexpr int held_queries = variant::owns_keys ? Scores::held_columns : held_rows;
inline constexpr int held_keys = variant::owns_keys ? held_rows : Scores::held_columns;

/// One of a thread's pairs, by the numbers of its query and its key among those that it holds.
struct Pair {
  int q;
  int k;

  constexpr int row() const { return variant::owns_keys ? k : q; }
  constexpr int column() const { return variant::owns_keys ? q : k; }
  constexpr int number() const { return q * held_keys + k; }
};

/// A bit for each of a thread's pairs.
class PairSet {
  static_assert(held_queries * held_keys <= 64);

 public:
  static constexpr PairSet all() { return PairSet(~std::uint64_t{0}); }

  constexpr PairSet() = default;

  constexpr bool empty() const { return bits_ == 0; }
  constexpr bool has(Pair pair) const { return (bits_ >> pair.number() & 1) != 0; }
  constexpr void add(Pair pair, bool is_in) { bits_ |= std::uint64_t{is_in} << pair.number(); }

  /// `keys` has a bit for each held key.
  constexpr void add_query(int q, std::uint32_t keys) {
    bits_ |= std::uint64_t{keys} << Pair{q, 0}.number();
  }

  RAPT_INLINE Pair first() const {
    const auto low = static_cast<std::uint32_t>(bits_);
    const int n =
        low != 0 ? lowest_bit(low) : 32 + lowest_bit(static_cast<std::uint32_t>(bits_ >> 32));
    return {n / held_keys, n % held_keys};
  }

 private:
  constexpr explicit PairSet(std::uint64_t bits) : bits_(bits) {}

  std::uint64_t bits_ = 0;
};

template <class Visit>
RAPT_INLINE void for_each_pair(const Visit& visit) {
  RAPT_UNROLLED
  for (int q = 0; q < held_queries; ++q) {
    RAPT_UNROLLED
    for (int k = 0; k < held_keys; ++k) visit(Pair{q, k});
  }
}

struct Query {
  int head;
  int token;
};

/// The block's own rows against one tile. A block that owns queries has a KV head's rows. One that
/// owns keys meets the tokens of one `head` at a time.
struct Cell {
  const Sequence& s;
  int head;
  int first_query;  ///< A row, or for a block that owns keys a token.
  int first_key;
  bool is_partial;  ///< If not, every pair exists and is visible.

  /// Where a thread's kth key lies in the cell, and how far that is from its first.
  RAPT_INLINE static int key_offset(int k) {
    return variant::owns_keys ? row_offset(k) : column_offset(k);
  }
  RAPT_INLINE static int key_step(int k) { return key_offset(k) - key_offset(0); }

  /// These may lie past the sequence's end.
  RAPT_INLINE int key(int k) const { return first_key + key_offset(k); }
  RAPT_INLINE Query query(int q) const {
    if constexpr (variant::owns_keys) {
      return {head, first_query + column_offset(q)};
    } else {
      const int row = first_query + row_offset(q);
      return {s.head_of(row), s.token_of(row)};
    }
  }

  RAPT_INLINE Point point(Pair pair) const {
    const Query of = query(pair.q);
    return {s.number, of.head, static_cast<Position>(s.first_position + of.token),
            s.key_number(key(pair.k))};
  }

  RAPT_INLINE char* element(const Array& array, Pair pair) const {
    const Query of = query(pair.q);
    return s.element(array, of.head, of.token, key(pair.k));
  }
};

}  // namespace rapt::gpu
