// Brings each tile to shared memory while the one before it is used.
#pragma once

#include "cuda/device/sm80/matrix.hpp"
#include "cuda/device/utility/widen.hpp"

namespace rapt::gpu {

/// Hands out shared memory.
struct Arena {
  Shared free = 0;

  RAPT_INLINE Shared take(int bytes) { return (free += bytes) - bytes; }
};

template <int width, class Rows>
using OwnRows = Matrix<block_rows, width, Rows::type>;

/// The block's own rows. They have arrived once the first tile has.
template <int width, class Rows>
RAPT_INLINE OwnRows<width, Rows> own_rows(Arena& arena, const Rows& from, Range rows) {
  using Own = OwnRows<width, Rows>;
  const Own matrix{arena.take(Own::bytes)};
  const Span span{rows.begin, rows.end};
  typename Own::Threads::Starts starts;
  RAPT_UNROLLED
  for (int turn = 0; turn < Own::Threads::turns; ++turn) {
    starts.of[turn] = from[from.locate(span.row(Own::Threads::row(turn)))] +
                      Own::Threads::template indent<Rows>();
  }
  matrix.template request<Rows::type>(starts, span, from.channels);
  return matrix;
}

/// Tiles of two arrays, K and V or else Q and dO, in two stages with one barrier for each tile.
/// With 8-bit numbers one stage receives them, and the other holds them widened, which takes a
/// second barrier. An array that it does not hold takes no memory, and is not read.
template <class Rows, class ValueRows = Rows, bool holds_keys = true, bool holds_values = true>
class Pipeline {
  static_assert(Rows::type == ValueRows::type);

  static constexpr bool widens = size_of(Rows::type) == 1;
  static constexpr int narrowing = widens ? 2 : 1;
  static constexpr int pieces =
      lesser(pieces_for(variant::key_width), pieces_for(variant::value_width));

  // Keys must have the type of the queries. Values widen to float16, which is the cheaper way.
  using Keys =
      Matrix<tile_columns, holds_keys ? variant::key_width : 0, variant::query_type, pieces>;
  using Values = Matrix<tile_columns, holds_values ? variant::value_width : 0,
                        widens ? Element::f16 : Rows::type, pieces>;
  using Threads = typename Keys::Threads;

  static constexpr int term_bytes = sizeof(RowTerms<float>);
  static constexpr int stage_bytes =
      Keys::bytes + Values::bytes + (variant::owns_keys ? tile_columns * term_bytes : 0);

 public:
  /// Where a tile lies. It is found before the wait for the last, which hides the reads of pages.
  struct Source {
    Span span;
    typename Threads::Starts starts[2];
    int key_size;
    int value_size;
    const RowTerms<float>* terms;
  };

  /// `terms` is for a pipeline of queries.
  RAPT_INLINE static Source locate(const Rows& keys, const ValueRows& values, const Span& span,
                                   const RowTerms<float>* terms = nullptr) {
    Source source{span, {}, keys.channels, values.channels, terms};
    if constexpr (Rows::is_evenly_spaced) {
      RAPT_UNROLLED
      for (int turn = 0; turn < Threads::turns; ++turn) {
        // The step from a thread's row of the first tile is the same for the whole block.
        const int rows = span.first + turn * Threads::step;
        source.starts[0].of[turn] = origin(keys, Threads::row(0)) + keys.offset_of(rows);
        source.starts[1].of[turn] = origin(values, Threads::row(0)) + values.offset_of(rows);
      }
    } else {
      // The threads that share some rows each look up one, and tell the others.
      static_assert(Threads::turns <= pieces);
      const auto at = keys.locate(span.row(Threads::row(lane() % Threads::turns)));
      const Index offsets[2] = {keys.offset_of(at), values.offset_of(at)};
      RAPT_UNROLLED
      for (int turn = 0; turn < Threads::turns; ++turn) {
        const int finder = lane() / pieces * pieces + turn;
        source.starts[0].of[turn] = origin(keys, {}) + from_lane(offsets[0], finder);
        source.starts[1].of[turn] = origin(values, {}) + from_lane(offsets[1], finder);
      }
    }
    return source;
  }

  RAPT_INLINE explicit Pipeline(Arena& arena)
      : ready_(arena.take(stage_bytes)), filling_(arena.take(stage_bytes / narrowing)) {}

  /// Starts to copy a tile, when none is on its way.
  RAPT_INLINE void request(const Source& tile) {
    landing_keys().template request<Rows::type>(tile.starts[0], tile.span, tile.key_size);
    landing_values().template request<Rows::type>(tile.starts[1], tile.span, tile.value_size);
    if (const int n = thread_index(); variant::owns_keys && n < tile_columns) {
      copy_async<term_bytes>(place_of_terms(filling_, n), tile.terms + (tile.span.first + n),
                             tile.span.has(n));
    }
    commit_copies();
  }

  /// Makes the tile that was last requested the current one, and requests `next` if there is one.
  RAPT_INLINE void advance(const Source& next, bool has_next) {
    await_copies<0>();
    if constexpr (widens) {
      // A thread widens what it copied itself. Once that is in its registers the next copy may
      // start, so the memory stays busy while it converts.
      const Landed<Keys> narrow_keys(landing_keys());
      const Landed<Values> narrow_values(landing_values());
      if (has_next) request(next);
      sync_block();
      narrow_keys.widen_into(keys());
      narrow_values.widen_into(values());
      sync_block();
    } else {
      sync_block();
      follow(next, has_next);
    }
  }

  /// Advances just after another pipeline has, whose wait and barrier serve both.
  RAPT_INLINE void follow(const Source& next, bool has_next) {
    const Shared used = ready_;
    ready_ = filling_;
    filling_ = used;
    if (has_next) request(next);
  }

  /// The block's own rows may still be on their way, if it visited no tile.
  RAPT_INLINE static void finish() {
    commit_copies();
    await_copies<0>();
  }

  /// The current tile's array with the channels of a key, and the one with those of a value.
  RAPT_INLINE Keys keys() const { return {ready_}; }
  RAPT_INLINE Values values() const { return {ready_ + Keys::bytes}; }

  RAPT_INLINE RowTerms<float> terms(int column) const {
    return load_shared<RowTerms<float>>(place_of_terms(ready_, column));
  }

 private:
  /// A thread's 8-bit pieces of a tile.
  template <class Wide>
  class Landed {
   public:
    RAPT_INLINE explicit Landed(const Wide& narrow) {
      Wide::for_each_own_piece([&](int n, int /*turn*/, int /*slab*/, int at) {
        pieces_[n] = load_shared<EightBytes>(narrow.first + at / 2);
      });
    }

    RAPT_INLINE void widen_into(const Wide& wide) const {
      Wide::for_each_own_piece([&](int n, int /*turn*/, int /*slab*/, int at) {
        store_shared(wide.first + at, widened<Rows::type, Wide::is_bfloat16>(pieces_[n]));
      });
    }

   private:
    EightBytes pieces_[greater(Wide::own_pieces, 1)];
  };

  /// This thread's first piece of a row.
  template <class Any>
  RAPT_INLINE static const char* origin(const Any& rows, decltype(rows.locate(0)) at) {
    return settled(rows[at] + Threads::template indent<Any>());
  }

  RAPT_INLINE Keys landing_keys() const { return {filling_}; }
  RAPT_INLINE Values landing_values() const { return {filling_ + Keys::bytes / narrowing}; }

  RAPT_INLINE static Shared place_of_terms(Shared stage, int column) {
    return stage + Keys::bytes + Values::bytes + column * term_bytes;
  }

  Shared ready_;
  Shared filling_;
};

}  // namespace rapt::gpu
