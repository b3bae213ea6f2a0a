// Printed functions against the reference's evaluator. Each variant costs a compile, so one
// function holds many, and the head chooses among them.
#include <algorithm>

#include "base/element.hpp"
#include "expr/graph.hpp"
#include "expr/text_form.hpp"
#include "mask/grid.hpp"
#include "on_gpu.hpp"
#include "stretch.hpp"
#include "support/accuracy.hpp"
#include "support/random_call.hpp"
#include "support/random_function.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;
using expr::Id;
using expr::Op;

Function by_head(const std::vector<Function>& functions) {
  expr::Graph all;
  Id answer = 0;
  for (Index head = 0; head < std::ssize(functions); ++head) {
    const expr::Graph& own = functions[head].graph();
    const auto first_table = static_cast<int>(all.tables().size());
    for (const TensorView& table : own.tables()) all.add_table(table);
    std::vector<Id> places;
    for (expr::Node node : own.nodes()) {
      for (Id& operand : node.operands) operand = places[operand];
      node.table += first_table;
      places.push_back(all.copy(node, node.operands));
    }
    const Id value = own.result().type == expr::Type::boolean
                         ? places.back()
                         : all.convert(places.back(), DType::f32);
    const Id is_mine = all.apply(Op::equal, {all.argument(Op::head), all.integer(head)});
    answer = head == 0 ? value : all.apply(Op::where, {is_mine, value, answer});
  }
  return {expr::print(all), all.tables()};
}

testing::AssertionResult is_near(const TensorView& got, const TensorView& wanted,
                                 double tolerance) {
  const std::vector<double> a = values_of(got);
  const std::vector<double> b = values_of(wanted);
  for (std::size_t n = 0; n < a.size(); ++n) {
    if (a[n] == b[n] || (std::isnan(a[n]) && std::isnan(b[n]))) continue;
    if (std::isfinite(b[n]) && std::abs(a[n] - b[n]) <= tolerance * (1 + std::abs(b[n]))) continue;
    return testing::AssertionFailure()
           << "element " << n << " of " << a.size() << " is " << a[n] << ", not " << b[n];
  }
  return testing::AssertionSuccess();
}

std::vector<Function> random_functions(Random& random, const FunctionRecipe& recipe, int count,
                                       std::vector<RandomFunction>& owners) {
  std::vector<Function> functions;
  while (std::ssize(functions) < count) {
    functions.push_back(owners.emplace_back(random_function(random, recipe)).function);
  }
  return functions;
}

class RandomFunctions : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomFunctions, testing::Range(0, 3));

/// A tile that is wrongly judged hidden or full shows as a wrong output.
TEST_P(RandomFunctions, HideTheSameKeysAsOnTheCpu) {
  constexpr int heads = 16;
  Factory make(GetParam());
  std::vector<RandomFunction> owners;
  Call call = plain_call(
      make, {.batch = {2}, .queries = 130, .keys = 200, .heads = {heads, heads}, .head = {1, 1}});
  call.options.mask =
      by_head(random_functions(make.random(), {.depth = 3 + GetParam() % 2}, heads, owners));
  const Result got = run_on_gpu(make, call, generic);
  const Result wanted = run(make, call, "cpu-generic");
  EXPECT_TRUE(is_near(got.lse, wanted.lse, 1e-5));
  EXPECT_TRUE(is_near(got.out, wanted.out, 1e-5));
}

TEST_P(RandomFunctions, ChangeScoresAndGradientsAsInTheReference) {
  constexpr int heads = 8;
  Factory make(GetParam());
  std::vector<RandomFunction> owners;
  const FunctionRecipe recipe{.kind = FunctionRecipe::Kind::score, .smooth = true, .length = 20};
  Call call =
      plain_call(make, {.queries = 9, .keys = 20, .heads = {heads, 2}, .head = {4, 4}}, DType::f64);
  call.options.score_mod = by_head(random_functions(make.random(), recipe, heads, owners));
  Gradients asked = all_gradients(make, call);
  asked.k = asked.v = std::nullopt;
  const Training got = train_on_gpu(make, call, asked, generic);
  EXPECT_TRUE(is_near(got.result.lse, run(make, call, "reference").lse, 1e-5));
  const std::vector<Wanted> wanted = wanted_of(call, differentiate(make, call, asked, "reference"));
  std::size_t n = 0;
  for (const Wanted& own : wanted_of(call, got.gradients)) {
    const auto& expected = wanted[n++].gradient;
    EXPECT_TRUE(!expected || is_near(present(own.gradient), *expected, 1e-4)) << own.name;
  }
}

/// Each row has one key, so its lse is the function's answer. Row p holds the pth pair of operands.
void expect_each_operation(DType dtype, const std::vector<double>& numbers, Op first, Op last) {
  Factory make;
  const Index count = std::ssize(numbers);
  const TensorView table = make.of(dtype, {count}, numbers);
  std::vector<Function> functions;
  const auto add = [&](const std::function<Id(expr::Graph&, Id, Id)>& operation) {
    expr::Graph graph;
    const int number = graph.add_table(table);
    const auto operand = [&](Op part) {
      const Id index = graph.apply(part, {graph.argument(Op::query), graph.integer(count)});
      return graph.read(number, {&index, 1});
    };
    const Id a = operand(Op::floor_divide);
    Id answer = operation(graph, a, operand(Op::remainder));
    // Every bit of an integer counts.
    if (graph[answer].type == expr::Type::integer) {
      answer = graph.apply(Op::remainder, {answer, graph.integer(65'521)});
    }
    graph.convert(answer, DType::f32);
    functions.emplace_back(expr::print(graph), graph.tables());
  };
  for (auto n = static_cast<int>(Op::equal); n <= static_cast<int>(last); ++n) {
    const auto op = static_cast<Op>(n);
    if (op < first && !expr::is_comparison(op)) continue;
    add([&](expr::Graph& graph, Id a, Id b) {
      if (expr::signature_of(op).operands == 1) return graph.apply(op, {a});
      if (!is_float(dtype) && (op == Op::floor_divide || op == Op::remainder)) {
        // A fault in the value that is not chosen is dropped.
        const Id is_zero = graph.apply(Op::equal, {b, graph.integer(0)});
        return graph.apply(Op::where, {is_zero, a, graph.apply(op, {a, b})});
      }
      return graph.apply(op, {a, b});
    });
  }
  for (auto n = static_cast<int>(DType::boolean); n <= static_cast<int>(DType::f64); ++n) {
    if (static_cast<DType>(n) == DType::u64) continue;
    add([&](expr::Graph& graph, Id a, Id /*b*/) {
      return graph.convert(a, static_cast<DType>(n));
    });
  }
  const Index heads = std::ssize(functions);
  Call call = plain_call(make, {.queries = count * count, .heads = {heads, 1}, .head = {1, 1}});
  call.options = {.q_start = Index{0}, .score_mod = by_head(functions)};
  const Result got = run_on_gpu(make, call, generic);
  const Result wanted = run(make, call, "reference");
  for (Index head = 0; head < heads; ++head) {
    EXPECT_TRUE(is_near(narrow(got.lse, 0, {head, head + 1}),
                        narrow(wanted.lse, 0, {head, head + 1}), 1e-6))
        << functions[head].text();
  }
}

TEST(Operations, OnIntegersMeanWhatTheyDoOnTheCpu) {
  expect_each_operation(DType::i64, {0, 1, -1, 2, -7, 63, 64, 300, 0x1p31, -0x1p63, 0x1p62},
                        Op::bit_not, Op::maximum);
}

TEST(Operations, OnFloatsMeanWhatTheyDoOnTheCpu) {
  expect_each_operation(DType::f32,
                        {0, 0.1, -0.5, 1, 2.5, -3, 70.3, 1e20, infinity, -infinity, not_a_number},
                        Op::negate, Op::chain);
}

TEST(Tables, OfOneNumberOnTheCpuArePassedByValue) {
  Factory make;
  Call call = plain_call(make, {.queries = 3, .keys = 40});
  const MutableTensorView gain = make.filled(DType::bf16, {}, 0);
  const MutableTensorView reach = make.filled(DType::i16, {1}, 0);
  call.options = {.q_start = TensorView(make.filled(DType::i32, {}, 9)),
                  .mask = [&](Arg, Arg, Arg p, Arg j) { return j < p + Table(reach)[0]; },
                  .score_mod = [&](Arg s, Arg, Arg, Arg, Arg) { return s * Table(gain)(); }};
  for (const double value : {2, 5}) {
    fill(gain, value);
    fill(reach, value);
    OnGpu gpu;
    Call moved = gpu(Call{call.q, call.k, call.v});
    const rapt::Stream stream = moved.options.stream;
    moved.options = call.options;
    moved.options.stream = stream;
    const Result result = outputs_for(make, call);
    run_into(gpu(result), moved, generic);
    gpu.finish();
    EXPECT_TRUE(is_near(result.out, run(make, call, "reference").out, 1e-5));
  }
}

TEST(Tables, OfAMaskOnTheCpuAreCopiedIntoAPlan) {
  Factory make;
  Call call = plain_call(make, {.queries = 3, .keys = 40});
  const MutableTensorView reach = make.filled(DType::i16, {}, 5);
  call.options.mask = [&](Arg, Arg, Arg, Arg j) { return j < Table(reach)(); };
  const Result expected = run(make, call, "reference");
  OnGpu gpu;
  Call moved = gpu(Call{call.q, call.k, call.v});
  moved.options.mask = call.options.mask;
  const Result result = outputs_for(make, call);
  const Plan plan = plan_into(gpu(result), moved, generic, 1);
  fill(reach, 30);
  const auto bytes = static_cast<Index>(plan.workspace_bytes());
  const MutableTensorView workspace = gpu.output(make.poisoned(DType::u8, {bytes}));
  plan.run({static_cast<std::byte*>(workspace.data), plan.workspace_bytes()});
  gpu.finish();
  EXPECT_TRUE(is_near(result.out, expected.out, 1e-5));
}

/// The stretches between the islands are longer than the 32 tiles that a warp judges at once.
TEST(Walks, LeapToEachIslandOfALongMask) {
  constexpr Index length = 14'000;
  const auto is_on_island = [](Arg n) { return n % 6500 >= 3070 && n % 6500 < 3075; };
  const auto function = [&](const TracedPair& at) {
    return is_on_island(at.p) || is_on_island(at.j);
  };
  Factory make;
  for (const Sizes& sizes : {Sizes{.queries = 66, .keys = length, .head = {8, 8}},
                             Sizes{.queries = length, .keys = 3, .head = {8, 8}}}) {
    Call call = plain_call(make, sizes, DType::bf16);
    call.options = {.q_start = Index{0}};
    call.set_mask({"islands", function, [](const Pair& at) {
                     const auto is_on = [](Index n) { return n % 6500 / 5 == 614; };
                     return is_on(at.p) || is_on(at.j);
                   }});
    EXPECT_TRUE(is_accurate_on_gpu(make, call, usual_gradients(make, call), sm80));
    build_block_mask(call, 0);
    EXPECT_TRUE(is_accurate_on_gpu(make, call, usual_gradients(make, call), sm80));
  }
}

TEST(BlockMasks, WithUnstoredBlocksEvaluateTheirFunction) {
  Factory make;
  // Each block has a pattern of its own, and they outgrow the room for patterns.
  constexpr Index tokens = 16'500;
  const Table noise(
      make.array(DType::i32, {tokens}, [&](const Dims&) { return make.random().between(0, 999); }));
  const Function function = [&](Arg, Arg, Arg p, Arg j) { return noise[p] < noise[j]; };
  const BlockMask mask(function, tokens, tokens);
  ASSERT_TRUE(mask.grid()->lines().some_unstored);
  Call call = plain_call(make, {.queries = 70, .keys = 200});
  for (const Index start : {Index{0}, tokens - 70}) {
    call.options = {.q_start = start, .mask = mask};
    EXPECT_TRUE(
        is_near(run_on_gpu(make, call, generic).out, run(make, call, "reference").out, 1e-5));
  }
  // The room runs out in these rows, so a stretch's tile has a stored and an unstored part.
  call.options.q_start = Index{16'250};
  const PartialResult expected = partial_result_for(make, call);
  Stretch{call, 165}.attend_into(expected, "reference");
  OnGpu gpu;
  const PartialResult result = partial_result_for(make, call);
  Stretch{gpu(call), 165}.attend_into({gpu.output(result.out), gpu.output(result.statistics)},
                                      generic);
  gpu.finish();
  EXPECT_TRUE(is_near(result.out, expected.out, 1e-5));
}

}  // namespace
}  // namespace rapt::test
