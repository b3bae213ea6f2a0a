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

}  // namespace rapt
