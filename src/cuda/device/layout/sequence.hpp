// One sequence of a call, as every attention kernel sees it, whatever the layout and the storage.
// A KV head's rows are numbered token · group + (the query head's place in its group). With chosen
// rows they are instead the chosen tokens of one query head, in rising order.
#pragma once

#include "cuda/device/utility/elements.hpp"
#include "portable/calls.hpp"

namespace rapt::gpu {

using Call = Parameter<Attention>;

/// One KV head of one sequence.
struct Sequence : Placement {
  const Call& call;
  int place;   ///< Among the placements.
  int number;  ///< b, which is 0 for padding.
  int kv_head;
  int chosen_head;
  Range ahead;  ///< The band: query i sees a key if key - i lies here.

  RAPT_INLINE Sequence(const Call& of, int n, int head, int chosen = 0)
      : Placement(of.batch.placements == nullptr ? of.batch.alike : of.batch.placements[n]),
        call(of),
        place(n),
        number(number_of(of.batch, n)),
        kv_head(head),
        chosen_head(chosen),
        ahead{bounded(diagonal(0) - of.band_left), bounded(diagonal(0) + of.band_right + 1)} {}

  /// The same sequence, read anew. Stores and rare branches use this, so that the main loop need
  /// not keep in registers what only they use.
  RAPT_INLINE Sequence read_again() const {
    return {call, pinned(place), pinned(kv_head), chosen_head};
  }

  /// The number j by which functions, block masks and dropout know a key. All else counts from the
  /// first key that the call holds.
  RAPT_INLINE int key_number(int key) const { return call.batch.key_origin + key; }

  /// The key that is level with a query, so that p - j is diagonal(token) - key. It need not exist.
  RAPT_INLINE Index diagonal(int token) const { return first_position - key_number(0) + token; }

  RAPT_INLINE int rows() const {
    return variant::has_chosen_rows ? call.chosen.row_count : queries * call.group.value;
  }
  RAPT_INLINE int first_head() const {
    return variant::has_chosen_rows ? chosen_head : kv_head * call.group.value;
  }
  RAPT_INLINE Range heads() const {
    return {first_head(), first_head() + (variant::has_chosen_rows ? 1 : call.group.value)};
  }

  /// A row past the last has a token past the last, and one of the heads.
  RAPT_INLINE int token_of(int row) const {
    if (variant::has_chosen_rows) return row < rows() ? call.chosen.tokens[row] : queries;
    return call.group.quotient(row);
  }
  RAPT_INLINE int head_of(int row) const {
    if (variant::has_chosen_rows) return chosen_head;
    return first_head() + row - token_of(row) * call.group.value;
  }
  RAPT_INLINE Range tokens_of(Range own) const {
    return {token_of(own.begin), token_of(own.end - 1) + 1};
  }

  /// The keys that the band shows to at least one of these queries, and the other way round.
  RAPT_INLINE Range keys_in_band(Range tokens) const {
    if (health != Health::sound) return {0, 0};
    return Range{tokens.begin + ahead.begin, tokens.end - 1 + ahead.end}.within({0, keys});
  }
  RAPT_INLINE Range tokens_in_band(Range own) const {
    if (health != Health::sound) return {0, 0};
    return Range{own.begin - ahead.end + 1, own.end - ahead.begin}.within({0, queries});
  }

  /// The keys that the band shows to all of these queries, and the other way round.
  RAPT_INLINE Range keys_seen_by_all(Range tokens) const {
    return {tokens.end - 1 + ahead.begin, tokens.begin + ahead.end};
  }
  RAPT_INLINE Range tokens_that_see_all(Range own) const {
    return {own.end - ahead.end, own.begin - ahead.begin + 1};
  }

  /// An element of a mask, a bias or the like, whose rows and columns count from this sequence's.
  RAPT_INLINE char* element(const Array& array, int head, int token = 0, int key = 0) const {
    return address_in(call, array, number, head, token, key);
  }

  /// A row of an array that is laid out as q or lse is.
  RAPT_INLINE char* query_row(const Array& array, int row) const {
    return element(array, head_of(row), query_slot + token_of(row));
  }

  /// What results are multiplied by, to show a fault.
  RAPT_INLINE Real taint() const { return health == Health::broken ? not_a_number() : 1; }

 private:
  RAPT_INLINE static int number_of(const Batch& batch, int n) {
    if (!batch.has_packed_queries) return n;
    return n == 0 || n >= batch.count - 1 ? 0 : n - 1;
  }

  RAPT_INLINE static int bounded(Index distance) {
    return static_cast<int>(clamped<Index>(distance, -max_count - 1, max_count + 1));
  }
};

}  // namespace rapt::gpu
