// The launch sequences whose blocks own rows: attention, and the weights of chosen rows.
#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "cuda/plan/counts.hpp"
#include "cuda/plan/forward_kernels.hpp"
#include "cuda/plan/launch_sequences.hpp"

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

void decode(Queue& queue, const AttentionCall& attention, const Variant& decoding,
            gpu::Attention& call, const Arguments& arguments) {
  const Problem& problem = attention.problem();
  const bool is_packed = call.batch.has_packed_keys;
  const int most_rows = static_cast<int>(std::min<Index>(attention.rows(), Splits::most_rows));
  const SplitBounds bounds = bound_splits(call.batch, most_rows);
  const Index states = (is_packed ? 1 : Index{call.batch.count}) * call.kv_heads * bounds.states;
  call.state_count = bounds.states;
  call.states = queue.take<std::byte>(states * Splits::state_size(call.value_size) *
                                      size_of(problem.sum_type()));
  const int chunks = decoding.tiling.chunks(Loop::decode, attention.sizes());
  // A cache may have room for far more keys than it holds, and even idle blocks take time.
  const Index fair = std::max<Index>(enough_blocks / call.batch.count / call.kv_heads, 4);
  const Index pieces = is_packed ? bounds.blocks : std::min(bounds.blocks, fair);
  queue.launch(decoding, AttentionCall::grid(call, is_packed, pieces, chunks), call, arguments);

  // Among packed keys nearly all sequences have many rows, and their blocks only exit.
  const int slots = is_packed ? 1 : std::min(most_rows, Splits::strip_rows);
  queue.load_and_launch({.routine = Routine::merge_splits, .sum_type = problem.sum_type()},
                        states == 0 ? 0 : AttentionCall::grid(call, false, slots, 1), call,
                        arguments);
}

class Forward {
 public:
  Forward(const Problem& problem, const Outputs& outputs, const Target& target)
      : call_(problem, target), outputs_(outputs), kernels_(call_, outputs.out.tensor.dtype) {}

  void operator()(Queue& queue) const {
    Arguments arguments(call_.problem().batch.shape);
    gpu::Attention call = call_.begin(queue, arguments);
    call.out = arguments.array(outputs_.out);
    call.lse = arguments.array(outputs_.lse);
    call.statistics = arguments.array(outputs_.statistics);
    kernels_.launch(queue, call_, call, arguments);
  }

 private:
  AttentionCall call_;
  const Outputs& outputs_;
  ForwardKernels kernels_;
};

class StoredWeights {
 public:
  StoredWeights(const Problem& problem, const ChosenWeights& chosen, const Target& target)
      : call_(problem, target, Values::ignored),
        out_(chosen.out),
        variant_(call_.variant(Loop::chosen_weights)) {
    variant_.features.result_type = out_.tensor.dtype;
    const Index rows = std::ssize(chosen.rows);
    const Index heads = std::ssize(chosen.heads);
    if (std::max(rows, heads) > gpu::max_count) {
      fail<UnsupportedError>("a GPU takes up to ", gpu::max_count, " chosen rows or heads, not ",
                             std::max(rows, heads));
    }
    row_count_ = static_cast<int>(rows);
    head_count_ = static_cast<int>(heads);
    std::vector<int> places(rows);
    std::iota(places.begin(), places.end(), 0);
    std::ranges::sort(places, {}, [&](int place) { return chosen.rows[place]; });
    lists_.reserve(2 * rows + heads);
    for (const int place : places) lists_.push_back(static_cast<int>(chosen.rows[place]));
    lists_.insert(lists_.end(), places.begin(), places.end());
    for (const Index head : chosen.heads) lists_.push_back(static_cast<int>(head));
  }

  void operator()(Queue& queue) const {
    if (out_.tensor.empty()) return;
    Arguments arguments(call_.problem().batch.shape);
    gpu::Attention call = call_.begin(queue, arguments);
    call.out = arguments.array(out_);
    const int* const tokens = queue.send(lists_);
    call.chosen = {.tokens = tokens,
                   .places = tokens + row_count_,
                   .heads = tokens + Index{2} * row_count_,
                   .row_count = row_count_,
                   .head_count = head_count_};
    call.grid = {.chunks = 1, .slots = blocks_for(row_count_, variant_.tiling.block_rows())};
    queue.launch(variant_, Index{call.batch.count} * head_count_ * call.grid.slots, call,
                 arguments);
  }

 private:
  AttentionCall call_;
  const MutableOperand& out_;
  Variant variant_;
  int row_count_;
  int head_count_;
  std::vector<int> lists_;  ///< Those of gpu::Chosen, end to end.
};

}  // namespace

ForwardKernels::ForwardKernels(const AttentionCall& attention, DType result_type) {
  const auto variant = [&](Loop loop) {
    Variant made = attention.variant(loop);
    made.features.result_type = result_type;
    return made;
  };
  const Index rows = attention.rows();
  // Even with few rows in all, broken offsets leave them to the first kernel.
  const bool is_packed = attention.problem().batch.packed();
  if (rows > (is_packed ? 0 : Splits::most_rows)) tiled_ = variant(Loop::forward);
  if (rows > 0 && (is_packed || rows <= Splits::most_rows)) decoding_ = variant(Loop::decode);
}

void ForwardKernels::launch(Queue& queue, const AttentionCall& attention, gpu::Attention& call,
                            const Arguments& arguments) const {
  if (tiled_) {
    const Tiling& tiling = tiled_->tiling;
    const Index blocks = attention.grid_over_rows(call, tiling.block_rows(),
                                                  tiling.chunks(Loop::forward, attention.sizes()));
    queue.launch(*tiled_, blocks, call, arguments);
  }
  if (decoding_) decode(queue, attention, *decoding_, call, arguments);
}

LaunchSequence forward_launches(const Problem& problem, const Outputs& outputs,
                                const Target& target) {
  return Forward(problem, outputs, target);
}

LaunchSequence weights_launches(const Problem& problem, const ChosenWeights& chosen,
                                const Target& target) {
  return StoredWeights(problem, chosen, target);
}

}  // namespace rapt::cuda
