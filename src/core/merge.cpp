#include "core/merge.hpp"

#include "base/memory.hpp"
#include "core/argument.hpp"
#include "core/tokens.hpp"
#include "core/validate.hpp"

namespace rapt {
namespace {

Problem call_of(const TensorView& out, const TensorView& lse, Layout layout) {
  const Tokens first = describe_tokens("outputs[0]", out, out.device, {layout, Front::any_batch});
  if (lse.dtype != DType::f32 && lse.dtype != DType::f64) {
    fail<ArgumentTypeError>("lses[0] is ", lse.dtype, "; expected float32 or float64");
  }
  Problem call;
  call.q.tensor = {nullptr, lse.dtype, out.shape, {}, out.device};
  call.q.axes = first.axes;
  call.batch.shape = first.front();
  call.batch.query_tokens = first.count();
  call.heads.query = first.heads();
  call.sizes.value = static_cast<int>(first.channels());
  return call;
}

bool is_same_view(const TensorView& a, const TensorView& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

/// Each row is read whole before it is written, so a result may take the place of its like.
void check_part(std::string_view name, const TensorView& part, const MutableOperand& like,
                const Outputs& outputs) {
  for (const MutableOperand* result : {&outputs.out, &outputs.lse, &outputs.statistics}) {
    if (!*result || !may_overlap(result->tensor, part)) continue;
    if (result == &like && is_same_view(like.tensor, part)) continue;
    fail(result->name, " overlaps ", name,
         " in memory; expected an array of its own, or the very array that it replaces");
  }
}

}  // namespace

Merge describe_merge(const MergeArrays& arrays, const MergeOptions& options) {
  const auto& [outputs, weights, out, statistics] = arrays;
  if (outputs.empty() || weights.size() != outputs.size()) {
    fail("outputs has ", outputs.size(), " arrays and lses has ", weights.size(),
         "; expected one of each for each part, and at least one part");
  }
  Merge merge{.call = call_of(outputs[0], weights[0], options.layout), .parts = {}, .outputs = {}};
  merge.call.stream = options.stream;
  const Problem& call = merge.call;
  const Outputs& results = merge.outputs = describe_outputs(call, out, options.lse, statistics);
  merge.parts.reserve(outputs.size());
  for (std::size_t n = 0; n < outputs.size(); ++n) {
    const std::string out_name = text("outputs[", n, "]");
    const std::string weight_name = text(statistics ? "statistics[" : "lses[", n, "]");
    Merge::Part part{describe_like_out(out_name, outputs[n], call),
                     statistics ? describe_statistics(weights[n], call)
                                : describe_lse(weight_name, weights[n], call)};
    check_part(out_name, outputs[n], results.out, results);
    check_part(weight_name, weights[n], statistics ? results.statistics : results.lse, results);
    part.out.name = part.weight.name = "a part";  // An operand does not own its name.
    merge.parts.push_back(part);
  }
  return merge;
}

}  // namespace rapt
