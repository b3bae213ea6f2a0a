// A block's mbarriers, and the loads and copies that they count.
//
// Those land as late as they may: when a thread waits for a phase that lacks nothing else. Until
// then the phase has not ended, so whatever is meant for the next one comes too early.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "emulator/clocks.hpp"
#include "emulator/complaint.hpp"
#include "emulator/copies.hpp"
#include "emulator/loads.hpp"
#include "emulator/shared_memory.hpp"

namespace rapt::emulator {

/// A barrier is named by its place in shared memory.
class MemoryBarriers {
 public:
  MemoryBarriers(const Sites& sites, Clocks& clocks, SharedMemory& shared, Copies& copies,
                 Complaint& complain)
      : sites_(sites), clocks_(clocks), shared_(shared), copies_(copies), complain_(complain) {}

  void begin_block() { barriers_.clear(); }

  [[nodiscard]] bool init(int thread, int place, int arrivals, Site site);
  [[nodiscard]] bool arrive(int thread, int place);
  [[nodiscard]] bool arrive_after_copies(int thread, int place, Site site);
  [[nodiscard]] bool expect(int thread, int place, int bytes);
  [[nodiscard]] bool start_load(int thread, int place, Load load, Site site);

  /// A wait is `begin_wait`, then `has_ended` until it is true, and then `end_wait`.
  [[nodiscard]] bool begin_wait(int thread, int place, int parity);
  bool has_ended(int place, int parity);
  [[nodiscard]] bool end_wait(int thread, int place, Site site);

  /// What the current phase still lacks.
  std::string state_of(int place) const;

  /// A load, or an arrival after copies, for which no thread has waited.
  std::optional<Site> in_flight() const;

 private:
  template <class T>
  struct At {
    T what;
    Site site;
  };

  struct Phase {
    int arrivals = 0;
    int expected_bytes = 0;
    int started_bytes = 0;
    std::vector<At<Load>> loads;
    std::vector<At<Copies::Announcement>> copies;
    std::vector<At<Stamp>> waits;  ///< Those that have seen the phase before this one end.
  };

  struct Barrier {
    int number;
    int arrivals;
    Gathering released;
    View ended{};              ///< What was released until the last phase ended. Null in the first.
    std::uint32_t phases = 0;  ///< Those that have ended.
    Phase phase{};

    int parity() const { return static_cast<int>(phases % 2); }

    /// Whether its phase lacks only the landing of what has been started.
    bool is_due() const {
      return phase.arrivals == arrivals && phase.started_bytes == phase.expected_bytes;
    }
  };

  Barrier* use(int thread, int place);
  bool count_arrival(Barrier& barrier, int place);
  bool settle(Barrier& barrier, int place);
  bool follows_waits(const Barrier& barrier, int place);
  void end_phase(Barrier& barrier);

  const Sites& sites_;
  Clocks& clocks_;
  SharedMemory& shared_;
  Copies& copies_;
  Complaint& complain_;
  std::map<int, Barrier> barriers_;
};

}  // namespace rapt::emulator
