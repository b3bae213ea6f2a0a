#include "emulator/bulk_stores.hpp"

#include <cstddef>
#include <cstring>

#include "emulator/loads.hpp"
#include "emulator/numbers.hpp"

namespace rapt::emulator {

bool BulkStores::start(int thread, float* to, int from, int bytes, bool adds, Site site) {
  Queue& queue = queues_[thread];
  if (queue.unfenced_wait) {
    return complain_("starts a bulk write with no fence_global_proxy since its wait at " +
                     text_of(*queue.unfenced_wait));
  }
  if (!check_bulk(to, bytes, complain_)) return false;
  Store& store = queue.stores.emplace_back(Store{to, {}, adds, site});
  for (int at = from; at < from + bytes; at += chunk_bytes) store.chunks.push_back(at);
  return shared_.start_async_reads(store.chunks, clocks_.party_of_thread(thread), site);
}

void BulkStores::commit(int thread) {
  for (Store& store : queues_[thread].stores) store.is_committed = true;
}

void BulkStores::await_reads(int thread) {
  for (Store& store : queues_[thread].stores) {
    if (!store.is_committed || !store.numbers.empty()) continue;
    const std::size_t bytes = store.chunks.size() * chunk_bytes;
    store.numbers.resize(bytes / sizeof(float));
    std::memcpy(store.numbers.data(), shared_.contents(store.chunks[0]), bytes);
    shared_.end_async_reads(store.chunks, clocks_.party_of_thread(thread));
  }
}

/// PTX promises no order among a thread's bulk writes, so the last goes first.
void BulkStores::await_writes(int thread) {
  await_reads(thread);
  Queue& queue = queues_[thread];
  for (auto store = queue.stores.rbegin(); store != queue.stores.rend(); ++store) {
    if (!store->is_committed) continue;
    for (std::size_t n = 0; n < store->numbers.size(); ++n) {
      const float number = store->numbers[n];
      store->to[n] = store->adds ? flushed(flushed(store->to[n]) + flushed(number)) : number;
    }
    queue.unfenced_write = store->site;
  }
  std::erase_if(queue.stores, [](const Store& store) { return store.is_committed; });
}

void BulkStores::pass_proxy_fence(int thread) {
  queues_[thread].unfenced_write.reset();
  queues_[thread].unfenced_wait.reset();
}

bool BulkStores::may_set_counter(int thread) {
  const Queue& queue = queues_[thread];
  if (!queue.stores.empty()) {
    return complain_("sets a counter while its bulk write at " +
                     text_of(sites_.line(queue.stores[0].site)) + " is in flight");
  }
  return !queue.unfenced_write ||
         complain_("sets a counter with no fence_global_proxy since its bulk write at " +
                   text_of(sites_.line(*queue.unfenced_write)));
}

std::optional<Site> BulkStores::exit(int thread) {
  for (const Store& store : queues_[thread].stores) {
    if (store.numbers.empty()) return store.site;
  }
  await_writes(thread);
  pass_proxy_fence(thread);
  return std::nullopt;
}

}  // namespace rapt::emulator
