#include "emulator/copies.hpp"

#include <algorithm>

namespace rapt::emulator {

void Copies::begin_block() {
  for (Queue& queue : queues_) {
    queue.groups = 0;
    queue.delivery.reset();
  }
}

bool Copies::start(int thread, int to, const void* contents, Site site) {
  if (!shared_.start_copy(to, clocks_.party_of_thread(thread), site)) return false;
  Queue& queue = queues_[thread];
  Copy copy{{}, to, queue.groups, site};
  __builtin_memcpy(copy.contents.data(), contents, sizeof(copy.contents));
  queue.copies.push_back(copy);
  return true;
}

void Copies::await(int thread, int pending) {
  Queue& queue = queues_[thread];
  std::int64_t count = queue.landed;
  for (const Copy& copy : queue.copies) count += copy.group < queue.groups - pending ? 1 : 0;
  if (const auto announced = std::min(count, queue.announced); announced > queue.landed) {
    deliver({thread, announced});
  }
  if (queue.delivery) clocks_.acquire(thread, *queue.delivery);
  queue.delivery.reset();
  land_until(queue, count, clocks_.party_of_thread(thread));
}

Copies::Announcement Copies::announce(int thread) {
  Queue& queue = queues_[thread];
  queue.announced = queue.landed + std::ssize(queue.copies);
  return {thread, queue.announced};
}

Stamp Copies::deliver(const Announcement& announcement) {
  Queue& queue = queues_[announcement.thread];
  const Stamp stamp = clocks_.stamp_copies_of(announcement.thread);
  land_until(queue, announcement.count, stamp);
  queue.delivery = stamp;
  return stamp;
}

std::optional<Site> Copies::unannounced(int thread) const {
  const Queue& queue = queues_[thread];
  const std::int64_t first = std::max<std::int64_t>(queue.announced - queue.landed, 0);
  if (first == std::ssize(queue.copies)) return std::nullopt;
  return queue.copies[first].site;
}

void Copies::land_until(Queue& queue, std::int64_t count, const Stamp& writer) {
  auto copy = queue.copies.begin();
  for (; queue.landed < count; ++queue.landed, ++copy) {
    shared_.land(copy->to, copy->contents.data(), writer, copy->site);
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace rapt::emulator
