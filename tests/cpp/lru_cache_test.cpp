// What is kept between calls, and when it is made again.
#include "base/lru_cache.hpp"

#include <gtest/gtest.h>

#include <string>

#include "rapt/function.hpp"
#include "support/fixtures.hpp"

namespace rapt::test {
namespace {

/// Whether the cache had to make the value.
bool misses(LruCache<std::string>& cache, const std::string& name) {
  CacheKey key;
  key.add_list(name);
  bool made = false;
  const auto make = [&] {
    made = true;
    return name;
  };
  EXPECT_EQ(*cache.get(key, make), name);
  return made;
}

TEST(LruCache, KeepsWhatIsInUseAndDropsTheRest) {
  LruCache<std::string> cache;
  EXPECT_TRUE(misses(cache, "busy"));
  EXPECT_TRUE(misses(cache, "idle"));
  for (int n = 0; n < 200; ++n) {
    EXPECT_TRUE(misses(cache, std::to_string(n)));
    EXPECT_FALSE(misses(cache, "busy"));
  }
  EXPECT_TRUE(misses(cache, "idle"));
}

TEST(LruCache, KeepsNothingForAHugeKey) {
  LruCache<std::string> cache;
  const std::string huge(std::size_t{1} << 20, 'x');
  EXPECT_TRUE(misses(cache, huge));
  EXPECT_TRUE(misses(cache, huge));
}

TEST(ParsedFunctions, TakeAndCheckEachCallsTables) {
  const float entry = 0;
  const auto parsed = [](const TensorView& table) { return Function("key;read 0 0", {&table, 1}); };
  EXPECT_EQ(parsed({&entry, DType::f32, {1}, {1}}).tables()[0].shape, Dims{1});
  EXPECT_EQ(parsed({&entry, DType::f32, {5}, {0}}).tables()[0].shape, Dims{5});
  EXPECT_TRUE(
      throws<ArgumentError>("null address", [&] { parsed({nullptr, DType::f32, {1}, {1}}); }));
  EXPECT_TRUE(throws<ArgumentError>("one index for each axis",
                                    [&] { parsed({&entry, DType::f32, {1, 1}, {1, 1}}); }));
}

}  // namespace
}  // namespace rapt::test
