#include <algorithm>

#include "cuda/attention_call.hpp"
#include "cuda/scripts.hpp"

namespace rapt::cuda {
namespace {

using gpu::Splits;

/// Many times what any GPU runs at once.
constexpr Index enough_blocks = 1 << 14;

/// The most that any of a call's sequences can need for one KV head, whatever its lengths.
struct SplitBounds {
  Index blocks = 0;
  Index states = 0;
};

SplitBounds bound_splits(const gpu::Batch& batch, int most_rows) {
  const int keys = batch.alike.keys;
  if (batch.has_packed_keys) {
    return {
        keys / Splits::keys_per_block + Index{batch.count} * Splits::strips_of(Splits::most_rows),
        keys <= Splits::least_keys ? 0 : keys / Splits::keys_per_state};
  }
  SplitBounds bounds;
  for (int rows = batch.has_packed_queries ? 1 : most_rows; rows <= most_rows; ++rows) {
    const Index splits = Splits::limit(rows, keys);
    bounds.blocks = std::max(bounds.blocks, splits * Splits::strips_of(rows));
    if (splits > 1) bounds.states = std::max(bounds.states, splits * rows);
  }
  return bounds;
}

/// Each sequence goes to one of two kernels by its own number of rows, so packed queries need both.
class Forward {
 public:
  Forward(const Problem& problem, const Outputs& outputs, const Target& target)
      : call_(problem, target),
        outputs_(outputs),
        rows_(problem.q.tensor.empty() ? 0 : problem.batch.query_tokens * problem.heads.group()) {
    // Even with few rows in all, broken offsets leave them to the first kernel.
    const bool is_packed = problem.batch.packed();
    if (rows_ > (is_packed ? 0 : Splits::most_rows)) tiled_ = variant(Loop::forward);
    if (rows_ > 0 && (is_packed || rows_ <= Splits::most_rows)) decoding_ = variant(Loop::decode);
  }

  void operator()(Queue& queue) const {
    const Problem& problem = call_.problem();
    Words words(problem.batch.shape);
    gpu::Attention call = call_.begin(queue, words);
    call.out = words.array(outputs_.out);
    call.lse = words.array(outputs_.lse);
    call.statistics = words.array(outputs_.statistics);
    if (tiled_) {
      const Tiling& tiling = tiled_->tiling;
      const Index blocks = call_.grid_over_rows(call, tiling.block_rows(),
                                                tiling.chunks(Loop::forward, problem.sizes));
      queue.launch(*tiled_, blocks, call, words);
    }
    if (decoding_) decode(queue, *decoding_, call, words);
  }

 private:
  Variant variant(Loop loop) const {
    Variant result = call_.variant(loop);
    result.features.result_type = outputs_.out.tensor.dtype;
    return result;
  }

  void decode(Queue& queue, const Variant& decoding, gpu::Attention& call,
              const Words& words) const {
    const Problem& problem = call_.problem();
    const bool is_packed = call.batch.has_packed_keys;
    const int most_rows = static_cast<int>(std::min<Index>(rows_, Splits::most_rows));
    const SplitBounds bounds = bound_splits(call.batch, most_rows);
    const Index states = (is_packed ? 1 : Index{call.batch.count}) * call.kv_heads * bounds.states;
    call.state_count = bounds.states;
    call.states =
        queue.take<std::byte>(states * (call.value_size + 2) * size_of(problem.sum_type()));
    const int chunks = decoding.tiling.chunks(Loop::decode, problem.sizes);
    // A cache may have room for far more keys than it holds, and even idle blocks take time.
    const Index fair = std::max<Index>(enough_blocks / call.batch.count / call.kv_heads, 4);
    const Index pieces = is_packed ? bounds.blocks : std::min(bounds.blocks, fair);
    queue.launch(decoding, AttentionCall::grid(call, is_packed, pieces, chunks), call, words);

    // Among packed keys nearly all sequences have many rows, and their blocks only exit.
    const int slots = is_packed ? 1 : std::min(most_rows, Splits::strip_rows);
    queue.load_and_launch({.routine = Routine::merge_splits, .sum_type = problem.sum_type()},
                          states == 0 ? 0 : AttentionCall::grid(call, false, slots, 1), call,
                          words);
  }

  AttentionCall call_;
  const Outputs& outputs_;
  Index rows_;  ///< Of one KV head, in one sequence or in all that are packed.
  std::optional<Variant> tiled_;
  std::optional<Variant> decoding_;
};

}  // namespace

Script forward_script(const Problem& problem, const Outputs& outputs, const Target& target) {
  return Forward(problem, outputs, target);
}

}  // namespace rapt::cuda
