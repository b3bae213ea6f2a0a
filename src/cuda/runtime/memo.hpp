#pragma once

#include <map>
#include <mutex>
#include <shared_mutex>

namespace rapt::cuda {

/// Values that are made at their first use and then kept in place. Threads look them up side by
/// side. Threads that meet a new key together each make its value, so that none waits for another's
/// compiler, and all get the one that was ready first.
template <class Key, class Value>
class Memo {
 public:
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    {
      const std::shared_lock lock(mutex_);
      if (const auto found = values_.find(key); found != values_.end()) return found->second;
    }
    Value made = make();
    const std::scoped_lock lock(mutex_);
    return values_.try_emplace(key, std::move(made)).first->second;
  }

 private:
  std::shared_mutex mutex_;
  std::map<Key, Value> values_;
};

}  // namespace rapt::cuda
