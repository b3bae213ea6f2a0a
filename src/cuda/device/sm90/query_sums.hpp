// Where the float32 sums of dQ lie, and the kernel that turns them into the gradient.
#pragma once

#include "cuda/device/layout/work_item.hpp"
#include "cuda/device/sm90/call.hpp"

namespace rapt::gpu {

/// The sums of one head's tile of queries. Its rows are as wide as whole slabs.
struct SumTile {
  float* numbers;
  std::uint32_t* turn;
  int rows;  ///< Those that exist.

  RAPT_INLINE SumTile(const Sequence& s, const QuerySums& sums, int head, int first, int width)
      : rows(lesser(s.queries - first, box_rows)) {
    const bool is_packed = s.call.batch.has_packed_queries;
    const Index tokens_before = is_packed ? s.query_slot : Index{s.place} * s.queries;
    const Index tiles_before = is_packed ? s.query_slot / box_rows + s.place
                                         : Index{s.place} * ((s.queries + box_rows - 1) / box_rows);
    numbers = sums.numbers + (head * sums.tokens + tokens_before + first) * width;
    turn = sums.turns + (head * sums.tiles + tiles_before + first / box_rows);
  }

  /// A tile is copied from shared memory as it lies there. Its rows' pieces of 8 channels are
  /// permuted, so that the four rows which half a warp stores to lie in different banks.
  RAPT_INLINE static int offset(int row, int channel, int width) {
    return row * width + (channel ^ row % 4 * 8);
  }
};

struct alignas(16) FourSums {
  float of[4];
};

/// A block takes a tile of one head, and a thread four channels at a time. A tile to which nobody
/// has added holds anything, and gives zeros.
RAPT_INLINE void finish_query_sums(const HopperCall& both) {
  const Call& call = both.call;
  const WorkItem item =
      find_work_item(call, block_number(call), call.batch.has_packed_queries,
                     [&](int n) { return call.batch.placements[n].query_slot / box_rows + n; });
  const Sequence s(call, item.place, item.kv_head);
  if (item.piece >= (s.queries + box_rows - 1) / box_rows) return;
  const int head = s.first_head() + item.chunk;
  const int first = item.piece * box_rows;
  const int width = (call.key_size + slab_channels - 1) / slab_channels * slab_channels;
  const SumTile tile(s, both.hopper.query_sums, head, first, width);
  const bool has_sums = s.health == Health::sound && *tile.turn != 0;
  const Real factor = static_cast<Real>(call.scale) * s.taint();
  const Array& to = call.grad_q;

  const int sharers = width / 4;
  const int channel = thread_index() % sharers * 4;
  if (channel >= call.key_size) return;
  for (int row = thread_index() / sharers; row < tile.rows; row += simple_threads / sharers) {
    FourSums sums{};
    if (has_sums)
      sums =
          *reinterpret_cast<const FourSums*>(tile.numbers + SumTile::offset(row, channel, width));
    for (float& sum : sums.of) sum *= factor;
    char* const at = s.element(to, head, s.query_slot + first + row, channel);
    if (size_of(to.type) == 2 && to.column_stride == 2 && reinterpret_cast<Index>(at) % 8 == 0) {
      const auto pair = [&](int n) -> std::uint64_t {
        return to.type == Element::bf16 ? pack_halves<true>(sums.of[n], sums.of[n + 1])
                                        : pack_halves<false>(sums.of[n], sums.of[n + 1]);
      };
      store(at, pair(0) | pair(2) << 32);
    } else {
      RAPT_UNROLLED
      for (int n = 0; n < 4; ++n) write_float(at + n * to.column_stride, to.type, sums.of[n]);
    }
  }
}

}  // namespace rapt::gpu
