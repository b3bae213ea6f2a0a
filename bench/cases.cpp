// Built once for each instruction set.
#include "cases.hpp"

#include "cpu/kernel/loops/probes.hpp"
#include "cpu/kernel/products/plain_arithmetic.hpp"
#include "cpu/kernel/products/streaming.hpp"
#include "cpu/kernel/score/softmax.hpp"

#ifdef RAPT_MULTIPLIES_PAIRS
#include "cpu/kernel/products/paired_arithmetic.hpp"
#endif

namespace rapt::bench::RAPT_ISA {
namespace {

using namespace cpu::RAPT_ISA;
using cpu::tile_keys;

/// One whole strip that sees one whole tile. No kernel's time depends on the numbers.
struct Workplace {
  Arena arena;
  Sequence s{};
  Strip strip;
  BlockMaskCursor blocks;

  Workplace(int channels, DType dtype, std::byte* memory) : arena(memory) {
    const Index bytes = dtype == DType::f32 ? 4 : 2;
    const Slice rows{arena.take<std::byte>(bytes * channels * tile_keys), dtype, 0,
                     bytes * channels, bytes};
    s.heads = {1, 1};
    s.sizes = {channels, channels};
    s.queries = strip_rows;
    s.keys = tile_keys;
    s.q = rows;
    s.k = {{rows}};
    s.band = {Band::open, Band::open};
    strip.place(s, 0, {0, strip_rows});
    blocks.prepare(s, strip, nullptr);
  }

  KeyTile tile() const { return {s, 0, 0}; }
  Visibility visibility() { return {s, strip, blocks, tile()}; }
};

template <class Step>
double repeat(long count, double units, const Step& step) {
  for (long n = 0; n < count; ++n) {
    step();
    asm volatile("" ::: "memory");
  }
  return units * static_cast<double>(count);
}

enum class Step { copy_tile, read_columns, dot, add_weighted, add_over_rows };

template <class Arithmetic, DType dtype, Step step>
double tiled(int channels, long count, std::byte* memory) {
  Workplace at(channels, dtype, memory);
  [[maybe_unused]] const typename Arithmetic::Session session;
  Arithmetic arithmetic(at.arena);
  typename Arithmetic::Tile tile(at.arena, channels);
  typename Arithmetic::Columns columns(at.arena, 1, channels);
  const typename Arithmetic::Rows rows(at.arena, 1, channels);
  const Visibility visible = at.visibility();
  const Scores scores(at.arena.take<PerRow>(tile_keys), at.strip, visible);
  auto* const outputs = at.arena.take<PerRow>(padded(channels));
  const Chunks chunks(channels);
  const TileSums sums{at.arena.take<Vec>(Index{tile_keys} * chunks.vectors), chunks};
  const PerRow ones = splat_rows(1);
  const double units = step == Step::copy_tile      ? tile_keys
                       : step == Step::read_columns ? strip_rows
                                                    : 2 * strip_rows * tile_keys;
  return repeat(count, units * channels, [&] {
    switch (step) {
      case Step::copy_tile: tile.load(at.s.k, at.tile()); break;
      case Step::read_columns: columns.load(0, at.strip, at.s.q, ones); break;
      case Step::dot: arithmetic.dot(tile, columns, 0, scores); break;
      case Step::add_weighted: arithmetic.add_weighted(tile, scores, ones, outputs); break;
      case Step::add_over_rows: arithmetic.add_over_rows(rows, 0, scores, sums); break;
    }
  });
}

double softmax(int channels, long count, std::byte* memory) {
  Workplace at(channels, DType::f32, memory);
  const Visibility visible = at.visibility();
  const Scores scores(at.arena.take<PerRow>(tile_keys), at.strip, visible);
  OnlineSoftmax state{};
  state.start(at.s, at.strip);
  return repeat(count, strip_rows * tile_keys, [&] { state.weigh(scores, strip_rows); });
}

/// Both products of decoding.
template <DType dtype, int rows>
double streamed(int channels, long count, std::byte* memory) {
  Workplace at(channels, dtype, memory);
  auto& scores = *at.arena.take<PackedScores>(1);
  KeyRows keys;
  keys.locate(at.s.k, 0, {0, tile_keys});
  auto* const vectors = at.arena.take<Vec>(Index{rows} * ceil_div(channels, lanes));
  const StreamedRows all{keys.of_key, 0, tile_keys};
  Lookahead idle;
  return repeat(count, 4.0 * rows * tile_keys * channels, [&] {
    stream_dots<dtype, rows>(all, channels, vectors, scores, idle);
    stream_sums<dtype, rows>(all, channels, {splat(1), scores}, vectors, idle);
  });
}

template <double (*burn)(Index)>
double peak(int /*channels*/, long count, std::byte* /*memory*/) {
  return burn(count);
}

using enum DType;

constexpr Case all[] = {
    {"peak", nullptr, "FLOP", peak<burn_flops<Vec>>},
    {"dot", nullptr, "FLOP", tiled<PlainArithmetic, f32, Step::dot>},
    {"add_weighted", nullptr, "FLOP", tiled<PlainArithmetic, f32, Step::add_weighted>},
    {"add_over_rows", nullptr, "FLOP", tiled<PlainArithmetic, f32, Step::add_over_rows>},
    {"softmax", nullptr, "scores", softmax},
    {"copy_tile", nullptr, "numbers", tiled<PlainArithmetic, f32, Step::copy_tile>},
    {"copy_tile_f16", nullptr, "numbers", tiled<PlainArithmetic, f16, Step::copy_tile>},
    {"read_columns", nullptr, "numbers", tiled<PlainArithmetic, f32, Step::read_columns>},
    {"stream_1_row", nullptr, "FLOP", streamed<f32, 1>},
    {"stream_4_rows", nullptr, "FLOP", streamed<f32, 4>},
    {"stream_4_rows_bf16", nullptr, "FLOP", streamed<bf16, 4>},
#ifdef RAPT_MULTIPLIES_PAIRS
    {"pairs_peak", "avx512_bf16", "FLOP", peak<burn_flops<Words>>},
    {"pairs_dot", "avx512_bf16", "FLOP", tiled<PairedArithmetic<VectorEngine>, bf16, Step::dot>},
    {"pairs_add_weighted", "avx512_bf16", "FLOP",
     tiled<PairedArithmetic<VectorEngine>, bf16, Step::add_weighted>},
    {"pairs_add_over_rows", "avx512_bf16", "FLOP",
     tiled<PairedArithmetic<VectorEngine>, bf16, Step::add_over_rows>},
    {"amx_peak", "amx_tile", "FLOP", peak<TileEngine::burn_flops>},
    {"amx_dot", "amx_tile", "FLOP", tiled<PairedArithmetic<TileEngine>, bf16, Step::dot>},
    {"amx_add_weighted", "amx_tile", "FLOP",
     tiled<PairedArithmetic<TileEngine>, bf16, Step::add_weighted>},
    {"amx_add_over_rows", "amx_tile", "FLOP",
     tiled<PairedArithmetic<TileEngine>, bf16, Step::add_over_rows>},
#endif
};

}  // namespace

constinit const Cases cases{all, sizeof all / sizeof all[0]};

}  // namespace rapt::bench::RAPT_ISA
