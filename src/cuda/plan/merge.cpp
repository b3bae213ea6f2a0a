#include "cuda/plan/launch_sequences.hpp"
#include "portable/calls.hpp"

namespace rapt::cuda {

LaunchSequence merge_launches(const Merge& merge) {
  return [&merge](Queue& queue) {
    const Problem& whole = merge.call;
    Arguments arguments(whole.batch.shape);
    gpu::Merge call{};
    call.heads = static_cast<int>(whole.heads.query);
    call.tokens = static_cast<int>(whole.batch.query_tokens);
    call.channels = whole.sizes.value;
    call.parts = static_cast<int>(merge.parts.size());
    call.out = arguments.array(merge.outputs.out);
    call.lse = arguments.array(merge.outputs.lse);
    call.statistics = arguments.array(merge.outputs.statistics);

    std::vector<gpu::Array> arrays;
    for (const Merge::Part& part : merge.parts) {
      arrays.insert(arrays.end(), {arguments.array(part.out), arguments.array(part.weight)});
    }
    call.first_part = arguments.size();
    for (const gpu::Array& array : arrays) arguments.add(array);
    queue.launch({.routine = Routine::merge_parts, .sum_type = whole.sum_type()},
                 whole.batch.entries() * call.heads * call.tokens, call, arguments);
  };
}

}  // namespace rapt::cuda
