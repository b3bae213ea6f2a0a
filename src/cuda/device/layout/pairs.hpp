// A thread's scores as pairs of a query and a key, whichever of the two the block owns. The
// family has included its layout.
#pragma once

#include "cuda/device/layout/sequence.hpp"
#include "cuda/device/score/function.hpp"

namespace rapt::gpu {

inline constexpr int held_queries = variant::owns_keys ? Scores::held_columns : held_rows;
inline constexpr int held_keys = variant::owns_keys ? held_rows : Scores::held_columns;

/// One of a thread's pairs, by the numbers of its query and its key among those that it holds.
struct Pair {
  int q;
  int k;

  static constexpr Pair numbered(int n) {
    constexpr int columns = Scores::held_columns;
    return variant::owns_keys ? Pair{n % columns, n / columns} : Pair{n / columns, n % columns};
  }

  constexpr int row() const { return variant::owns_keys ? k : q; }
  constexpr int column() const { return variant::owns_keys ? q : k; }
  constexpr int number() const { return row() * Scores::held_columns + column(); }

  RAPT_INLINE Real& in(Scores& scores) const { return scores.at(row(), column()); }
};

/// A bit for each of a thread's pairs.
class PairSet {
  static constexpr int columns = Scores::held_columns;
  static constexpr int size = held_rows * columns;
  static constexpr int words = (size + 31) / 32;
  static constexpr std::uint32_t full_word = size < 32 ? (1U << size % 32) - 1 : ~0U;
  static_assert(size <= 64 && columns < 32);

 public:
  static constexpr PairSet all() {
    PairSet set;
    for (std::uint32_t& word : set.bits_) word = full_word;
    return set;
  }

  constexpr bool empty() const { return (bits_[0] | bits_[words - 1]) == 0; }
  constexpr bool is_all() const { return (bits_[0] & bits_[words - 1]) == full_word; }

  constexpr bool has(Pair pair) const { return (from(pair.number()) & 1) != 0; }

  /// A bit for each of a row's columns, from the lowest on. Other bits follow them.
  constexpr std::uint32_t row(int r) const { return from(r * columns); }

  constexpr void add(Pair pair, bool is_in) { flip(pair.number(), is_in ? 1 : 0); }
  constexpr void remove(Pair pair, bool is_out) {
    flip(pair.number(), is_out && has(pair) ? 1 : 0);
  }

  /// Adds the held columns from `begin` up to `end` to a row that has none.
  constexpr void add_run(int r, int begin, int end) {
    flip(r * columns, ((1U << end) - 1) & ~0U << begin);
  }

  RAPT_INLINE Pair first() const {
    return Pair::numbered(bits_[0] != 0 ? lowest_bit(bits_[0]) : 32 + lowest_bit(bits_[words - 1]));
  }

 private:
  // These choose a word by selecting, since an index would move the set out of its registers.
  constexpr std::uint32_t from(int n) const {
    return (n < 32 ? bits_[0] : bits_[words - 1]) >> n % 32;
  }
  constexpr void flip(int n, std::uint32_t bits) {
    bits_[0] ^= words == 1 || n < 32 ? bits << n % 32 : 0;
    if constexpr (words > 1) bits_[words - 1] ^= n < 32 ? 0 : bits << n % 32;
  }

  std::uint32_t bits_[words] = {};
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
/// owns keys visits the tokens of one `head` at a time.
struct Cell {
  const Sequence& s;
  int head;
  int first_query;  ///< A row, or for a block that owns keys a token.
  int first_key;
  bool is_partial;  ///< If not, every column exists and is visible to each row that exists.

  /// Where a thread's kth key lies in the cell, and how far that is from its first.
  RAPT_INLINE static int key_offset(int k) {
    return variant::owns_keys ? row_offset(k) : column_offset(k);
  }
  RAPT_INLINE static int key_step(int k) {
    return variant::owns_keys ? row_step(k) : column_step(k);
  }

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
