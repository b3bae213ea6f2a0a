// Plans, as an engine uses them, and calls that run out of memory.
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "core/argument.hpp"
#include "support/accuracy.hpp"
#include "support/allocations.hpp"
#include "support/fixtures.hpp"
#include "support/gradients.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

constexpr int threads = 3;

/// A call with every array that can be bound, and enough work for all the threads.
Call layer(Factory& make) {
  constexpr Index tokens = 100;
  Call call =
      plain_call(make, {.queries = tokens, .keys = tokens, .heads = {6, 3}, .head = {24, 24}});
  const auto mostly_true = [&](const Dims&) { return make.random().chance(0.9); };
  call.options = {
      .key_mask = make.array(DType::boolean, {tokens}, mostly_true),
      .mask = make.array(DType::boolean, {tokens, tokens}, mostly_true),
      .bias = {make.normal(DType::f32, {1, tokens}), make.normal(DType::f16, {tokens, 1})},
      .alibi = make.normal(DType::f32, {6}),
      .sinks = make.normal(DType::f32, {6})};
  return call;
}

Arrays arrays_of(const Call& call, const Result& result) {
  const Options& options = call.options;
  return {.q = call.q,
          .k = call.k,
          .v = call.v,
          .out = result.out,
          .key_mask = options.key_mask,
          .mask = call.mask_array(),
          .bias = options.bias,
          .alibi = options.alibi,
          .sinks = options.sinks,
          .lse = result.lse};
}

class Plans : public OnEachBackend {
 protected:
  testing::AssertionResult has_run() { return same_bits(result, run(make, call, backend())); }

  const Call call = layer(make);
  const Result result = outputs_for(make, call);
  Plan plan = plan_into(result, call, backend(), threads);
  const std::span<std::byte> workspace = make.poisoned_bytes(plan.workspace_bytes());
};
INSTANTIATE_TEST_SUITE_P(, Plans, testing::ValuesIn(cpu_backends()), name_of_backend);

TEST_P(Plans, WriteNothingUntilTheyRun) {
  EXPECT_EQ(plan.backend(), backend());
  EXPECT_EQ(plan.workers(), threads);
  EXPECT_TRUE(is_untouched(result.out));
  plan.run(workspace);
  EXPECT_TRUE(has_run());
}

TEST_P(Plans, ReadTheirArraysAtEachRunAndSurviveAMove) {
  plan.run(workspace);
  fill(narrow(call.k, 0, {3, 40}), 0.5);
  const Plan moved = std::move(plan);
  moved.run(workspace);
  EXPECT_TRUE(has_run());
}

TEST_P(Plans, CopyTheirOffsetsAndStarts) {
  Call packed = plain_call(make, {.queries = 9, .keys = 9});
  const MutableTensorView offsets = make.of(DType::i32, {3}, {0, 4, 9});
  const MutableTensorView starts = make.of(DType::i64, {2}, {1, -2});
  packed.offsets = {offsets, offsets};
  packed.options = {.causal = true, .q_start = TensorView(starts)};
  const Result expected = run(make, packed, backend());
  const Result got = outputs_for(make, packed);
  const Plan copied = plan_into(got, packed, backend(), 1);
  fill(offsets, 1000);
  fill(starts, 1000);
  copied.run(make.poisoned_bytes(copied.workspace_bytes()));
  EXPECT_TRUE(same_bits(got, expected));
}

TEST_P(Plans, AllocateNothingToBindOrRun) {
  const Arrays arrays = arrays_of(call, result);
  const auto serially = [](int count, Task task) {
    for (int index = 0; index < count; ++index) task(index);
  };
  EXPECT_EQ(allocations_in([&] { plan.bind(arrays); }), 0);
  EXPECT_EQ(allocations_in([&] { plan.run(workspace, serially); }), 0);
  EXPECT_EQ(allocations_in([&] { plan.run_piece(0, 0, 0, workspace); }), 0);
  plan.run(workspace);  // Starts Rapt's threads.
  EXPECT_EQ(allocations_in([&] { plan.run(workspace); }), 0);
  EXPECT_GT(allocations_in([&] { plan_into(result, call, backend(), threads); }), 0);
}

TEST_P(Plans, RunOnTheHostsThreads) {
  std::atomic<int> tasks = 0;
  plan.run(workspace, [&](int count, Task task) {
    EXPECT_LE(count, plan.workers());
    std::vector<std::thread> hosts;
    for (int index = count - 1; index >= 0; --index) hosts.emplace_back(task, index);
    for (std::thread& host : hosts) host.join();
    tasks += count;
  });
  EXPECT_GE(tasks, threads);
  EXPECT_TRUE(has_run());
}

TEST_P(Plans, RunTheirPiecesInAnyOrderOnAnyWorker) {
  for (int phase = 0; phase < plan.phases(); ++phase) {
    for (const Index piece : make.random().permutation(plan.pieces(phase))) {
      const auto worker = static_cast<int>(make.random().between(0, plan.workers() - 1));
      plan.run_piece(phase, piece, worker, workspace);
    }
  }
  EXPECT_TRUE(has_run());
}

TEST_P(Plans, TakeAWorkspaceOfAnyAlignmentAndContents) {
  const Result expected = run(make, call, backend());
  for (const std::size_t spare : {0, 1, 4, 63, 127}) {
    const Pages pages(plan.workspace_bytes() + spare, Edge::back);
    const auto dirty = pages.bytes().first(plan.workspace_bytes());
    for (std::byte& byte : dirty) byte = std::byte(make.random().pick({0x00, 0x7f, 0x80, 0xff}));
    fill(result.out, not_a_number);
    plan.run(dirty);
    EXPECT_TRUE(same_bits(result, expected)) << spare;
    for (const std::byte beyond : pages.bytes().last(spare)) ASSERT_EQ(beyond, std::byte{0});
  }
}

TEST_P(Plans, BindEveryArray) {
  const Call next = layer(make);
  const Result next_result = outputs_for(make, next);
  plan.bind(arrays_of(next, next_result));
  plan.run(workspace);
  EXPECT_TRUE(same_bits(next_result, run(make, next, backend())));
  EXPECT_TRUE(is_untouched(result.out) && is_untouched(result.lse));
}

TEST_P(Plans, BindTheirStatistics) {
  const MutableTensorView first = make.poisoned(DType::f32, joined(call.lse_shape(), {2}));
  const MutableTensorView next = make.poisoned(DType::f32, first.shape);
  Call saving = call;
  saving.options.statistics = first;
  Plan bound = plan_into(result, saving, backend(), threads);
  bound.bind({.statistics = next});
  bound.run(workspace);
  EXPECT_TRUE(same_bits(next, save(make, call, backend()).statistics));
  EXPECT_TRUE(is_untouched(first));
}

TEST_P(Plans, KeepTheArraysThatABindLeavesOut) {
  Call mixed = call;
  mixed.v = layer(make).v;
  plan.bind({.v = mixed.v});
  plan.run(workspace);
  EXPECT_TRUE(same_bits(result, run(make, mixed, backend())));
}

TEST_P(Plans, AreUnchangedByABindThatFails) {
  const Call next = layer(make);
  const Result next_result = outputs_for(make, next);
  const auto binding = [&](void (*spoil)(Arrays&)) {
    return [&, spoil] {
      Arrays arrays = arrays_of(next, next_result);
      spoil(arrays);
      plan.bind(arrays);
    };
  };
  EXPECT_TRUE(
      throws<ArgumentError>("lse has shape", binding([](Arrays& a) { --a.lse->shape[1]; })));
  EXPECT_TRUE(throws<ArgumentError>("v has shape", binding([](Arrays& a) { ++a.v->strides[0]; })));
  EXPECT_TRUE(throws<ArgumentError>("sinks has", binding([](Arrays& a) { a.sinks->data = {}; })));
  EXPECT_TRUE(
      throws<ArgumentError>("bias has 1", binding([](Arrays& a) { a.bias = a.bias.first(1); })));
  EXPECT_TRUE(throws<ArgumentError>("out overlaps q", binding([](Arrays& a) { a.q = *a.out; })));
  EXPECT_TRUE(throws<ArgumentTypeError>("alibi is float16",
                                        binding([](Arrays& a) { a.alibi->dtype = DType::f16; })));
  plan.run(workspace);
  EXPECT_TRUE(has_run());
  EXPECT_TRUE(is_untouched(next_result.out));
}

TEST_P(Plans, RefuseToBindAnArrayThatTheyWereMadeWithout) {
  Plan plain = plan_into(result, {call.q, call.k, call.v}, backend(), 1);
  EXPECT_TRUE(throws<ArgumentError>("mask cannot be bound",
                                    [&] { plain.bind({.mask = call.mask_array()}); }));
}

TEST_P(Plans, RefuseBadNumbersAndShortWorkspaces) {
  const auto too_short = workspace.first(workspace.size() - 1);
  EXPECT_TRUE(throws<ArgumentError>("workspace", [&] { plan.run(too_short); }));
  EXPECT_TRUE(throws<ArgumentError>("workspace", [&] { plan.run_piece(0, 0, 0, too_short); }));
  for (const int phase : {-1, plan.phases()}) {
    EXPECT_TRUE(throws<ArgumentError>("phase", [&] { plan.run_piece(phase, 0, 0, workspace); }));
  }
  for (const Index piece : {Index{-1}, plan.pieces(0)}) {
    EXPECT_TRUE(throws<ArgumentError>("piece", [&] { plan.run_piece(0, piece, 0, workspace); }));
  }
  for (const int worker : {-1, plan.workers()}) {
    EXPECT_TRUE(throws<ArgumentError>("worker", [&] { plan.run_piece(0, 0, worker, workspace); }));
  }
  EXPECT_TRUE(throws<ArgumentError>("threads", [&] { plan_into(result, call, backend(), 0); }));
  EXPECT_TRUE(is_untouched(result.out));
}

// A few allocations are only wished for, such as a sort's buffer. Then the call must still be
// right.
TEST_P(Plans, ReportEachFailedAllocationBeforeWritingAnything) {
  const Result expected = run(make, call, backend());
  int errors = 0;
  for (Index successes = 0;; ++successes) {
    const Result got = outputs_for(make, call);
    Options options = call.options;
    options.lse = got.lse;
    options.backend = backend();
    try {
      const FailingAllocation failure(successes);
      attention(call.q, call.k, call.v, got.out, options);
      if (!failure.happened()) break;
    } catch (const OutOfMemoryError&) {
      ++errors;
      ASSERT_TRUE(is_untouched(got.out) && is_untouched(got.lse)) << successes;
      continue;
    }
    ASSERT_TRUE(same_bits(got, expected)) << successes;
  }
  EXPECT_GE(errors, 3);
}

}  // namespace
}  // namespace rapt::test
