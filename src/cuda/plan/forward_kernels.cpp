#include "cuda/plan/forward_kernels.hpp"

#include <algorithm>

#include "cuda/plan/counts.hpp"
#include "cuda/plan/persistent.hpp"

namespace rapt::cuda {
namespace {

using gpu::Splits;

constexpr std::array decoding_loops = {Loop::decode, Loop::decode_wide};

/// More than any GPU runs at once. These blocks go on to claim the other work items.
constexpr Index claiming_blocks = 1024;

/// Beyond this many, the blocks that merge splits take several rows each.
constexpr Index merging_blocks = 4096;

/// Sequences that share pages may together have more keys than the pool. The workspace allows for
/// this many readers of every key, so long as that takes no more than this many states.
constexpr double readers_of_shared_pages = 8;
constexpr double states_for_shared_pages = 1 << 18;

/// What the host can tell of a call's decoding sequences without their lengths. The width of a page
/// table has no part in it.
struct DecodingBounds {
  int fewest_rows;  ///< Of one sequence and KV head.
  int most_rows;
  Index splits;  ///< No sequence has more, unless it goes round the pool.
  Index states;  ///< Enough for all of them, unless they share pages.

  DecodingBounds(const AttentionCall& attention, const gpu::Attention& call, bool with_chunks) {
    const gpu::Batch& batch = call.batch;
    const int group = call.group.value;
    const Index of_a_chunk = with_chunks ? Splits::chunk_rows / call.kv_heads : 0;
    most_rows = static_cast<int>(std::min(
        attention.rows(),
        std::max({Index{Splits::wide_rows}, Index{Splits::most_queries} * group, of_a_chunk})));
    fewest_rows = batch.has_packed_queries ? group : most_rows;

    const bool is_paged = static_cast<bool>(attention.problem().device_metadata->page_table);
    const Index room = is_paged
                           ? Index{batch.pages.pool} * batch.pages.page_size.value
                           : Index{batch.alike.keys} * (batch.has_packed_keys ? 1 : batch.count);
    const int keys =
        is_paged ? static_cast<int>(std::min<Index>(room, gpu::max_count)) : batch.alike.keys;
    splits = Splits::limit(fewest_rows, call.kv_heads, keys);

    // The products are in floating point, since a broadcast cache may claim any number of keys.
    const double heads = call.kv_heads;
    const double all_rows = heads * static_cast<double>(attention.rows()) *
                            (batch.has_packed_queries ? 1 : batch.count);
    const double by_rows = splits == 1 ? 0 : all_rows * static_cast<double>(splits);
    // A sequence's splits are limited by its count of work items, or else by their length.
    const double by_sequences =
        batch.count *
        std::max(double{Splits::enough_items} * std::min(most_rows, Splits::wide_rows),
                 heads * most_rows * static_cast<double>(blocks_for(keys, gpu::longest_sum)));
    const double by_keys =
        heads * most_rows *
        static_cast<double>(blocks_for(room, Splits::least_keys(most_rows, call.kv_heads)));
    const double shared =
        is_paged ? std::min(readers_of_shared_pages * by_keys, states_for_shared_pages) : 0;
    states = static_cast<Index>(std::min({by_rows, by_sequences, std::max(by_keys, shared)}));
  }
};

/// The keys of chunks are split only to fill the GPU, which this many states do several times over.
constexpr Index states_for_chunks = 1 << 18;

/// A sequence without states has the same bits, so a batch may decide how many there are.
DecodingBounds bounds_of(const AttentionCall& attention, const gpu::Attention& call) {
  DecodingBounds bounds(attention, call, call.schedule.splits_chunks);
  if (!call.schedule.splits_chunks) return bounds;
  if (call.batch.placements != nullptr) {
    bounds.states =
        std::min(bounds.states, DecodingBounds(attention, call, false).states + states_for_chunks);
  } else if (attention.rows() * call.kv_heads * call.batch.count > Splits::chunk_rows) {
    bounds.splits = 1;
    bounds.states = 0;
  }
  return bounds;
}

/// Takes the states, and queues the kernel that shares them out unless all sequences are alike.
void schedule_decoding(Queue& queue, const AttentionCall& attention, const DecodingBounds& bounds,
                       gpu::Attention& call, const Arguments& arguments) {
  gpu::Schedule& schedule = call.schedule;
  schedule.state_count = bounds.states;
  schedule.states = queue.take<std::byte>(bounds.states * Splits::state_size(call.value_size) *
                                          size_of(attention.problem().sum_type()));
  if (call.batch.placements == nullptr) return;
  schedule.grants = queue.take<gpu::Grant>(call.batch.count + 1);
  schedule.claims = queue.take<std::uint64_t>(gpu::Schedule::counters);
  queue.launch({.routine = Routine::schedule}, 1, call, arguments);
}

}  // namespace

ForwardKernels::ForwardKernels(const AttentionCall& attention, DType result_type) {
  const auto variant = [&](Loop loop) {
    Variant made = attention.variant(loop);
    made.features.result_type = result_type;
    return made;
  };
  const Problem& problem = attention.problem();
  const Index rows = attention.rows();
  if (rows == 0) return;
  // Even with few rows in all, broken offsets leave them to the tiled kernel.
  const bool is_packed = problem.batch.packed();
  const bool decodes = Splits::is_decoding(problem.batch.query_tokens, rows);
  // The fewer its rows, the fewer keys make a chunk long. Only in a cache may its keys be fewer
  // than the host knows of.
  splits_chunks_ = attention.target().family == &sm90_family && attention.sizes().value > 0 &&
                   !decodes &&
                   Splits::is_long_chunk(is_packed ? Splits::wide_rows : rows, problem.heads.kv,
                                         problem.batch.key_tokens);
  const bool is_all_split = decodes || (splits_chunks_ && !problem.batch.cached);
  if (is_packed || !is_all_split) tiled_ = variant(Loop::forward);
  if (!is_packed && !decodes && !splits_chunks_) return;
  const Index fewest_rows = is_packed ? problem.heads.group() : rows;
  if (fewest_rows <= Splits::narrow_rows) decoding_[0] = variant(Loop::decode);
  if (rows > Splits::narrow_rows) decoding_[1] = variant(Loop::decode_wide);
}

void ForwardKernels::launch(Queue& queue, const AttentionCall& attention, gpu::Attention& call,
                            const Arguments& arguments) const {
  call.schedule.splits_chunks = splits_chunks_;
  if (decoding_[0] || decoding_[1]) decode(queue, attention, call, arguments);
  if (!tiled_) return;
  const Tiling& tiling = tiled_->tiling;
  const Index items = attention.grid_over_rows(call, tiling.block_rows(),
                                               tiling.chunks(Loop::forward, attention.sizes()));
  launch_items(queue, attention, *tiled_, items, call, arguments);
}

void ForwardKernels::decode(Queue& queue, const AttentionCall& attention, gpu::Attention& call,
                            const Arguments& arguments) const {
  const DType sum_type = attention.problem().sum_type();
  const DecodingBounds bounds = bounds_of(attention, call);
  const Index heads = Index{call.batch.count} * call.kv_heads;
  gpu::Schedule& schedule = call.schedule;
  for (std::size_t n = 0; n < decoding_.size(); ++n) {
    const std::optional<Variant>& kernel = decoding_[n];
    if (!kernel) continue;
    schedule.block_rows[n] = kernel->tiling.block_rows();
    schedule.chunks[n] = kernel->tiling.chunks(decoding_loops[n], attention.sizes());
  }
  schedule_decoding(queue, attention, bounds, call, arguments);

  const bool are_alike = call.batch.placements == nullptr;
  for (std::size_t n = 0; n < decoding_.size(); ++n) {
    const std::optional<Variant>& kernel = decoding_[n];
    if (!kernel) continue;
    const Index items = heads * bounds.splits *
                        blocks_for(bounds.most_rows, schedule.block_rows[n]) * schedule.chunks[n];
    call.grid = {.chunks = 1, .slots = are_alike ? items : std::min(items, claiming_blocks)};
    launch_items(queue, attention, *kernel, call.grid.slots, call, arguments);
  }

  const Index slots = std::clamp<Index>(
      merging_blocks / heads, std::min(bounds.fewest_rows, Splits::narrow_rows), bounds.most_rows);
  queue.load_and_launch({.routine = Routine::merge_splits, .sum_type = sum_type},
                        bounds.states == 0 ? 0 : AttentionCall::grid(call, false, slots, 1), call,
                        arguments);
}

}  // namespace rapt::cuda
