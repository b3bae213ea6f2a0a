// Which of a block's accesses happen before which, by vector clocks.
//
// An *agent* is a thread, the copies that a thread has announced to an mbarrier, or the TMA loads
// of an mbarrier. Agents are numbered in that order, in groups of 32, so the first groups are the
// warps. Only barriers order accesses: no other meeting of a warp's lanes is promised to.
//
// `sync_block` and `sync_warp` each need just a time, before which all is known. A kernel that has
// no other barrier never copies a clock.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "emulator/launch.hpp"

namespace rapt::emulator {

using Lanes = std::uint32_t;
inline constexpr Lanes all_lanes = 0xffffffff;

inline constexpr int most_memory_barriers = 4 * warp_size;

/// Some agents of one group, at one time.
struct Stamp {
  std::uint32_t time = 0;
  Lanes lanes = 0;
  int group = 0;

  bool operator==(const Stamp&) const = default;
};

/// For each agent, a time before which something is sure.
struct Clock {
  std::vector<std::uint32_t> known;   ///< Its accesses can be seen.
  std::vector<std::uint32_t> fenced;  ///< They also lie behind a proxy fence.

  /// How far each thread has run, and then how many phases of each mbarrier have ended.
  std::vector<std::uint32_t> reached;
};

/// Threads that know the same share one clock.
using View = std::shared_ptr<const Clock>;

/// All that has been released to a barrier.
struct Gathering {
  Clock clock;
  View last_joined;
};

/// Who is making an access: one thread, or a whole warp. It lasts only for that access.
struct Party : Stamp {
  const Clock* view;
};

class Clocks {
 public:
  explicit Clocks(int threads);

  void begin_block();

  Party party_of_thread(int thread) const {
    return {{time_of(thread), Lanes{1} << thread % warp_size, thread / warp_size},
            threads_[thread].view.get()};
  }

  /// It knows only what every lane knows.
  Party party_of_warp(int warp);

  /// The time at which an agent other than a thread delivers.
  Stamp stamp_copies_of(int thread);
  Stamp stamp_loads_of(int barrier);

  bool precedes_all(const Stamp& access) const { return access.time < block_barrier_; }

  bool precedes(const Stamp& access, const Party& party) const {
    if (precedes_all(access)) return true;
    Lanes lanes = access.lanes;
    if (access.group == party.group) {
      if (access.time < warps_[party.group].barrier) return true;
      if (party.lanes != all_lanes) lanes &= ~party.lanes;
    }
    return lanes == 0 || (has_views_ && missing_from(party.view->known, access, lanes) == 0);
  }

  /// For what is over for all its lanes once it is over for one, as a warp's product is.
  bool any_precedes(const Stamp& access, const Party& party) const;
  bool any_has_reached(const Stamp& point, const Clock& clock) const;

  /// Whether a proxy fence lies between the two.
  bool is_fenced(const Stamp& access, const Party& party) const;

  void pass_block_barrier();
  void pass_warp_barrier(int warp);
  void pass_proxy_fence(int thread);

  Gathering begin_gathering() const { return {*blank_, blank_}; }
  void release(int thread, Gathering& into);

  /// Tells only how far the thread has run, as does a copy that it has started.
  void signal(int thread, Gathering& into);

  static void release(const Stamp& delivery, Gathering& into);
  void signal_phases(int barrier, std::uint32_t ended, Gathering& into) const {
    into.clock.reached[threads_.size() + barrier] = ended;
  }
  std::uint32_t phases_known_to(int thread, int barrier) const {
    return threads_[thread].view->reached[threads_.size() + barrier];
  }

  void acquire(int thread, const View& from);
  void acquire(int thread, const Stamp& delivery);

  std::string name_of(const Stamp& access) const;

 private:
  struct Thread {
    View view;
    std::uint32_t time = 0;
    std::uint32_t fence = 0;  ///< Its own accesses before this are fenced.
  };

  /// Lanes mostly take the same steps from the same view, so a warp remembers its latest.
  struct Step {
    View from;
    View with;  ///< Null for a proxy fence.
    View to;
  };

  struct Warp {
    std::uint32_t barrier = 0;
    std::uint32_t earliest = 0;  ///< No lane's time is less.
    std::uint32_t latest = 0;
    bool is_split = false;  ///< A lane may know what another does not.
    std::vector<Step> steps;
  };

  static Lanes missing_from(const std::vector<std::uint32_t>& times, const Stamp& access,
                            Lanes lanes) {
    for (Lanes rest = lanes; rest != 0; rest &= rest - 1) {
      const int lane = std::countr_zero(rest);
      if (access.time < times[access.group * warp_size + lane]) lanes &= ~(Lanes{1} << lane);
    }
    return lanes;
  }

  std::uint32_t time_of(int thread) const {
    return std::max(threads_[thread].time, warps_[thread / warp_size].earliest);
  }

  bool any_is_before(const Stamp& stamp, const std::vector<std::uint32_t>& times) const;
  std::uint32_t tick(int thread);
  Stamp stamp_agent(int agent);
  void take_step(int thread, const View& with, const auto& change);
  void share_views(int first, int end);

  std::vector<Thread> threads_;
  std::vector<Warp> warps_;
  View blank_;
  Clock common_;  ///< Of the last `party_of_warp`.
  std::uint32_t block_barrier_ = 0;
  std::uint32_t last_delivery_ = 0;
  bool has_views_ = false;  ///< Some thread's is not blank.
};

}  // namespace rapt::emulator
