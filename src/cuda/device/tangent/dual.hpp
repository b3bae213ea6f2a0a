// Operands that carry their tangents, and a family's pipeline and products on them. With these the
// main loops run on dual numbers. A tangent that is known to be zero is neither read nor
// multiplied.
#pragma once

#include "cuda/device/main_loop.hpp"

namespace rapt::gpu {

template <class T, bool moves = true, class Tangent = T>
struct Dual {
  T value;
  Tangent tangent;  ///< It means nothing unless the value `moves`.
};

/// A row's terms, with the tangents that a tile needs.
struct DualTerms : RowTerms<Real> {
  Real dot_lse;
  Real dot_delta;

  RAPT_INLINE static DualTerms of(const RowTerms<Real>& terms, const RowTerms<Real>& dot_terms) {
    return {terms, dot_terms.exponent.offset, dot_terms.delta};
  }
};

RAPT_INLINE const Tangents& tangents_of(const Call& call) {
  return *reinterpret_cast<const Tangents*>(call.arguments);
}

/// Where the main loops of a tangent pass find their operands. dO does not move.
struct DualOperands : private Operands {
  using Keys = Dual<KeyRows, variant::moves_keys>;
  using Values = Dual<KeyRows, variant::moves_values>;
  using Terms = DualTerms;

  RAPT_INLINE static Keys keys(const Sequence& s) {
    return {keys_of(s), {s, tangents_of(s.call).k, s.call.key_size, s.kv_head, s.key_slot}};
  }
  RAPT_INLINE static Values values(const Sequence& s) {
    return {values_of(s), {s, tangents_of(s.call).v, s.call.value_size, s.kv_head, s.key_slot}};
  }

  RAPT_INLINE static Dual<Queries, variant::moves_queries> queries(const Sequence& s) {
    return {Operands::queries(s), {s, tangents_of(s.call).q, s.call.key_size}};
  }
  RAPT_INLINE static Dual<GroupRows<variant::grad_out_type>, false> grad_out(const Sequence& s) {
    return {Operands::grad_out(s), Operands::grad_out(s)};
  }
  RAPT_INLINE static Terms terms_of_row(const Sequence& s, int row) {
    return Terms::of(Operands::terms_of_row(s, row),
                     load<RowTerms<Real>>(s.query_row(tangents_of(s.call).row_terms, row)));
  }

  RAPT_INLINE static Dual<HeadRows<variant::query_type>, variant::moves_queries> queries(
      const Sequence& s, int head) {
    return {Operands::queries(s, head),
            {s, tangents_of(s.call).q, s.call.key_size, head, s.query_slot}};
  }
  RAPT_INLINE static Dual<HeadRows<variant::grad_out_type>, false> grad_out(const Sequence& s,
                                                                            int head) {
    return {Operands::grad_out(s, head), Operands::grad_out(s, head)};
  }
  RAPT_INLINE static Dual<const RowTerms<Real>*> terms_of_head(const Sequence& s, int head) {
    return {Operands::terms_of_head(s, head), terms_in(tangents_of(s.call).row_terms, s, head)};
  }
};

template <int width, class Rows, bool moves>
struct Owned<width, Dual<Rows, moves>> {
  using Type = Dual<OwnRows<width, Rows>, moves, OwnRows<moves ? width : 0, Rows>>;
};

template <int width, class Rows, bool moves>
RAPT_INLINE typename Owned<width, Dual<Rows, moves>>::Type own_rows(Arena& arena,
                                                                    const Dual<Rows, moves>& from,
                                                                    Range rows) {
  return {own_rows<width>(arena, from.value, rows),
          own_rows<(moves ? width : 0)>(arena, from.tangent, rows)};
}

/// Two of the family's pipelines, which advance together.
template <class Rows, bool keys_move, class ValueRows, bool values_move>
class Pipeline<Dual<Rows, keys_move>, Dual<ValueRows, values_move>> {
  using OfValues = Pipeline<Rows, ValueRows, true, variant::reads_values>;
  using OfTangents = Pipeline<Rows, ValueRows, keys_move, values_move>;

 public:
  using Source = Dual<typename OfValues::Source, true, typename OfTangents::Source>;

  RAPT_INLINE static Source locate(const Dual<Rows, keys_move>& keys,
                                   const Dual<ValueRows, values_move>& values, const Span& span,
                                   const Dual<const RowTerms<Real>*>& terms = {}) {
    return {OfValues::locate(keys.value, values.value, span, terms.value),
            OfTangents::locate(keys.tangent, values.tangent, span, terms.tangent)};
  }

  RAPT_INLINE explicit Pipeline(Arena& arena) : values_(arena), tangents_(arena) {}

  RAPT_INLINE void request(const Source& tile) {
    values_.request(tile.value);
    tangents_.request(tile.tangent);
  }

  RAPT_INLINE void advance(const Source& next, bool has_next) {
    values_.advance(next.value, has_next);
    tangents_.follow(next.tangent, has_next);
  }

  RAPT_INLINE static void finish() { OfValues::finish(); }

  RAPT_INLINE auto keys() const { return dual<keys_move>(values_.keys(), tangents_.keys()); }
  RAPT_INLINE auto values() const {
    return dual<values_move>(values_.values(), tangents_.values());
  }
  RAPT_INLINE DualTerms terms(int column) const {
    return DualTerms::of(values_.terms(column), tangents_.terms(column));
  }

 private:
  template <bool moves, class T, class Tangent>
  RAPT_INLINE static Dual<T, moves, Tangent> dual(const T& value, const Tangent& tangent) {
    return {value, tangent};
  }

  OfValues values_;
  OfTangents tangents_;
};

/// own · tileᵀ, by the product rule. The value has the bits that the other passes give it.
template <class Own, bool own_moves, class DotOwn, class Tile, bool tile_moves, class DotTile>
RAPT_INLINE Dual<Scores> dot(const Dual<Own, own_moves, DotOwn>& own,
                             const Dual<Tile, tile_moves, DotTile>& tile) {
  Dual<Scores> sums{dot(own.value, tile.value), {}};
  if constexpr (own_moves) sums.tangent = dot(own.tangent, tile.value, sums.tangent);
  if constexpr (tile_moves) sums.tangent = dot(own.value, tile.tangent, sums.tangent);
  return sums;
}

/// Adds only the tangent of weights · tile, since an earlier pass has found its value.
template <int channels, bool weights_move, class Tile, bool tile_moves, class DotTile>
RAPT_INLINE void add_weighted(Fragment<channels>& sums, const Dual<Scores, weights_move>& weights,
                              PairSet seen, const Dual<Tile, tile_moves, DotTile>& tile,
                              int chunk) {
  if constexpr (weights_move) add_weighted(sums, weights.tangent, seen, tile.value, chunk);
  if constexpr (tile_moves) add_weighted(sums, weights.value, seen, tile.tangent, chunk);
}

}  // namespace rapt::gpu
