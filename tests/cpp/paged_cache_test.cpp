// PagedCache against plain lists of tokens, from many threads, and while allocations fail.
#include "rapt/paged_cache.hpp"

#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <thread>

#include "core/page_manager.hpp"
#include "support/allocations.hpp"
#include "support/fixtures.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

constexpr PagedCacheOptions small_cache{
    .layers = 2, .pages = 24, .kv_heads = 1, .head_size = 1, .page_size = 4};

/// Each token is one number. Queries of 0 weigh all keys alike, so a row is its sequence's mean.
using TokenList = std::vector<float>;

void write_layers(const CacheStep& step, const TokenList& tokens) {
  const TensorView x(tokens.data(), {std::ssize(tokens), 1, 1});
  for (Index layer = 0; layer < small_cache.layers; ++layer) step.write(layer, x, x);
}

TokenList means_in(const CacheStep& step) {
  const TokenList zeros(step.positions().size());
  TokenList means(zeros.size());
  const Dims shape{std::ssize(zeros), 1, 1};
  step.attend(1, {zeros.data(), shape}, {means.data(), shape});
  return means;
}

TokenList extend(PagedCache& cache, Index sequence, const TokenList& tokens) {
  const CacheStep step = cache.reserve({{sequence, std::ssize(tokens)}});
  write_layers(step, tokens);
  return means_in(step);
}

/// Random calls on sequences of its own, which it frees in the end.
void live_a_history(PagedCache& cache, std::uint64_t seed, int calls) {
  Random random(seed);
  std::map<Index, TokenList> lists;
  const auto step = [&] {
    std::vector<NewTokens> counts;
    TokenList tokens;
    TokenList means;
    auto after = lists;
    for (auto& [sequence, list] : after) {
      counts.push_back({sequence, random.pick({0, 1, 1, 5})});
      for (Index n = 0; n < counts.back().count; ++n) {
        list.push_back(tokens.emplace_back(random.between(-99, 99)));
      }
      const float sum = std::accumulate(list.begin(), list.end(), 0.0F);
      means.insert(means.end(), counts.back().count, sum / static_cast<float>(list.size()));
    }
    const CacheStep reserved = cache.reserve(counts);
    lists = after;
    write_layers(reserved, tokens);
    const TokenList got = means_in(reserved);
    for (std::size_t n = 0; n < means.size(); ++n) ASSERT_NEAR(got[n], means[n], 1e-3);
  };
  for (int call = 0; call < calls; ++call) {
    if (lists.empty()) lists[cache.add()] = {};
    auto& [sequence, list] = *std::next(lists.begin(), random.between(0, std::ssize(lists) - 1));
    ASSERT_EQ(cache.length(sequence), std::ssize(list));
    const Index length = random.between(0, std::ssize(list));
    if (random.chance(0.2)) {
      lists[cache.fork(sequence, length)] = {list.begin(), list.begin() + length};
    } else if (random.chance(0.15)) {
      cache.truncate(sequence, length);
      list.resize(length);
    } else if (random.chance(0.1 * static_cast<double>(lists.size()))) {
      cache.free(sequence);
      lists.erase(Index{sequence});
    } else {
      try {
        step();
      } catch (const OutOfMemoryError& error) {
        ASSERT_NE(std::string_view(error.what()).find("are free"), std::string_view::npos);
      }
    }
  }
  for (const auto& [sequence, list] : lists) cache.free(sequence);
}

TEST(PagedCaches, HoldWhatListsOfTokensWouldOnAnyNumberOfThreads) {
  // With one channel, a token's scale holds all of its size.
  for (const auto& [count, dtype] : {std::pair(1, DType::f32), {4, DType::f32}, {2, DType::i8}}) {
    PagedCacheOptions options = small_cache;
    options.dtype = dtype;
    PagedCache cache(options);
    std::vector<std::thread> threads;
    threads.reserve(count);
    for (int n = 0; n < count; ++n) threads.emplace_back([&, n] { live_a_history(cache, n, 600); });
    for (std::thread& thread : threads) thread.join();
    EXPECT_EQ(cache.free_pages(), small_cache.pages);
  }
}

TEST(PagedCaches, AgreeWithPlainAttentionInEitherLayoutWithScalesAndValuesInKeys) {
  Factory make;
  const auto eighths = [&](const Dims&) {
    return static_cast<double>(make.random().between(-8, 8)) / 8;
  };
  for (const Layout layout : {Layout::bshd, Layout::bhsd}) {
    PagedCache cache({.layers = 2,
                      .pages = 4,
                      .kv_heads = 2,
                      .head_size = 8,
                      .dtype = DType::i8,
                      .page_size = 3,
                      .value_size = 5,
                      .value_in_key = true,
                      .k_scale = make.of(DType::f32, {2, 2}, {1, 1, 0x1p-3, 0x1p-6})});
    const CacheStep step = cache.reserve({{cache.add(), 5}, {cache.add(), 5}});
    EXPECT_EQ(step.positions()[6], 1);
    EXPECT_EQ(step.offsets()[2], 10);
    const Dims shape = layout == Layout::bshd ? Dims{2, 5, 2, 8} : Dims{2, 2, 5, 8};
    const TensorView q = make.normal(DType::f32, shape);
    const TensorView k = make.array(DType::f32, shape, eighths);
    const TensorView v = narrow(k, 3, {0, 5});
    const MutableTensorView got = make.poisoned(DType::f32, v.shape);
    const MutableTensorView wanted = make.poisoned(DType::f32, v.shape);
    const Options options{.layout = layout, .causal = true, .backend = "reference"};
    step.write(1, k, v, layout);
    step.attend(1, q, got, options);
    attention(q, k, v, wanted, options);
    for_each_index(v.shape,
                   [&](const Dims& at) { EXPECT_NEAR(get(got, at), get(wanted, at), 1e-6); });
  }
}

TEST(PagedCaches, RefuseBadSettingsAndMisuse) {
  Factory make;
  const auto refuses = [](std::string_view words, const auto& spoil) {
    PagedCacheOptions options = small_cache;
    spoil(options);
    return throws<Error>(words, [&] { const PagedCache cache(options); });
  };
  EXPECT_TRUE(refuses("page_size is 0", [](auto& o) { o.page_size = 0; }));
  EXPECT_TRUE(refuses("fewer pages", [](auto& o) { o.pages = max_position; }));
  EXPECT_TRUE(refuses("is int32", [](auto& o) { o.dtype = DType::i32; }));
  EXPECT_TRUE(refuses("v_scale is -1", [](auto& o) { o.v_scale = -1.0; }));
  EXPECT_TRUE(refuses("broadcasts", [&](auto& o) { o.k_scale = make.filled(DType::f32, {3}, 1); }));

  PagedCache cache(small_cache);
  const Index sequence = cache.add();
  const CacheStep step = cache.reserve({{sequence, 2}});
  EXPECT_TRUE(throws<ArgumentError>("has not been written", [&] { means_in(step); }));
  EXPECT_TRUE(throws<ArgumentError>("the step's 2 tokens", [&] { write_layers(step, {1}); }));
  EXPECT_TRUE(throws<ArgumentError>("truncate(0, 0)", [&] { cache.fork(sequence); }));
  write_layers(step, {1, 3});
  EXPECT_TRUE(throws<OutOfMemoryError>("23 are free", [&] {
    cache.reserve({{sequence, highest_integer}, {cache.add(), highest_integer}});
  }));
  EXPECT_EQ(means_in(step), (TokenList{2, 2}));
  cache.free(sequence);
  EXPECT_TRUE(throws<ArgumentError>("sequence 0 has been freed", [&] { means_in(step); }));
}

TEST(PagedCaches, AreAsTheyWereWhereverAnAllocationFails) {
  const TokenList tokens{8, 9};
  using Change = std::function<void(PagedCache&, const CacheStep&)>;
  const std::vector<Change> changes{
      [](PagedCache& cache, const CacheStep&) { cache.add(); },
      [](PagedCache& cache, const CacheStep&) { cache.fork(0, 5); },
      [](PagedCache& cache, const CacheStep&) { cache.reserve({{0, 9}, {1, 1}}); },
      [&](PagedCache&, const CacheStep& open) {
        const TensorView x(tokens.data(), {2, 1, 1});
        open.write(0, x, x);
      }};
  for (const Change& change : changes) {
    for (Index successes = 0;; ++successes) {
      PagedCache cache(small_cache);
      extend(cache, cache.add(), {1, 2, 3, 4, 5, 6});
      cache.fork(0);
      const CacheStep open = cache.reserve({{cache.add(), 2}});
      const auto fails = [&] {
        try {
          const FailingAllocation failure(successes, Shortage::lasting);
          change(cache, open);
          return false;
        } catch (const OutOfMemoryError&) {
          return true;
        }
      };
      if (!fails()) {
        EXPECT_GT(successes, 0);
        break;
      }
      ASSERT_EQ(cache.free_pages(), small_cache.pages - 3) << successes;
      write_layers(open, tokens);
      ASSERT_NEAR(extend(cache, 0, {7})[0], 4, 1e-5);
      ASSERT_NEAR(extend(cache, 1, {0})[0], 3, 1e-5);
      ASSERT_EQ(cache.add(), 3);
      for (Index sequence = 0; sequence < 4; ++sequence) cache.free(sequence);
      ASSERT_EQ(cache.free_pages(), small_cache.pages);
    }
  }
}

/// A callback may call the manager, and so plays another thread that comes at the worst moment.
struct PageManagers : testing::Test {
  std::shared_ptr<PageManager::Step> reserve(
      const std::vector<PageManager::Growth>& growths,
      const std::function<void()>& meanwhile = [] {}) {
    std::shared_ptr<PageManager::Step> result;
    manager.reserve(growths, [&](const auto& step, const auto& /*copies*/) {
      result = step;
      meanwhile();
    });
    return result;
  }

  Index filled(Index tokens) {
    const Index sequence = manager.add();
    latest = reserve({{sequence, tokens}});
    manager.write(*latest, 0, [] {});
    return sequence;
  }

  PageManager manager{1, 4, 4, {}};
  std::shared_ptr<PageManager::Step> latest;
};

TEST_F(PageManagers, GiveNoOneThePagesOfACallThatIsRunning) {
  const Index read = filled(6);
  const Index written = manager.add();
  const auto step = reserve({{written, 1}});
  manager.read(*latest, 0, [&] {
    manager.write(*step, 0, [&] {
      manager.free(read);
      manager.truncate(written, 0);
      EXPECT_EQ(manager.free_pages(), 1);
    });
    EXPECT_EQ(manager.free_pages(), 2);
  });
  EXPECT_EQ(manager.free_pages(), 4);
}

TEST_F(PageManagers, LetNoOneOverwriteTokensThatAreBeingReadOrSaved) {
  const Index sequence = filled(3);
  const auto slot_after_truncating = [&] {
    manager.truncate(sequence, 1);
    return reserve({{sequence, 1}})->slots[0];
  };
  manager.read(*latest, 0, [&] { EXPECT_EQ(slot_after_truncating(), 5); });
  manager.save([&](const PageManager::State&) { EXPECT_EQ(slot_after_truncating(), 1); });
  EXPECT_EQ(slot_after_truncating(), 1);
  EXPECT_EQ(manager.free_pages(), 3);
}

TEST_F(PageManagers, LeaveASharedPageToItsLongestHolder) {
  const Index parent = filled(3);
  const auto step = reserve({{parent, 1}, {manager.fork(parent, 1), 1}});
  EXPECT_EQ(step->slots, (std::vector<Index>{3, 5}));
}

TEST_F(PageManagers, PlanAgainIfASequenceChangesWhileAStepIsPrepared) {
  const Index sequence = filled(6);
  int plans = 0;
  const auto step = reserve({{sequence, 3}}, [&] {
    if (plans++ == 0) manager.truncate(sequence, 2);
  });
  EXPECT_EQ(step->positions, (std::vector<Index>{2, 3, 4}));
  EXPECT_EQ(manager.free_pages(), 2);
  const Index other = manager.add();
  EXPECT_TRUE(throws<ArgumentError>("has been freed",
                                    [&] { reserve({{other, 8}}, [&] { manager.free(other); }); }));
  EXPECT_EQ(manager.free_pages(), 2);
}

}  // namespace
}  // namespace rapt::test
