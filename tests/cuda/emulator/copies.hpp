// The copies of `copy_async`. Each lands as late as it may: when a thread waits for it, either by
// its group or at an mbarrier to which it was announced.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "emulator/clocks.hpp"
#include "emulator/shared_memory.hpp"

namespace rapt::emulator {

class Copies {
 public:
  /// All that a thread had started at some time.
  struct Announcement {
    int thread;
    std::int64_t count;
  };

  Copies(int threads, Clocks& clocks, SharedMemory& shared)
      : clocks_(clocks), shared_(shared), queues_(threads) {}

  void begin_block();

  [[nodiscard]] bool start(int thread, int to, const void* contents, Site site);
  void commit(int thread) { ++queues_[thread].groups; }
  void await(int thread, int pending);

  Announcement announce(int thread);
  Stamp deliver(const Announcement& announcement);

  /// A copy that only its own thread could still wait for.
  std::optional<Site> unannounced(int thread) const;

 private:
  struct Copy {
    std::array<std::byte, 16> contents;
    int to;
    int group;
    Site site;
  };

  struct Queue {
    std::vector<Copy> copies;
    int groups = 0;  ///< Those committed.
    std::int64_t landed = 0;
    std::int64_t announced = 0;
    std::optional<Stamp> delivery;  ///< The last, unless the thread has waited since.
  };

  void land_until(Queue& queue, std::int64_t count, const Stamp& writer);

  Clocks& clocks_;
  SharedMemory& shared_;
  std::vector<Queue> queues_;
};

}  // namespace rapt::emulator
