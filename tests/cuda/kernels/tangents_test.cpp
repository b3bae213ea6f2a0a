// Both tangent passes: the cases against a formula in float64, and the promises of the other
// passes.
#include "base/text.hpp"
#include "cases.hpp"
#include "core/argument.hpp"
#include "cuda/plan/launch_sequences.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

class TangentCases : public testing::TestWithParam<std::size_t> {};
INSTANTIATE_TEST_SUITE_P(, TangentCases, testing::ValuesIn(cases_of_tangents()),
                         [](const auto& each) { return name_of(cases()[each.param]); });

TEST_P(TangentCases, AgreeWithTheFormula) {
  const Case& each = cases()[GetParam()];
  for (int seed = 0; seed < seeds() && !HasFailure(); ++seed) {
    Draw draw(each, seed);
    const Call& call = draw.drawn.call;
    SCOPED_TRACE(text("seed ", seed, ": ", summary_of(call)));
    const Tangents direction = draw.direction();
    Gradients asked = present(draw.drawn.gradients);
    asked.deterministic = each.has("packed");
    const auto run = [&] {
      return move_on_gpu(draw.make, call, direction, asked, each.backend, each.card);
    };
    const Moved got = run();
    EXPECT_TRUE(TangentExpectation(call, direction, asked).admits(got));
    if (asked.deterministic && seed == 0) {
      EXPECT_TRUE(same_bits(call, run(), got));
    }
  }
}

/// Its tables are one gain, the kinds of the tokens, and a bias for each pair of kinds.
Call call_with_tables(Factory& make, DType dtype) {
  Call call = plain_call(make, {.queries = 40, .keys = 70, .heads = {2, 1}}, dtype);
  call.options = {.causal = true,
                  .bias = {make.normal(dtype, {40, 70})},
                  .softcap = 3.0,
                  .sinks = make.normal(dtype, {2})};
  call.set_score_mod(score_twin(make, 4, reach_of(call)));
  return call;
}

/// Each takes variants of its own, so the usual run has only the two that leave most out.
TEST(TangentCasesOfOneInput, AgreeWithTheFormula) {
  for (const std::string backend : {sm80, generic}) {
    Factory make;
    const Call call = call_with_tables(make, backend == sm80 ? DType::bf16 : DType::f32);
    const Tangents all = all_tangents(make, call);
    const Gradients asked = usual_gradients(make, call);
    std::vector<Tangents> directions{{.v = all.v, .out = all.out, .lse = all.lse},
                                     {.tables = all.tables, .out = all.out, .lse = all.lse},
                                     {.q = all.q, .out = all.out, .lse = all.lse},
                                     {.k = all.k, .out = all.out, .lse = all.lse},
                                     {.bias = all.bias, .out = all.out, .lse = all.lse},
                                     {.sinks = all.sinks, .out = all.out, .lse = all.lse}};
    if (!is_whole_matrix()) directions = {directions[backend == sm80 ? 0 : 1]};
    for (int n = 0; const Tangents& direction : directions) {
      SCOPED_TRACE(text(backend, ", direction ", n++));
      const Moved got = move_on_gpu(make, call, direction, asked, backend);
      EXPECT_TRUE(TangentExpectation(call, direction, asked).admits(got));
    }
  }
}

TEST(TangentOfANumberOnTheHost, IsPassedByValue) {
  Factory make;
  const Call call = call_with_tables(make, DType::f32);
  const Moved got{save(make, call, "reference"), all_tangents(make, call), {}};
  OnGpu gpu;
  Call there = gpu(call);
  Tangents tangents = gpu(got.tangents);
  std::vector<TensorView> tables(there.tables().begin(), there.tables().end());
  const auto gain = std::ranges::find(tables, 0, &TensorView::rank) - tables.begin();
  tables.at(gain) = call.tables()[gain];
  tangents.tables.at(gain) = got.tangents.tables.at(gain);
  there.options.score_mod = Function(present(call.options.score_mod).text(), tables);
  const Saved saved{gpu.input(got.saved.out), gpu.input(got.saved.statistics)};
  push_forward_into(tangents, saved, there, generic);
  gpu.finish();
  EXPECT_TRUE(TangentExpectation(call, got.tangents, {}).admits(got));
}

/// These keep to the variants of the self-check, which have a key mask and move q, k and v.
struct TangentRules : OnEachGpuBackend {
  struct Trial {
    Call call;
    Tangents direction;
    Gradients asked;
    std::array<MutableTensorView, 3> dots;  ///< The tangents of q, k and v, to be written.
  };

  Trial trial_of(Call call) {
    const Dims shape = joined(call.batch(), {call.key_tokens()});
    if (!call.options.key_mask) call.options.key_mask = make.filled(DType::boolean, shape, 1);
    Trial trial{call, all_tangents(make, call), usual_gradients(make, call), {}};
    trial.dots = {make.normal(dtype(), call.q.shape), make.normal(dtype(), call.k.shape),
                  make.normal(dtype(), call.v.shape)};
    trial.direction.q = trial.dots[0];
    trial.direction.k = trial.dots[1];
    trial.direction.v = trial.dots[2];
    trial.direction.out = make.poisoned(dtype(), call.out_shape());
    return trial;
  }

  Moved run(const Trial& trial) {
    return move_on_gpu(make, trial.call, trial.direction, trial.asked, backend());
  }

  testing::AssertionResult is_accurate(const Trial& trial) {
    return TangentExpectation(trial.call, trial.direction, trial.asked).admits(run(trial));
  }

  /// Unlike same_bits, it takes zeros of either sign for equal.
  static void expect_same_numbers(const Moved& got, const Moved& expected) {
    EXPECT_EQ(values_of(got.tangents.out), values_of(expected.tangents.out));
    EXPECT_EQ(values_of(got.tangents.lse), values_of(expected.tangents.lse));
    for (auto Gradients::* const of : {&Gradients::q, &Gradients::k, &Gradients::v}) {
      EXPECT_EQ(values_of(present(present(got.gradients).*of)),
                values_of(present(present(expected.gradients).*of)));
    }
  }
};
INSTANTIATE_TEST_SUITE_P(, TangentRules, testing::Values<std::string>(sm90, sm80, generic),
                         name_of_backend);

TEST_P(TangentRules, BitsDoNotDependOnBatchMatesOrStrides) {
  Call packed = ragged({{1, 140}, {70, 90}, {0, 5}, {33, 0}, {3, 40}});
  packed.options.causal = true;
  const Trial all = trial_of(packed);
  const Moved together = run(all);
  for (const Member& member : members_of(packed)) {
    SCOPED_TRACE(member.number);
    const auto own = [&](const Gradients& whole) {
      return Gradients{.out = narrow(whole.out, 0, member.queries),
                       .lse = narrow(present(whole.lse), 1, member.queries),
                       .q = narrow(present(whole.q), 0, member.queries),
                       .k = narrow(present(whole.k), 0, member.keys),
                       .v = narrow(present(whole.v), 0, member.keys)};
    };
    const auto tangled = [&](int n, Range tokens) {
      return make.copy(narrow(all.dots.at(n), 0, tokens), dtype(), Strides::tangled);
    };
    Trial trial = trial_of(alone(packed, member));
    trial.direction.q = tangled(0, member.queries);
    trial.direction.k = tangled(1, member.keys);
    trial.direction.v = tangled(2, member.keys);
    trial.asked = own(all.asked);
    const Result part = rows_of({together.tangents.out, together.tangents.lse}, member.queries);
    const Moved expected{{}, {.out = part.out, .lse = part.lse}, own(present(together.gradients))};
    EXPECT_TRUE(same_bits(trial.call, run(trial), expected));
  }
}

TEST_P(TangentRules, NanInKeysThatNoQuerySeesReachesNothing) {
  Call call = plain({.queries = 40, .keys = 90});
  const auto is_seen = [](Index j) { return j % 7 != 3; };
  call.options.key_mask =
      make.array(DType::boolean, {90}, [&](const Dims& at) { return is_seen(at[0]); });
  const Trial trial = trial_of(call);
  const Moved clean = run(trial);
  for (Index j = 0; j < 90; ++j) {
    if (is_seen(j)) continue;
    for (const MutableTensorView& array : {call.k, call.v, trial.dots[1], trial.dots[2]}) {
      fill(narrow(array, 0, {j, j + 1}), j % 2 == 0 ? infinity : not_a_number);
    }
  }
  expect_same_numbers(run(trial), clean);
}

TEST_P(TangentRules, NanInAnEmptyRowReachesNothing) {
  Call call = plain({.queries = 70, .keys = 40});
  call.options.causal = true;
  Trial trial = trial_of(call);
  const MutableTensorView upstream = make.copy(trial.asked.out, dtype());
  trial.asked.out = upstream;
  const Moved clean = run(trial);
  constexpr Range empty{0, 30};
  for (const MutableTensorView& array : {call.q, trial.dots[0], upstream}) {
    fill(narrow(array, 0, empty), not_a_number);
  }
  const Moved poisoned = run(trial);
  expect_same_numbers(poisoned, clean);
  EXPECT_TRUE(is_all(narrow(poisoned.tangents.out, 0, empty), 0));
  EXPECT_TRUE(is_all(narrow(poisoned.tangents.lse, 1, empty), 0));
  EXPECT_TRUE(is_all(narrow(present(present(poisoned.gradients).q), 0, empty), 0));
}

/// The token lies inside a tile, so rows and keys that meet it share products with some that do
/// not.
TEST_P(TangentRules, NanInATangentReachesOnlyWhatMeetsIt) {
  constexpr Index tokens = 40;
  constexpr Index at = 21;
  for (const int n : {0, 1, 2}) {
    SCOPED_TRACE(n);
    Call call = plain({.queries = tokens, .keys = tokens});
    call.options.causal = true;
    const Trial trial = trial_of(call);
    const Moved clean = run(trial);
    fill(narrow(trial.dots.at(n), 0, {at, at + 1}), not_a_number);
    const Moved poisoned = run(trial);
    const auto expect_spoilt = [&](const TensorView& got, const TensorView& before, Range spoilt) {
      EXPECT_TRUE(is_all(narrow(got, 0, spoilt), not_a_number));
      for (const Range rest : {Range{0, spoilt.begin}, Range{spoilt.end, tokens}}) {
        EXPECT_TRUE(same_bits(narrow(got, 0, rest), narrow(before, 0, rest)));
      }
    };
    const Gradients got = present(poisoned.gradients);
    const Gradients before = present(clean.gradients);
    const Range rows{at, n == 0 ? at + 1 : tokens};
    expect_spoilt(poisoned.tangents.out, clean.tangents.out, rows);
    expect_spoilt(present(got.q), present(before.q), rows);
    expect_spoilt(present(got.k), present(before.k), {0, rows.end});
  }
}

TEST_P(TangentRules, CallsWithNoPairsWriteZerosOrFollowTheirSinks) {
  for (const Sizes& sizes : {Sizes{.queries = 0, .keys = 70}, Sizes{.queries = 70, .keys = 0},
                             Sizes{.batch = {0}}, Sizes{.keys = 3, .heads = {0, 2}}}) {
    Call call = plain(sizes);
    call.options.sinks = make.normal(DType::f32, {sizes.heads.query});
    EXPECT_TRUE(is_accurate(trial_of(call)));
  }
}

TEST_P(TangentRules, HugeMaximaAndAnyScaleAreAccurate) {
  for (const auto& [first, scale] :
       {std::pair{1000.0, 0.25}, {-1060.0, 0.25}, {0.0, -0.3}, {0.0, 0.0}}) {
    Call call = plain({.queries = 20, .keys = 70});
    call.options = {.causal = true, .scale = scale};
    fill(narrow(call.q, -1, {0, 1}), 4.25);
    fill(narrow(call.k, -1, {0, 1}), first);
    const Trial trial = trial_of(call);
    fill(narrow(trial.dots[0], -1, {0, 1}), 0);
    EXPECT_TRUE(is_accurate(trial)) << first << ", " << scale;
  }
}

TEST_P(TangentRules, SumsThatAreParkedAreAccurate) {
  constexpr Index many = gpu::longest_sum + 70;
  EXPECT_TRUE(is_accurate(trial_of(plain({.queries = 2, .keys = many, .head = {8, 8}}))));
}

TEST_P(TangentRules, BadOffsetsSpoilEveryTangent) {
  const Trial trial = trial_of(ragged({{40, 50}, {3, 20}}));
  Call call = trial.call;
  call.offsets = {present(call.offsets).queries, make.of(DType::i32, {3}, {0, 1e6, 70})};
  OnGpu gpu;
  const Saved saved{gpu.input(make.normal(dtype(), call.out_shape())),
                    gpu.input(make.filled(DType::f32, {2, 43, 2}, 1))};
  const Tangents tangents = gpu(trial.direction);
  push_forward_into(tangents, saved, gpu(call), backend());
  EXPECT_TRUE(throws<ArgumentError>("to attention_packed_tangent,", [&] { gpu.finish(); }));
  differentiate_into(gpu(trial.asked), tangents, saved, gpu(call), backend());
  EXPECT_TRUE(throws<ArgumentError>("attention_packed_backward_tangent", [&] { gpu.finish(); }));
  for (const TensorView result : {trial.direction.out, trial.direction.lse, present(trial.asked.q),
                                  present(trial.asked.k), present(trial.asked.v)}) {
    EXPECT_TRUE(is_all(result, not_a_number));
  }
}

TEST_P(TangentRules, ArraysOnTheHostAreRefused) {
  const Trial trial = trial_of(plain({}));
  OnGpu gpu;
  const Saved saved{gpu.input(make.normal(dtype(), trial.call.out_shape())),
                    gpu.input(make.filled(DType::f32, {1, 1, 2}, 1))};
  const auto refuses = [&](std::string_view words, auto Tangents::* array) {
    Tangents tangents = gpu(trial.direction);
    tangents.*array = trial.direction.*array;
    return throws<ArgumentError>(
        words, [&] { push_forward_into(tangents, saved, gpu(trial.call), backend()); });
  };
  EXPECT_TRUE(refuses("the tangent of q is on cpu", &Tangents::q));
  EXPECT_TRUE(refuses("the tangent of v is on cpu", &Tangents::v));
  EXPECT_TRUE(refuses("the tangent of out is on cpu", &Tangents::out));
  EXPECT_TRUE(refuses("the tangent of lse is on cpu", &Tangents::lse));
}

/// What a dry run of each pass needs, with tangents for q, k and v.
std::array<cuda::Needs, 2> needs_of(Index tokens, double gain) {
  Factory make;
  OnGpu gpu;
  Call call = plain_call(make, {.queries = tokens, .keys = tokens}, DType::bf16);
  using Arg = const Expr&;
  call.options.score_mod = [&](Arg score, Arg /*b*/, Arg /*h*/, Arg /*p*/, Arg /*j*/) {
    return score * gain;
  };
  const Problem problem = problem_of(gpu(call));
  const Saved saved{gpu.input(make.normal(DType::bf16, call.out_shape())),
                    gpu.input(make.normal(DType::f32, problem.statistics_shape()))};
  const BackwardTangentArrays arrays = describe_backward_tangents(
      problem, saved, gpu(all_tangents(make, call)), gpu(usual_gradients(make, call)));
  const cuda::Target target{cuda::Gpu::at(gpu.device().index).limits(), &cuda::sm80_family};
  return {dry_run(tangent_launches(problem, arrays.tangents, target)),
          dry_run(backward_tangent_launches(problem, arrays, target))};
}

TEST(TangentPlans, TakeLinearWorkspaceAndNoNewKernelForOtherLengthsOrConstants) {
  const auto first = needs_of(64, 0.5);
  const auto second = needs_of(640, 3);
  EXPECT_EQ(second[0].workspace_bytes, 0U);
  EXPECT_EQ(second[1].workspace_bytes, 640U * 32);
  EXPECT_TRUE(first[0].variants == second[0].variants);
  EXPECT_TRUE(first[1].variants == second[1].variants);
}

}  // namespace
}  // namespace rapt::test
