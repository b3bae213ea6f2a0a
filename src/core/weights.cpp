#include "core/weights.hpp"

#include <numeric>

#include "core/argument.hpp"
#include "core/validate.hpp"

namespace rapt {
namespace {

using Choice = std::optional<std::vector<Index>>;

/// `name` is that of the argument, and of what q has `count` of.
Index count_chosen(std::string_view name, const Choice& choice, Index count) {
  if (!choice) return count;
  for (const Index number : *choice) {
    if (number >= -count && number < count) continue;
    fail(name, " holds ", number, ", but q has ", count, " ", name,
         count == 0 ? "" : text("; expected numbers from ", -count, " to ", count - 1));
  }
  return std::ssize(*choice);
}

std::vector<Index> list_chosen(const Choice& choice, Index count) {
  std::vector<Index> numbers = choice ? *choice : std::vector<Index>(count);
  if (!choice) std::iota(numbers.begin(), numbers.end(), 0);
  for (Index& number : numbers) number += number < 0 ? count : 0;
  return numbers;
}

}  // namespace

Problem describe_without_values(const TensorView& q, const TensorView& k, const Options& options) {
  if (options.lse || options.statistics) {
    fail(options.lse ? "lse" : "statistics",
         " is asked for, but weights come without it; rapt::attention writes it");
  }
  return describe({.q = q, .k = k, .v = k, .lacks_values = true}, options);
}

Dims weights_shape(const Problem& problem, const Selection& selection) {
  const Index rows = count_chosen("rows", selection.rows, problem.batch.query_tokens);
  const Index heads = count_chosen("heads", selection.heads, problem.heads.query);
  return joined(problem.batch.shape, {heads, rows, problem.batch.key_tokens});
}

Dims key_weights_shape(const Problem& problem) {
  return joined(problem.batch.shape, {problem.heads.kv, problem.batch.key_tokens});
}

ChosenWeights describe_weights(const Problem& problem, const Selection& selection,
                               const MutableTensorView& out) {
  const int rank = problem.batch.shape.size();
  const MutableOperand checked =
      describe_sole_output(problem, out, weights_shape(problem, selection),
                           {.batch_rank = rank, .head = rank, .row = rank + 1, .column = rank + 2});
  return {.rows = list_chosen(selection.rows, problem.batch.query_tokens),
          .heads = list_chosen(selection.heads, problem.heads.query),
          .out = checked};
}

KeyWeights describe_key_weights(const Problem& problem, const MutableTensorView& out) {
  const int rank = problem.batch.shape.size();
  return {describe_sole_output(problem, out, key_weights_shape(problem),
                               {.batch_rank = rank, .head = rank, .row = rank + 1})};
}

}  // namespace rapt
