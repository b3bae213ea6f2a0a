#include <algorithm>
#include <array>
#include <initializer_list>

#include "base/memory.hpp"
#include "core/argument.hpp"
#include "core/validate.hpp"

namespace rapt {
namespace {

/// A float array of a known shape, to be read or written as its view allows.
template <class Void>
BasicOperand<Void> describe_result(std::string_view name, const BasicTensorView<Void>& tensor,
                                   const Dims& shape, const Axes& axes, Device device) {
  check_memory(name, tensor, device);
  check_float(name, tensor);
  if (tensor.shape != shape) fail(name, " has shape ", tensor.shape, "; expected ", shape);
  if (!std::is_const_v<Void>) check_has_own_elements(name, tensor);
  return {name, tensor, axes};
}

template <class Void>
BasicOperand<Void> describe_like_lse(std::string_view name, const BasicTensorView<Void>& tensor,
                                     const Problem& problem) {
  const int rank = problem.q.axes.batch_rank;
  return describe_result(name, tensor, problem.lse_shape(),
                         {.batch_rank = rank, .head = rank, .row = rank + 1}, problem.device());
}

void check_sum_type(std::string_view name, DType dtype, const Problem& problem) {
  if (dtype != problem.sum_type()) {
    fail<ArgumentTypeError>(name, " is ", dtype, "; expected ", problem.sum_type());
  }
}

template <class Void>
BasicOperand<Void> describe_like_statistics(const BasicTensorView<Void>& tensor,
                                            const Problem& problem) {
  check_sum_type("statistics", tensor.dtype, problem);
  const int rank = problem.q.axes.batch_rank;
  return describe_result("statistics", tensor, problem.statistics_shape(),
                         {.batch_rank = rank, .head = rank, .row = rank + 1, .column = rank + 2},
                         problem.device());
}

MutableOperand describe_gradient(std::string_view name,
                                 const std::optional<MutableTensorView>& tensor,
                                 const Operand& input) {
  if (!tensor) return {};
  if (!input) fail(name, " is asked for, but the call has no such input");
  return describe_result(name, *tensor, input.tensor.shape, input.axes, input.tensor.device);
}

MutableOperand describe_bias_gradient(const std::optional<MutableTensorView>& tensor,
                                      const Operand& bias, const Problem& problem) {
  MutableOperand gradient = describe_gradient("the gradient of bias", tensor, bias);
  if (tensor && size_of(tensor->dtype) < size_of(problem.sum_type()) &&
      sharing_of(problem, bias).any()) {
    fail<ArgumentTypeError>("the gradient of ", bias.name, " is ", tensor->dtype, "; expected ",
                            problem.sum_type(), ", as it is summed over the axes that broadcast");
  }
  return gradient;
}

MutableOperand describe_table_gradient(const std::optional<MutableTensorView>& tensor,
                                       std::size_t number, const TensorView& table, Device device) {
  if (!tensor) return {};
  const std::string name = text("the gradient of table ", number);
  if (!is_float(table.dtype)) {
    fail<ArgumentTypeError>(name, " is asked for, but that table is ", table.dtype,
                            "; only float tables have gradients");
  }
  MutableOperand gradient = describe_result(name, *tensor, table.shape, {}, device);
  gradient.name = "the gradient of a table";  // An operand does not own its name.
  return gradient;
}

Operand describe_tangent(std::string_view name, const std::optional<TensorView>& tensor,
                         const Operand& input) {
  if (!tensor) return {};
  if (!input) fail(name, " is given, but the call has no such input");
  if (tensor->dtype != input.tensor.dtype) {
    fail<ArgumentTypeError>(name, " is ", tensor->dtype, "; expected its input's ",
                            input.tensor.dtype);
  }
  return describe_result(name, *tensor, input.tensor.shape, input.axes, input.tensor.device);
}

/// Gives one entry for each input, which is absent if its tangent is.
std::vector<Operand> describe_tangents(std::string_view name,
                                       const std::vector<std::optional<TensorView>>& tensors,
                                       const std::vector<Operand>& inputs) {
  if (!tensors.empty() && tensors.size() != inputs.size()) {
    fail(name, " has ", tensors.size(), " entries; expected none, or ", inputs.size());
  }
  std::vector<Operand> tangents(inputs.size());
  for (std::size_t n = 0; n < tensors.size(); ++n) {
    tangents[n] = describe_tangent(name, tensors[n], inputs[n]);
  }
  return tangents;
}

template <class Void>
void check_apart(const MutableOperand& output, const BasicOperand<Void>& other) {
  if (output && other && may_overlap(output.tensor, other.tensor)) {
    fail(output.name, " overlaps ", other.name, " in memory; expected an array of its own");
  }
}

/// No array that is written may share memory with another, or with an input.
void check_apart(const Problem& problem, std::span<const MutableOperand* const> written) {
  for (; !written.empty(); written = written.subspan(1)) {
    for (const MutableOperand* other : written.subspan(1)) check_apart(*other, *written.front());
    problem.for_each_input([&](const Operand& input) { check_apart(*written.front(), input); });
  }
}

}  // namespace

Operand describe_like_out(std::string_view name, const TensorView& tensor, const Problem& problem) {
  return describe_result(name, tensor, problem.out_shape(), problem.q.axes, problem.device());
}

Operand describe_lse(std::string_view name, const TensorView& tensor, const Problem& problem) {
  check_sum_type(name, tensor.dtype, problem);
  return describe_like_lse(name, tensor, problem);
}

Operand describe_statistics(const TensorView& tensor, const Problem& problem) {
  return describe_like_statistics(tensor, problem);
}

void check_apart(const Problem& problem, const Outputs& outputs) {
  check_apart(problem, std::array{&outputs.out, &outputs.lse, &outputs.statistics});
}

Outputs describe_outputs(const Problem& problem, const MutableTensorView& out,
                         const std::optional<MutableTensorView>& lse,
                         const std::optional<MutableTensorView>& statistics) {
  Outputs outputs;
  outputs.out = describe_result("out", out, problem.out_shape(), problem.q.axes, problem.device());
  if (lse) {
    check_sum_type("lse", lse->dtype, problem);
    outputs.lse = describe_like_lse("lse", *lse, problem);
  }
  if (statistics) outputs.statistics = describe_like_statistics(*statistics, problem);
  check_apart(problem, outputs);
  return outputs;
}

MutableOperand describe_sole_output(const Problem& problem, const MutableTensorView& out,
                                    const Dims& shape, const Axes& axes) {
  const MutableOperand checked = describe_result("out", out, shape, axes, problem.device());
  check_apart(problem, std::array{&checked});
  return checked;
}

BackwardArrays describe_backward(const Problem& problem, const Saved& saved,
                                 const Gradients& gradients) {
  BackwardArrays arrays;
  arrays.is_deterministic = gradients.deterministic;
  arrays.out = describe_like_out("out", saved.out, problem);
  arrays.has_lse = saved.lse.has_value();
  arrays.statistics = saved.lse ? describe_lse("lse", *saved.lse, problem)
                                : describe_statistics(saved.statistics, problem);
  arrays.grad_out = describe_like_out("the gradient of out", gradients.out, problem);
  if (gradients.lse)
    arrays.grad_lse = describe_like_lse("the gradient of lse", *gradients.lse, problem);

  arrays.grad_q = describe_gradient("the gradient of q", gradients.q, problem.q);
  arrays.grad_k = describe_gradient("the gradient of k", gradients.k, problem.k);
  arrays.grad_v = describe_gradient("the gradient of v", gradients.v, problem.v);
  arrays.grad_sinks =
      describe_gradient("the gradient of sinks", gradients.sinks, problem.scoring.sinks);
  const std::vector<Operand>& biases = problem.scoring.biases;
  if (!gradients.bias.empty() && gradients.bias.size() != biases.size()) {
    fail("the gradient of bias has ", gradients.bias.size(),
         " entries; expected none, or one for each of the ", biases.size(), " biases");
  }
  for (std::size_t n = 0; n < gradients.bias.size(); ++n) {
    arrays.grad_biases.push_back(describe_bias_gradient(gradients.bias[n], biases[n], problem));
  }
  const std::span<const TensorView> tables = problem.scoring.tables();
  if (!gradients.tables.empty() && gradients.tables.size() != tables.size()) {
    fail("the gradient of tables has ", gradients.tables.size(),
         " entries; expected none, or one for each of the ", tables.size(), " tables of score_mod");
  }
  for (std::size_t n = 0; n < gradients.tables.size(); ++n) {
    arrays.grad_tables.push_back(
        describe_table_gradient(gradients.tables[n], n, tables[n], problem.device()));
  }

  const std::vector<const MutableOperand*> written = arrays.wanted();
  check_apart(problem, written);
  for (const MutableOperand* gradient : written) {
    for (const Operand* read :
         {&arrays.out, &arrays.statistics, &arrays.grad_out, &arrays.grad_lse}) {
      check_apart(*gradient, *read);
    }
  }
  return arrays;
}

TangentArrays describe_tangents(const Problem& problem, const Saved& saved,
                                const Tangents& tangents) {
  if (saved.lse) fail("a tangent pass is given an lse; expected the forward pass's statistics");
  if (problem.first_key) fail("a tangent pass is given a stretch of keys; expected them all");
  std::vector<Operand> tables;
  for (const TensorView& table : problem.scoring.tables())
    tables.push_back({table_name, table, {}});
  TangentArrays arrays{
      .out = describe_like_out("out", saved.out, problem),
      .statistics = describe_statistics(saved.statistics, problem),
      .dot_q = describe_tangent("the tangent of q", tangents.q, problem.q),
      .dot_k = describe_tangent("the tangent of k", tangents.k, problem.k),
      .dot_v = describe_tangent("the tangent of v", tangents.v, problem.v),
      .dot_biases = describe_tangents("the tangent of bias", tangents.bias, problem.scoring.biases),
      .dot_tables = describe_tangents("the tangent of a table", tangents.tables, tables),
      .dot_sinks = describe_tangent("the tangent of sinks", tangents.sinks, problem.scoring.sinks),
      .score_mod = {},
      .dot_out = describe_result("the tangent of out", tangents.out, problem.out_shape(),
                                 problem.q.axes, problem.device()),
      .dot_lse = describe_like_lse("the tangent of lse", tangents.lse, problem)};
  check_sum_type(arrays.dot_lse.name, tangents.lse.dtype, problem);
  if (const auto& function = problem.scoring.score_mod) {
    arrays.score_mod = expr::linearise(function->graph, tangents.tables);
  }

  const std::array<const MutableOperand*, 2> written{&arrays.dot_out, &arrays.dot_lse};
  check_apart(problem, written);
  std::vector<const Operand*> read = arrays.given();
  read.insert(read.end(), {&arrays.out, &arrays.statistics});
  for (const MutableOperand* result : written) {
    for (const Operand* input : read) check_apart(*result, *input);
  }
  return arrays;
}

BackwardTangentArrays describe_backward_tangents(const Problem& problem, const Saved& saved,
                                                 const Tangents& tangents,
                                                 const Gradients& gradients) {
  BackwardTangentArrays arrays{describe_backward(problem, saved, gradients),
                               describe_tangents(problem, saved, tangents)};
  for (const MutableOperand* gradient : arrays.backward.wanted()) {
    for (const Operand* tangent : arrays.tangents.given()) check_apart(*gradient, *tangent);
    check_apart(*gradient, arrays.tangents.dot_out);
    check_apart(*gradient, arrays.tangents.dot_lse);
  }
  return arrays;
}

}  // namespace rapt
