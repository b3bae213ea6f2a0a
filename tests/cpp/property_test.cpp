// Seeded problems across every entry point, option and CPU back end, each held to the reference
// or, for the tangent passes, to a formula of their own.
// All arrays lie against guard pages, and outputs and workspaces are poisoned first.
//
// RAPT_TEST_PROBLEMS sets how many seeds are tried, and RAPT_TEST_FIRST_SEED the first.
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <map>

#include "base/text.hpp"
#include "core/argument.hpp"
#include "support/accuracy.hpp"
#include "support/cache_writes.hpp"
#include "support/cached_call.hpp"
#include "support/gradients.hpp"
#include "support/random_call.hpp"
#include "support/slice.hpp"
#include "support/stretches.hpp"
#include "support/tangents.hpp"
#include "support/views.hpp"
#include "support/weights.hpp"

namespace rapt::test {
namespace {

constexpr int parts = 4;

/// How many problems were of each kind, or reached each path.
using Tally = std::map<std::string, Index>;

bool has_coarse_out(const Call& call) {
  return epsilon_of(call.out_type.value_or(call.q.dtype)) > epsilon_of(call.sum_type());
}

/// The gradients that follow from `out` as it was stored. The bound allows for a typical rounding
/// of a coarse out, and among so many problems a few have the worst. That rounding only shifts each
/// row's dO · out, as a gradient of its lse would, so the reference can be told of it exactly.
Expectation expectation_given(Factory& make, Call call, Gradients asked, const TensorView& out) {
  const TensorView exact = run(make, widened(make, call), "reference").out;
  const int rank = out.rank() - 3;
  asked.lse = make.array(DType::f64, call.lse_shape(), [&](const Dims& row) {
    double shifted = asked.lse ? get(*asked.lse, row) : 0;
    for (Index channel = 0; channel < call.value_size(); ++channel) {
      const Dims at = joined(leading(row, rank), {row[rank + 1], row[rank], channel});
      shifted -= get(asked.out, at) * (get(out, at) - get(exact, at));
    }
    return shifted;
  });
  call.out_type.reset();
  return Expectation(call, asked);
}

/// What each back end's backward pass should give. Most store the same out, and share one answer.
class BackwardOracle {
 public:
  BackwardOracle(Factory& make, const Call& call, const Gradients& asked)
      : make_(make), call_(call), asked_(asked) {}

  const Expectation& given(const TensorView& out) {
    if (!has_coarse_out(call_)) return expected_ ? *expected_ : expected_.emplace(call_, asked_);
    if (expected_ && same_bits(out, out_)) return *expected_;
    out_ = out;
    return expected_.emplace(expectation_given(make_, call_, asked_, out));
  }

 private:
  Factory& make_;
  const Call& call_;
  const Gradients& asked_;
  TensorView out_;
  std::optional<Expectation> expected_;
};

/// One seed's problem.
class Trial {
 public:
  Trial(Index seed, Tally& tally) : make_(seed), random_(make_.random()), tally_(tally) {}

  void run() {
    struct Kind {
      const char* name;
      void (Trial::*check)();
      int percent;
    };
    static constexpr std::array kinds{Kind{"forward", &Trial::forward, 20},
                                      Kind{"plan", &Trial::planned, 12},
                                      Kind{"cached", &Trial::cached, 12},
                                      Kind{"cached plan", &Trial::cached_plan, 6},
                                      Kind{"long decoding", &Trial::long_decoding, 3},
                                      Kind{"backward", &Trial::backward, 18},
                                      Kind{"long backward", &Trial::long_backward, 2},
                                      Kind{"merge", &Trial::merged, 5},
                                      Kind{"stretches", &Trial::stretches, 6},
                                      Kind{"weights", &Trial::chosen_weights, 5},
                                      Kind{"key_weights", &Trial::weights_of_keys, 4},
                                      Kind{"write_cache", &Trial::write, 7}};
    Index left = random_.between(0, 99);
    const Kind* kind = kinds.data();
    for (; left >= kind->percent; ++kind) left -= kind->percent;
    ++tally_[kind->name];
    SCOPED_TRACE(kind->name);
    (this->*kind->check)();
  }

  /// Both tangent passes, as one-line calls or with their pieces shuffled.
  void tangents() {
    const bool is_long = random_.chance(0.06);
    const Call call = is_long ? long_call() : any_call();
    const Tangents direction = random_tangents(make_, call);
    const Gradients asked = random_gradients(make_, call);
    const auto threads =
        is_long || random_.chance(0.5) ? std::optional(random_.pick({2, 3, 16})) : std::nullopt;
    note("long", is_long);
    EXPECT_TRUE(has_accurate_tangents(make_, call, direction, asked, threads))
        << ": " << summary_of(call);
  }

 private:
  void forward() {
    const Call call = any_call();
    EXPECT_TRUE(is_accurate_everywhere(make_, call)) << ": " << summary_of(call);
  }

  void planned() {
    const Call call = any_call();
    check_plans(call, [&](const Result& result, const std::string& backend, int threads) {
      return plan_into(result, call, backend, threads);
    });
  }

  void cached() {
    const CachedCall call = noted(random_cached_call(make_));
    EXPECT_TRUE(is_accurate_everywhere(make_, call)) << ": " << summary_of(call.call);
  }

  void cached_plan() { check_plans(noted(random_cached_call(make_))); }

  /// Few rows over keys enough to be split.
  void long_decoding() {
    const Index keys = random_.pick<Index>({1024, 1088, 2048}) + random_.between(-1, 70);
    const Heads heads{random_.pick({1, 1, 2}), 1};
    const Index queries = random_.pick({1, 1, 1, 2, 5});
    Call call = ragged_call(make_, {{queries, keys}, {1, random_.between(0, 70)}}, heads,
                            small_heads(1), float_type(random_));
    add_random_options(make_, call, 0.15);
    add_random_functions(make_, call, 0.2);
    add_random_dropout(make_, call, 0.2);
    check_plans(noted(CachedCall(make_, call, {random_.pick<Index>({0, 16, 100})})));
  }

  void backward() {
    const Call call = any_call();
    check_backward(call, [&](const Gradients& got, const Saved& saved, const std::string& backend) {
      differentiate_into(got, saved, call, backend);
    });
  }

  void long_backward() {
    const Call call = long_call();
    bool is_wavefront = false;
    check_backward(call, [&](const Gradients& got, const Saved& saved, const std::string& backend) {
      const BackwardPlan plan(got, saved, call, backend, random_.pick({2, 3, 16}));
      plan.run_shuffled(make_);
      is_wavefront |=
          plan.job().phases() > BackwardPlan(got, saved, call, backend, 1).job().phases();
    });
    note("with a wavefront", is_wavefront);
  }

  void check_backward(const Call& call,
                      FunctionRef<void(const Gradients&, const Saved&, const std::string&)> pass) {
    const Gradients asked = random_gradients(make_, call);
    BackwardOracle oracle(make_, call, asked);
    for (const std::string& backend : kernels_for(call.q.dtype)) {
      SCOPED_TRACE(text("on ", backend, ": ", summary_of(call)));
      const Saved saved = save(make_, call, backend);
      const Gradients got = renewed(make_, asked);
      pass(got, saved, backend);
      const Expectation& expected = oracle.given(saved.out);
      EXPECT_TRUE(expected.out().admits(saved.out));
      EXPECT_TRUE(expected.admits_gradients(got));
      for (const Wanted& wanted : wanted_of(call, got)) {
        EXPECT_TRUE(!wanted.gradient || make_.gaps_are_untouched(*wanted.gradient)) << wanted.name;
      }
    }
  }

  void merged() {
    const Call call = dense_call();
    const Stretches parts_of_call(make_, call);
    const Expectation expected(call);
    for (const std::string& backend : backends_for(call)) {
      const Result result = parts_of_call.merged_by_lse(backend);
      EXPECT_TRUE(is_right(expected, result)) << " on " << backend << ": " << summary_of(call);
    }
  }

  void stretches() {
    Call call = dense_call();
    call.out_type.reset();  // A merged state is rounded to q's type.
    SCOPED_TRACE(summary_of(call));
    const Stretches parts_of_call(make_, call);
    const Gradients asked = all_gradients(make_, call);
    BackwardOracle oracle(make_, call, asked);
    for (const std::string& backend : backends_for(call)) {
      const MutableTensorView statistics =
          make_.poisoned(call.sum_type(), joined(call.lse_shape(), {2}), Strides::tangled);
      const Result result = parts_of_call.merged_as_states(backend, statistics);
      const Expectation& expected = oracle.given(result.out);
      EXPECT_TRUE(is_right(expected, result)) << " on " << backend;
      const Gradients got = parts_of_call.differentiate(asked, {result.out, statistics}, backend);
      EXPECT_TRUE(expected.admits_gradients(got)) << " on " << backend;
    }
  }

  void chosen_weights() {
    const Call call = dense_call(0.25);  // The oracle's V has a channel for each key.
    SCOPED_TRACE(summary_of(call));
    expect_accurate_weights(make_, call, random_selection(random_, call));
  }

  void weights_of_keys() {
    const Call call = dense_call();
    SCOPED_TRACE(summary_of(call));
    expect_accurate_totals(make_, call);
  }

  void write() { EXPECT_TRUE(random_write_is_exact(make_)); }

  void check_plans(const CachedCall& cached) {
    check_plans(cached.plain(make_),
                [&](const Result& result, const std::string& backend, int threads) {
                  return cached.plan_into(result, backend, threads);
                });
  }

  /// Gives each phase's pieces to any workers in any order.
  void check_plans(const Call& call,
                   const std::function<Plan(const Result&, const std::string&, int)>& plan_for) {
    const Expectation expected(call);
    bool is_split = false;
    for (const std::string& backend : kernels_for(call.q.dtype)) {
      const Result result = outputs_for(make_, call, Strides::tangled);
      const Plan plan = plan_for(result, backend, random_.pick({1, 2, 3, 16}));
      const std::span<std::byte> workspace = make_.poisoned_bytes(plan.workspace_bytes());
      for (int phase = 0; phase < plan.phases(); ++phase) {
        for (const Index piece : random_.permutation(plan.pieces(phase))) {
          const auto worker = static_cast<int>(random_.between(0, plan.workers() - 1));
          plan.run_piece(phase, piece, worker, workspace);
        }
      }
      plan.check();
      is_split |= plan.phases() > 1;
      EXPECT_TRUE(is_right(expected, result)) << " on " << backend << ": " << summary_of(call);
    }
    note("with splits", is_split);
  }

  testing::AssertionResult is_right(const Expectation& expected, const Result& result) const {
    if (make_.gaps_are_untouched(result.out) && make_.gaps_are_untouched(result.lse)) {
      return expected.admits(result);
    }
    return testing::AssertionFailure() << "the gaps of an output were written";
  }

  HeadSizes small_heads(int least) {
    const auto size = [&] { return static_cast<int>(random_.between(least, least + 8)); };
    return {size(), size()};
  }

  Call any_call() { return draw_call(1, true); }
  Call dense_call(double share = 1) { return draw_call(share, false); }

  /// One head, with rows and keys enough for a wavefront.
  Call long_call() {
    const Sizes sizes{.queries = random_.between(48, 100),
                      .keys = random_.between(256, 290),
                      .head = small_heads(7)};
    return finished(random_call(make_, sizes, false));
  }

  /// Most are small, since the oracle's time follows the pairs. A low limit favours calls that have
  /// none, so most of those are drawn again.
  Call draw_call(double share, bool may_be_packed) {
    share *= random_.pick({0.03, 0.1, 0.1, 0.1, 0.3, 0.3, 1.0});
    while (true) {
      Call call = random_call(make_, share);
      if ((call.q.empty() || call.k.empty()) && random_.chance(0.85)) continue;
      if (may_be_packed || !call.offsets) return finished(std::move(call));
    }
  }

  Call finished(Call call) {
    // If q and k both repeat one channel, a score is a sum of equal terms, whose roundings all lean
    // one way. The stable bound is for roundings that do not, and hundreds of them can exceed it.
    const auto repeats = [](const TensorView& x) { return x.strides[x.rank() - 1] == 0; };
    if (repeats(call.q) && repeats(call.k) && call.key_size() > 16) {
      call.k = make_.normal(call.k.dtype, call.k.shape, Strides::tangled);
    }
    add_random_dropout(make_, call, 0.25);
    note("packed", call.offsets.has_value());
    note_options(call);
    return call;
  }

  CachedCall noted(CachedCall cached) {
    note("paged", cached.cache.page_table.has_value());
    note_options(cached.call);
    return cached;
  }

  void note_options(const Call& call) {
    const bool has_blocks = std::holds_alternative<BlockMask>(call.options.mask);
    note("with a block mask", has_blocks);
    note("with a mask function", call.has_mask_function() && !has_blocks);
    note("with a score function", call.options.score_mod.has_value());
    note("with dropout", call.options.dropout != 0);
    note("with over 64 keys", call.key_tokens() > 64);
    note("without pairs", call.q.empty() || call.k.empty());
  }

  void note(const char* what, bool holds) { tally_[what] += holds ? 1 : 0; }

  Factory make_;
  Random& random_;
  Tally& tally_;
};

/// While it lives, a crash first prints these words, which a guard page would otherwise lose.
class LastWords {
 public:
  explicit LastWords(std::string_view words) {
    current = words;
    struct sigaction action{};
    action.sa_handler = speak;
    for (std::size_t n = 0; n < signals.size(); ++n) sigaction(signals[n], &action, &before[n]);
  }
  LastWords(const LastWords&) = delete;
  LastWords& operator=(const LastWords&) = delete;
  ~LastWords() { restore(); }

 private:
  static void restore() {
    for (std::size_t n = 0; n < signals.size(); ++n) sigaction(signals[n], &before[n], nullptr);
  }

  /// On return the signal comes again, to the handler from before.
  static void speak(int /*signal*/) {
    [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, current.data(), current.size());
    restore();
  }

  static constexpr std::array signals{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
  static inline std::array<struct sigaction, signals.size()> before{};
  static inline std::string_view current;
};

Index from_environment(const char* name, Index usual) {
  const char* value = std::getenv(name);
  return value == nullptr ? usual : std::stoll(value);
}

/// Gives `check` the trial of each seed in one part.
void try_seeds(int part, Index usual_problems, void (Trial::*check)()) {
  const Index first = from_environment("RAPT_TEST_FIRST_SEED", 0);
  const Index count = from_environment("RAPT_TEST_PROBLEMS", usual_problems);
  Tally tally;
  for (const Index n : Random(testing::UnitTest::GetInstance()->random_seed()).permutation(count)) {
    const Index seed = first + n;
    if (seed % parts != part || (count > 1 && !is_in_slice(seed))) continue;
    const std::string words = text("seed ", seed, ", replayed by RAPT_TEST_FIRST_SEED=", seed,
                                   " RAPT_TEST_PROBLEMS=1 rapt_properties\n");
    const LastWords last_words(words);
    SCOPED_TRACE(words);
    try {
      (Trial(seed, tally).*check)();
    } catch (const std::exception& error) {
      ADD_FAILURE() << "it threw \"" << error.what() << '"';
    }
    ++tally["all"];
  }
  for (const auto& [what, problems] : tally) std::cout << what << ": " << problems << '\n';
}

/// In parts, which CTest runs side by side.
class Problems : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, Problems, testing::Range(0, parts));

TEST_P(Problems, AgreeWithTheReference) { try_seeds(GetParam(), 400, &Trial::run); }

TEST_P(Problems, HaveTheFormulasTangents) { try_seeds(GetParam(), 100, &Trial::tangents); }

}  // namespace
}  // namespace rapt::test
