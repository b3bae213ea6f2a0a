// Wherever an allocation fails, the caller gets OutOfMemoryError, with nothing written or leaked.
#include <gtest/gtest.h>

#include "support/allocations.hpp"
#include "support/entry_points.hpp"
#include "support/fixtures.hpp"

namespace rapt::test {
namespace {

enum class Ending : std::uint8_t { unaffected, survived, out_of_memory };

/// Any other exception fails the test.
Ending ending_of(FunctionRef<void()> body, Index successes, Shortage shortage) {
  try {
    const FailingAllocation failure(successes, shortage);
    body();
    return failure.happened() ? Ending::survived : Ending::unaffected;
  } catch (const OutOfMemoryError&) {
    return Ending::out_of_memory;
  }
}

// A few allocations are only wished for, such as a sort's buffer. Then the result must be right.
void fail_each_allocation(const EntryPoint& entry, Shortage shortage) {
  Factory make;
  const Use plain = entry.prepare(make);
  plain.run();
  Use use = entry.prepare(make);
  for (Index successes = 0;; ++successes) {
    const Index before = live_allocations();
    const Ending ending = ending_of(use.run, successes, shortage);
    ASSERT_EQ(live_allocations(), before) << "after " << successes;
    if (ending == Ending::out_of_memory) continue;
    ASSERT_TRUE(use.results() == plain.results()) << "after " << successes;
    if (ending == Ending::unaffected) return;
    use = entry.prepare(make);
  }
}

TEST(OutOfMemory, IsReportedByEveryEntryPointAtEveryAllocation) {
  Factory make;
  for (const EntryPoint& entry : entry_points(make)) {
    SCOPED_TRACE(entry.name);
    EXPECT_NO_THROW(fail_each_allocation(entry, Shortage::brief));
    EXPECT_NO_THROW(fail_each_allocation(entry, Shortage::lasting));
  }
}

TEST(OutOfMemory, ComesBeforeAnythingIsWritten) {
  Factory make;
  for (const EntryPoint& entry : entry_points(make)) {
    entry.prepare(make).run();
    const Use use = entry.prepare(make);
    const Index count = allocations_in(entry.prepare(make).run);
    // The last allocation is the one that would follow a write.
    if (count == 0) continue;
    ASSERT_EQ(ending_of(use.run, count - 1, Shortage::lasting), Ending::out_of_memory)
        << entry.name;
    EXPECT_FALSE(use.has_written()) << entry.name;
  }
}

TEST(OutOfMemory, SaysWhatTheMemoryWasForIfItCan) {
  const Function causal = [](const Expr&, const Expr&, const Expr& p, const Expr& j) {
    return j <= p;
  };
  for (const auto& [shortage, words] : {std::pair{Shortage::brief, "memory for the block mask"},
                                        {Shortage::lasting, "not enough memory"}}) {
    EXPECT_TRUE(throws<OutOfMemoryError>(words, [&, shortage = shortage] {
      const FailingAllocation failure(0, shortage);
      BlockMask(causal, 4, 4);
    }));
  }
}

TEST(OutOfMemory, IsAlsoReportedWhileAnotherErrorIsPutIntoWords) {
  Factory make;
  const Call call = plain_call(make, {});
  const MutableTensorView out = outputs_for(make, call).out;
  Plan plan = plan_attention(call.q, call.k, call.v, out);
  const Function all = [](const Expr& b, const Expr&, const Expr&, const Expr&) { return b == 0; };
  const BlockMask blocks(all, 4, 4);
  const Table empty(make.normal(DType::f32, {0}));
  const Options faulty{.score_mod = [&](const Expr&, const Expr& b, const Expr&, const Expr&,
                                        const Expr&) { return empty[b]; }};
  const std::vector<std::function<void()>> mistakes{
      [&] { attention(call.q, call.k, call.v, call.q); },
      [&] { attention(call.q, call.k, call.v, out, faulty); },
      [&] { plan.bind({.out = call.q}); },
      [&] { plan.run({}); },
      [&] { plan.run({}, [](int, Task) {}); },
      [&] { plan.pieces(9); },
      [&] { plan.run_piece(0, 9, 0, {}); },
      [] { set_num_threads(0); },
      [] { const UseBackend scope("none"); },
      [] { Dims{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13}; },
      [] { contiguous_strides({max_position, max_position}); },
      [] { cast(Expr(1), DType::u64); },
      [] { Table(TensorView(nullptr, DType::u64, {}, {})); },
      [] { Function("nonsense", {}); },
      [&] { BlockMask(all, -1, 4); },
      [] { BlockMask::load({}); },
      [] { BlockMask::view({}); },
      [&] { blocks.on_device({}, nullptr); },
      [&] { blocks.blocks(0, 0); },
      [&] { blocks.picture(1); }};
  for (std::size_t n = 0; n < mistakes.size(); ++n) {
    const auto until_refused = [&] {
      Index successes = 0;
      while (ending_of(mistakes[n], successes, Shortage::lasting) == Ending::out_of_memory)
        ++successes;
    };
    EXPECT_TRUE(throws<Error>("", until_refused)) << "mistake " << n;
  }
}

TEST(OutOfMemory, CannotStopALongExpressionFromBeingFreed) {
  const Index before = live_allocations();
  std::optional<Expr> sum = Expr(1);
  for (int n = 0; n < 50'000; ++n) sum = detach(cast(*sum, DType::i64));
  EXPECT_EQ(ending_of([&] { sum.reset(); }, 0, Shortage::lasting), Ending::unaffected);
  EXPECT_EQ(live_allocations(), before);
}

// The self-checks allocate thousands of times, so the failures are spread out.
TEST(FirstUseOutOfMemory, DropsNoBackEndAndLeavesNothingHalfMade) {
  Factory make;
  for (const EntryPoint& entry : entry_points(make)) {
    SCOPED_TRACE(entry.name);
    const Use use = entry.prepare(make);
    Index successes = 0;
    while (ending_of(use.run, successes, Shortage::brief) != Ending::unaffected) {
      successes += 1 + successes / 8;
    }
    const Use again = entry.prepare(make);
    again.run();
    EXPECT_TRUE(use.results() == again.results());
  }
  const Call call = plain_call(make, {});
  for (const auto& [backend, reason] : explain(call.q, call.k, call.v).passed_over) {
    EXPECT_EQ(reason.find("self-check"), std::string::npos) << backend << ": " << reason;
  }
}

}  // namespace
}  // namespace rapt::test
