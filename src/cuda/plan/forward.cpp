// The launch sequences whose blocks own rows: attention, and the weights of chosen rows.
#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "cuda/plan/counts.hpp"
#include "cuda/plan/forward_kernels.hpp"
#include "cuda/plan/launch_sequences.hpp"

namespace rapt::cuda {
namespace {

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

LaunchSequence forward_launches(const Problem& problem, const Outputs& outputs,
                                const Target& target) {
  return Forward(problem, outputs, target);
}

LaunchSequence weights_launches(const Problem& problem, const ChosenWeights& chosen,
                                const Target& target) {
  return StoredWeights(problem, chosen, target);
}

}  // namespace rapt::cuda
