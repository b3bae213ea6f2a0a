// Bulk stores and additions, and the counters that order them between blocks.
//
// Each reads its shared memory, and writes its global memory, only when its thread waits for that.
// A counter is reached through the generic proxy, so it orders a bulk write only if a
// `fence_global_proxy` lies between the two.
#pragma once

#include <optional>
#include <vector>

#include "emulator/clocks.hpp"
#include "emulator/complaint.hpp"
#include "emulator/shared_memory.hpp"

namespace rapt::emulator {

class BulkStores {
 public:
  BulkStores(int threads, const Sites& sites, const Clocks& clocks, SharedMemory& shared,
             Complaint& complain)
      : sites_(sites), clocks_(clocks), shared_(shared), complain_(complain), queues_(threads) {}

  [[nodiscard]] bool start(int thread, float* to, int from, int bytes, bool adds, Site site);
  void commit(int thread);
  void await_reads(int thread);
  void await_writes(int thread);

  void pass_proxy_fence(int thread);
  void pass_counter(int thread, const Line& line) { queues_[thread].unfenced_wait = line; }
  [[nodiscard]] bool may_set_counter(int thread);

  /// A store that has not read its shared memory. If there is none, the rest finish.
  std::optional<Site> exit(int thread);

 private:
  struct Store {
    float* to;
    std::vector<int> chunks;  ///< In shared memory, side by side.
    bool adds;
    Site site;
    bool is_committed = false;
    std::vector<float> numbers{};  ///< Empty until they have been read.
  };

  struct Queue {
    std::vector<Store> stores;
    std::optional<Site> unfenced_write;
    std::optional<Line> unfenced_wait;
  };

  const Sites& sites_;
  const Clocks& clocks_;
  SharedMemory& shared_;
  Complaint& complain_;
  std::vector<Queue> queues_;
};

}  // namespace rapt::emulator
