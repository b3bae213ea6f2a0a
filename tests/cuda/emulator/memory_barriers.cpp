#include "emulator/memory_barriers.hpp"

#include <array>
#include <cstring>
#include <utility>

namespace rapt::emulator {
namespace {

/// Of arrivals and of bytes.
constexpr int most_counted = (1 << 20) - 1;

std::string barrier_at(int place) { return "the mbarrier at byte " + std::to_string(place); }

}  // namespace

bool MemoryBarriers::init(int thread, int place, int arrivals, Site site) {
  if (arrivals < 1 || arrivals > most_counted) {
    return complain_("makes an mbarrier for " + std::to_string(arrivals) + " arrivals");
  }
  const auto number = static_cast<int>(barriers_.size());
  if (number == most_memory_barriers) return complain_("makes more mbarriers than are emulated");
  if (!shared_.make_barrier(place, clocks_.party_of_thread(thread), site)) return false;
  barriers_.emplace(place, Barrier{number, arrivals, clocks_.begin_gathering()});
  return true;
}

MemoryBarriers::Barrier* MemoryBarriers::use(int thread, int place) {
  if (!shared_.use_barrier(place, clocks_.party_of_thread(thread))) return nullptr;
  return &barriers_.at(place);
}

bool MemoryBarriers::arrive(int thread, int place) {
  Barrier* barrier = use(thread, place);
  if (barrier == nullptr) return false;
  clocks_.release(thread, barrier->released);
  return count_arrival(*barrier, place);
}

bool MemoryBarriers::arrive_after_copies(int thread, int place, Site site) {
  Barrier* barrier = use(thread, place);
  if (barrier == nullptr) return false;
  barrier->phase.copies.push_back({copies_.announce(thread), site});
  clocks_.signal(thread, barrier->released);
  return count_arrival(*barrier, place);
}

bool MemoryBarriers::expect(int thread, int place, int bytes) {
  Barrier* barrier = use(thread, place);
  if (barrier == nullptr) return false;
  Phase& phase = barrier->phase;
  if (phase.arrivals == barrier->arrivals) {
    return complain_("expects bytes at " + barrier_at(place) + " after its phase's last arrival");
  }
  if (bytes < 0 || bytes > most_counted - phase.expected_bytes) {
    return complain_("expects more bytes than an mbarrier can count");
  }
  phase.expected_bytes += bytes;
  return true;
}

bool MemoryBarriers::start_load(int thread, int place, Load load, Site site) {
  Barrier* barrier = use(thread, place);
  if (barrier == nullptr) return false;
  const Party writer = clocks_.party_of_thread(thread);
  for (const Piece& piece : load) {
    if (!shared_.start_async_write(piece.to, writer, site)) return false;
  }
  barrier->phase.started_bytes += static_cast<int>(load.size()) * chunk_bytes;
  barrier->phase.loads.push_back({std::move(load), site});
  clocks_.signal(thread, barrier->released);
  return settle(*barrier, place);
}

bool MemoryBarriers::count_arrival(Barrier& barrier, int place) {
  if (barrier.ended != nullptr && barrier.phase.waits.empty()) {
    return complain_("arrives at " + barrier_at(place) +
                     ", though no thread has seen its last phase end");
  }
  if (barrier.phase.arrivals == barrier.arrivals) {
    return complain_("arrives at " + barrier_at(place) + ", whose phase has had all its arrivals");
  }
  ++barrier.phase.arrivals;
  return settle(barrier, place);
}

bool MemoryBarriers::settle(Barrier& barrier, int place) {
  const Phase& phase = barrier.phase;
  if (phase.arrivals < barrier.arrivals || phase.started_bytes < phase.expected_bytes) return true;
  if (phase.started_bytes > phase.expected_bytes) {
    return complain_("brings too many bytes to " + state_of(place));
  }
  if (!follows_waits(barrier, place)) return false;
  if (phase.loads.empty() && phase.copies.empty()) end_phase(barrier);
  return true;
}

/// A wait that came after this phase had ended would miss the last one, which has the parity of the
/// next. One lane answers for its warp.
bool MemoryBarriers::follows_waits(const Barrier& barrier, int place) {
  std::uint32_t warps = 0;
  for (const auto& [wait, site] : barrier.phase.waits) {
    if (clocks_.any_has_reached(wait, barrier.released.clock)) warps |= 1U << wait.group;
  }
  for (const auto& [wait, site] : barrier.phase.waits) {
    if ((warps >> wait.group & 1) != 0) continue;
    return complain_("finds that a phase of " + barrier_at(place) + " could lap the wait of " +
                     clocks_.name_of(wait) + " at " + text_of(sites_.line(site)));
  }
  return true;
}

void MemoryBarriers::end_phase(Barrier& barrier) {
  for (const auto& [load, site] : barrier.phase.loads) {
    const Stamp stamp = clocks_.stamp_loads_of(barrier.number);
    for (const Piece& piece : load) {
      std::array<std::byte, chunk_bytes> contents{};
      if (piece.present > 0) std::memcpy(contents.data(), piece.from, piece.present);
      shared_.land(piece.to, contents.data(), stamp, site);
    }
    Clocks::release(stamp, barrier.released);
  }
  for (const auto& [announcement, site] : barrier.phase.copies) {
    Clocks::release(copies_.deliver(announcement), barrier.released);
  }
  clocks_.signal_phases(barrier.number, ++barrier.phases, barrier.released);
  barrier.ended = std::make_shared<const Clock>(barrier.released.clock);
  barrier.phase = {};
}

bool MemoryBarriers::begin_wait(int thread, int place, int parity) {
  if (parity != 0 && parity != 1) return complain_("waits for a parity that is not 0 or 1");
  return use(thread, place) != nullptr;
}

bool MemoryBarriers::has_ended(int place, int parity) {
  Barrier& barrier = barriers_.at(place);
  if (barrier.parity() == parity && barrier.is_due()) end_phase(barrier);
  return barrier.parity() != parity;
}

bool MemoryBarriers::end_wait(int thread, int place, Site site) {
  Barrier& barrier = barriers_.at(place);
  if (clocks_.phases_known_to(thread, barrier.number) + 1 < barrier.phases) {
    return complain_("waits at " + barrier_at(place) +
                     ", and could take an earlier phase of the same parity for this one");
  }
  if (barrier.ended != nullptr) clocks_.acquire(thread, barrier.ended);
  barrier.phase.waits.push_back({clocks_.party_of_thread(thread), site});
  return !barrier.is_due() || follows_waits(barrier, place);
}

std::string MemoryBarriers::state_of(int place) const {
  const Barrier& barrier = barriers_.at(place);
  const Phase& phase = barrier.phase;
  return barrier_at(place) + ", whose phase of parity " + std::to_string(barrier.parity()) +
         " has " + std::to_string(phase.arrivals) + " of " + std::to_string(barrier.arrivals) +
         " arrivals and " + std::to_string(phase.started_bytes) + " of " +
         std::to_string(phase.expected_bytes) + " bytes";
}

std::optional<Site> MemoryBarriers::in_flight() const {
  for (const auto& [place, barrier] : barriers_) {
    if (!barrier.phase.loads.empty()) return barrier.phase.loads[0].site;
    if (!barrier.phase.copies.empty()) return barrier.phase.copies[0].site;
  }
  return std::nullopt;
}

}  // namespace rapt::emulator
