#include "core/weights.hpp"

#include <array>
#include <numeric>
#include <utility>

#include "core/argument.hpp"
#include "core/validate.hpp"
#include "mask/block.hpp"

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

/// Marks each stretch of `size` numbers below `count` in which any is chosen.
std::vector<std::uint8_t> mark_chosen(const Choice& choice, Index count, Index size) {
  std::vector<std::uint8_t> marks((count + size - 1) / size);
  for (const Index number : list_chosen(choice, count)) marks[number / size] = 1;
  return marks;
}

/// The function is made to hide the heads and the rows of blocks in which nothing is chosen. Range
/// analysis then passes over those, however hard the function is to analyse.
std::shared_ptr<const mask::Grid> build_chosen_blocks(expr::Graph graph, const Problem& problem,
                                                      const Selection& selection) {
  using expr::Op;
  if (problem.q.tensor.empty() || std::ssize(graph.tables()) + 3 > expr::max_tables) {
    return build_blocks(graph, problem);
  }
  graph.allow_nodes(graph.size() + expr::max_nodes);
  const expr::Uses uses = graph.result().uses;
  expr::Id answer = graph.size() - 1;
  const auto read = [&](const auto& entries, DType dtype, expr::Id index) {
    const int table = graph.add_table({entries.data(), dtype, {std::ssize(entries)}, {1}});
    return graph.read(table, std::array{index});
  };
  const auto keep = [&](const std::vector<std::uint8_t>& marks, expr::Id index) {
    answer = graph.apply(Op::bit_and, {read(marks, DType::boolean, index), answer});
  };

  std::vector<std::uint8_t> rows;
  std::vector<std::uint8_t> heads;
  if (selection.rows && (uses & expr::uses_query) != 0) {
    rows = mark_chosen(selection.rows, problem.batch.query_tokens, mask::block_size);
    const std::vector<Index>& starts = problem.masking.starts;
    const expr::Id start =
        starts.empty() ? graph.integer(problem.masking.first_position(problem.batch.placement(0)))
                       : read(starts, DType::i64, graph.argument(Op::batch));
    const expr::Id row = graph.apply(Op::subtract, {graph.argument(Op::query), start});
    keep(rows, graph.apply(Op::floor_divide, {row, graph.integer(mask::block_size)}));
  }
  if (selection.heads && (uses & expr::uses_head) != 0) {
    heads = mark_chosen(selection.heads, problem.heads.query, 1);
    keep(heads, graph.argument(Op::head));
  }
  return build_blocks(graph, problem);
}

}  // namespace

Problem describe_without_values(const TensorView& q, const TensorView& k, const Options& options,
                                const Selection& selection) {
  if (options.lse || options.statistics) {
    fail(options.lse ? "lse" : "statistics",
         " is asked for, but weights come without it; rapt::attention writes it");
  }
  Problem problem =
      describe({.q = q, .k = k, .v = k, .lacks_values = true}, options, Purpose::explain);
  weights_shape(problem, selection);
  if (const auto* function = std::get_if<Function>(&options.mask);
      function != nullptr && !problem.device_metadata) {
    problem.masking.blocks = build_chosen_blocks(function->graph(), problem, selection);
  }
  return problem;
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
  // Made outside the braces, where GCC 11 would leak the first list if the second threw.
  std::vector<Index> rows = list_chosen(selection.rows, problem.batch.query_tokens);
  std::vector<Index> heads = list_chosen(selection.heads, problem.heads.query);
  return {.rows = std::move(rows), .heads = std::move(heads), .out = checked};
}

KeyWeights describe_key_weights(const Problem& problem, const MutableTensorView& out) {
  const int rank = problem.batch.shape.size();
  return {describe_sole_output(problem, out, key_weights_shape(problem),
                               {.batch_rank = rank, .head = rank, .row = rank + 1})};
}

}  // namespace rapt
