#include "emulator/named_barriers.hpp"

#include <bit>
#include <utility>

namespace rapt::emulator {

bool NamedBarriers::admits(int warp, int name, int threads) {
  if (name < 1 || name >= std::ssize(barriers_)) {
    return complain_("names barrier " + std::to_string(name) + ", which is not from 1 to 15");
  }
  if (threads < warp_size || threads % warp_size != 0) {
    return complain_("counts " + std::to_string(threads) + " threads, which are not whole warps");
  }
  const Barrier& barrier = barriers_[name];
  if (barrier.arrived != 0 && barrier.threads != threads) {
    return complain_("counts " + std::to_string(threads) + " threads at " + state_of(name));
  }
  return (barrier.arrived >> warp & 1) == 0 || complain_("arrives again at " + state_of(name));
}

std::optional<std::uint32_t> NamedBarriers::arrive(int warp, int name, int threads, bool waits) {
  if (!admits(warp, name, threads)) return std::nullopt;
  Barrier& barrier = barriers_[name];
  if (barrier.arrived == 0) barrier = {threads, 0, 0, clocks_.begin_gathering()};
  barrier.arrived |= 1U << warp;
  if (waits) barrier.waiting |= 1U << warp;
  for (int lane = 0; lane < warp_size; ++lane) {
    clocks_.release(warp * warp_size + lane, barrier.released);
  }
  if (std::popcount(barrier.arrived) * warp_size < threads) return 0;

  const View all = std::make_shared<const Clock>(std::move(barrier.released.clock));
  for (std::uint32_t rest = barrier.waiting; rest != 0; rest &= rest - 1) {
    for (int lane = 0; lane < warp_size; ++lane) {
      clocks_.acquire(std::countr_zero(rest) * warp_size + lane, all);
    }
  }
  barrier.arrived = 0;
  return barrier.waiting;
}

std::string NamedBarriers::state_of(int name) const {
  const Barrier& barrier = barriers_[name];
  return "barrier " + std::to_string(name) + ", which has " +
         std::to_string(std::popcount(barrier.arrived) * warp_size) + " of " +
         std::to_string(barrier.threads) + " threads";
}

}  // namespace rapt::emulator
