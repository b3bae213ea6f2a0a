// Keeps what was made from a key, because each layer of a model passes the same function again.
#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

namespace rapt {

/// A key that is made of the bytes of objects, which must have no padding.
class CacheKey {
 public:
  template <class... Parts>
    requires(std::has_unique_object_representations_v<Parts> && ...)
  void add(const Parts&... parts) {
    (bytes_.append(reinterpret_cast<const char*>(&parts), sizeof parts), ...);
  }

  /// The length comes first, so that no two series of lists read alike.
  template <class List>
  void add_list(const List& list) {
    const std::span items(list.begin(), list.end());
    add(items.size());
    bytes_.append(reinterpret_cast<const char*>(items.data()), items.size_bytes());
  }

  std::size_t size() const noexcept { return bytes_.size(); }
  bool operator==(const CacheKey&) const = default;

 private:
  std::string bytes_;
};

/// The values of the most recently used keys. A thread that finds the lock taken makes its own
/// value and never waits, so a child that was forked while another thread held the lock still runs.
template <class Value>
class LruCache {
 public:
  /// `make` must depend on nothing but what `key` holds.
  template <class Make>
  std::shared_ptr<const Value> get(CacheKey key, const Make& make) {
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
      const auto found = std::ranges::find_if(
          entries_, [&](const auto& entry) { return entry && entry->key == key; });
      if (found != entries_.end()) {
        std::rotate(entries_.begin(), found, found + 1);
        return {entries_.front(), &entries_.front()->value};
      }
    }
    const auto made = std::make_shared<const Entry>(Entry{std::move(key), make()});
    if (const std::unique_lock lock(mutex_, std::try_to_lock);
        lock && made->key.size() <= max_key_bytes) {
      std::shift_right(entries_.begin(), entries_.end(), 1);
      entries_.front() = made;
    }
    return {made, &made->value};
  }

 private:
  /// Values grow with their keys, so this limit bounds the memory of both.
  static constexpr std::size_t max_key_bytes = 32 << 10;

  struct Entry {
    CacheKey key;
    Value value;
  };

  std::mutex mutex_;
  std::array<std::shared_ptr<const Entry>, 64> entries_;  ///< The most recently used is first.
};

}  // namespace rapt
