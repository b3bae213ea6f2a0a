#include "cuda/kernels/calls.hpp"
#include "cuda/scripts.hpp"

namespace rapt::cuda {

Script merge_script(const Merge& merge) {
  return [&merge](Queue& queue) {
    const Problem& whole = merge.call;
    Words words(whole.batch.shape);
    gpu::Merge call{};
    call.heads = static_cast<int>(whole.heads.query);
    call.tokens = static_cast<int>(whole.batch.query_tokens);
    call.channels = whole.sizes.value;
    call.parts = static_cast<int>(merge.parts.size());
    call.out = words.array(merge.outputs.out);
    call.lse = words.array(merge.outputs.lse);
    call.statistics = words.array(merge.outputs.statistics);

    std::vector<gpu::Array> arrays;
    for (const Merge::Part& part : merge.parts) {
      arrays.insert(arrays.end(), {words.array(part.out), words.array(part.weight)});
    }
    call.first_part = words.size();
    for (const gpu::Array& array : arrays) {
      words.add(array.data);
      for (const Index word :
           {array.entry_stride, array.head_stride, array.row_stride, array.column_stride,
            static_cast<Index>(array.type), Index{array.batch_strides}}) {
        words.add(word);
      }
    }
    queue.launch({.routine = Routine::merge_parts, .sum_type = whole.sum_type()},
                 whole.batch.entries() * call.heads * call.tokens, call, words);
  };
}

}  // namespace rapt::cuda
