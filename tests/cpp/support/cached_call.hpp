// A packed call whose keys have been moved into a cache, by code that shares none with the library.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "support/call.hpp"

namespace rapt::test {

struct Lengths {
  Index queries;
  Index keys;
};

/// Random tokens, packed. k and v have the type `stored`; 8-bit ones take every finite value.
Call ragged_call(Factory& make, const std::vector<Lengths>& sequences, Heads heads, HeadSizes sizes,
                 DType q_type = DType::f32, std::optional<DType> stored = {});

enum class Order : std::uint8_t { token_major, head_major, tangled };

struct Storage {
  Index page_size = 0;  ///< 0 for a dense cache.
  Order order = Order::token_major;
};

/// Unused slots hold poison, and unused entries of the page table hold -1 or worse. Pages are
/// shuffled, and those with the same contents are shared.
struct CachedCall {
  Call call;
  MutableTensorView k_cache;  ///< Like the call's arrays, these are always token-first here.
  MutableTensorView v_cache;
  MutableTensorView lengths;
  CacheOptions cache{};
  bool has_batch_axis = false;  ///< Whether q is passed unpacked. Its sequences must be alike.

  /// 8-bit caches get scales that bring their numbers to about 1.
  CachedCall(Factory& make, Call packed, const Storage& storage);

  /// Token scales for an 8-bit cache, which bring its numbers to about `size`. They are
  /// token-first, and poison where no length reaches.
  MutableTensorView token_scales(Factory& make, double size = 1) const;

  void run_into(const Result& result, const std::string& backend) const;
  Result run(Factory& make, const std::string& backend) const;
  Plan plan_into(const Result& result, const std::string& backend, int threads) const;

  /// A call with the same meaning, but no cache, no scales and no new_token_mask.
  Call plain(Factory& make) const;
};

/// Each new token sees itself and its ancestors in a random tree, and with `shape`'s leading axes
/// each sequence or head has a tree of its own.
MutableTensorView tree_mask(Factory& make, const Dims& shape);

CachedCall random_cached_call(Factory& make);

/// The stable bound of the plain call, on every back end that takes it.
testing::AssertionResult is_accurate_everywhere(Factory& make, const CachedCall& cached);

}  // namespace rapt::test
