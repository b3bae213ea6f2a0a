// The keys and values of many sequences, for all the layers of a model, in one pool of pages.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>

#include "rapt/cache.hpp"

#pragma GCC visibility push(default)
namespace rapt {

struct PagedCacheOptions {
  std::int64_t layers = 0;
  std::int64_t pages = 0;  ///< One page holds `page_size` tokens for every layer.
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;
  DType dtype = DType::f32;  ///< A float type, int8 or float8.
  std::int64_t page_size = 16;
  std::optional<std::int64_t> value_size{};  ///< By default, head_size.
  /// The values are the first value_size channels of the keys, and take no memory.
  bool value_in_key = false;
  /// A number, or a float array that broadcasts to (layers, kv_heads), which is copied. With
  /// value_in_key, v_scale is k_scale. Where an 8-bit cache has none, each write finds one for each
  /// token and KV head.
  CacheScale k_scale{};
  CacheScale v_scale{};
};

/// How many tokens a step adds to a sequence.
struct NewTokens {
  std::int64_t sequence;
  std::int64_t count;
};

/// Room for some new tokens, which each layer then writes and attends from. They lie sequence after
/// sequence, in the order in which they were reserved. A step serves until one of its sequences is
/// reserved again, truncated or freed. Its copies are the same step, and keep the cache's memory.
class CacheStep {
 public:
  /// Each new token's position in its sequence.
  std::span<const std::int64_t> positions() const noexcept;

  /// The step's sequence b owns the tokens from offsets()[b] up to offsets()[b + 1].
  std::span<const std::int64_t> offsets() const noexcept;

  /// Stores a layer's keys and values for the new tokens, once, as write_cache does. They are
  /// (tokens, Hk, D) or, if every sequence has L new tokens, (sequences, L, Hk, D).
  void write(std::int64_t layer, const TensorView& k, const TensorView& v,
             Layout layout = Layout::bshd) const;

  /// attention_cached from the new tokens over all the tokens of their sequences, in a layer that
  /// has been written. q has either of the shapes that k may have.
  void attend(std::int64_t layer, const TensorView& q, const MutableTensorView& out,
              const Options& options = {},
              const std::optional<TensorView>& new_token_mask = {}) const;

 private:
  friend class PagedCache;
  struct [[gnu::visibility("hidden")]] Impl;
  CacheStep() = default;

  std::shared_ptr<const Impl> impl_;
};

/// It owns its pages, which lie on the CPU. Any threads may use it and its steps at once. Each call
/// takes effect whole or, if it throws, not at all.
class PagedCache {
 public:
  explicit PagedCache(const PagedCacheOptions& options);
  /// A cache that has been moved from may only be assigned to or destroyed.
  PagedCache(PagedCache&&) noexcept = default;
  PagedCache& operator=(PagedCache&&) noexcept = default;

  /// How many pages no sequence holds.
  std::int64_t free_pages() const;

  /// How many tokens a sequence has, those reserved included.
  std::int64_t length(std::int64_t sequence) const;

  /// Starts an empty sequence, and returns its number. A number is never used again.
  std::int64_t add();

  /// Lengthens all of these sequences, or none. It throws OutOfMemoryError if too few pages are
  /// free, and ArgumentError if a sequence's last step lacks a layer.
  CacheStep reserve(std::span<const NewTokens> tokens);
  CacheStep reserve(std::initializer_list<NewTokens> tokens) { return reserve(std::span(tokens)); }

  /// Starts a sequence with the first `length` tokens of another, by default all. The two share
  /// those pages. A partly filled one is copied when either adds to it.
  std::int64_t fork(std::int64_t sequence, std::optional<std::int64_t> length = {});

  /// Keeps a sequence's first `length` tokens. This also gives up a step that is unfinished.
  void truncate(std::int64_t sequence, std::int64_t length);

  /// Ends a sequence. Its pages are free once no fork holds them, and no running call uses them.
  void free(std::int64_t sequence);

 private:
  friend class CacheStep;
  struct [[gnu::visibility("hidden")]] Impl;

  std::shared_ptr<Impl> impl_;
};

}  // namespace rapt
#pragma GCC visibility pop
