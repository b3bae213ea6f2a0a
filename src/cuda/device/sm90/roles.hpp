// Who does what in a block. The consumers come first, as the layout numbers them: each warpgroup of
// them has 64 of the block's rows. The last warpgroup is the producer. Its warps are loaders,
// except that two are adders in a kernel that sums dQ.
#pragma once

#include "cuda/device/sm90/primitives.hpp"

namespace rapt::gpu {

inline constexpr int consumer_groups = threads / warpgroup_size;
inline constexpr int adder_warps = variant::sums_queries ? 2 : 0;
inline constexpr int loader_warps = warpgroup_size / warp_size - adder_warps;
inline constexpr int loaders = loader_warps * warp_size;

enum NamedBarrier : int { among_loaders = 1, among_consumers, first_turn };

/// The shuffle tells the compiler that a warp agrees on it, so descriptors stay in uniform
/// registers.
RAPT_INLINE int warpgroup() { return from_lane(thread_index() / warpgroup_size, 0); }

/// A producer thread's number in its warpgroup.
RAPT_INLINE int loader() { return thread_index() % warpgroup_size; }

/// A producer warp's number in its warpgroup.
RAPT_INLINE int producer_warp() { return from_lane(warp() % 4, 0); }
RAPT_INLINE bool is_loader() { return adder_warps == 0 || producer_warp() < loader_warps; }

/// One lane of the first loader warp is the leader, which writes notes and starts TMA.
RAPT_INLINE bool has_leader() { return producer_warp() == 0; }
RAPT_INLINE bool is_leader() { return has_leader() && elected(); }

RAPT_INLINE void sync_loaders() {
  sync_warp();
  sync_named(among_loaders, loaders);
}

/// Sends each warpgroup to its work, with the registers that the tiling gives it. With one
/// warpgroup of consumers, every thread already has all that it can have.
template <class Produce, class Consume>
RAPT_INLINE void specialise(const Produce& produce, const Consume& consume) {
  if (warpgroup() == consumer_groups) {
    if constexpr (consumer_groups > 1) shrink_registers<variant::producer_registers>();
    produce();
  } else {
    if constexpr (consumer_groups > 1) grow_registers<variant::registers>();
    consume();
  }
}

/// Ping-pong: the consumers' warpgroups start their products in turn, so that one's softmax runs
/// while another's products do.
class Turns {
 public:
  RAPT_INLINE Turns() : group_(warpgroup()) {
    if (group_ == consumer_groups - 1) pass();
  }

  Turns(const Turns&) = delete;
  Turns& operator=(const Turns&) = delete;

  /// The first warpgroup takes the turn that is left over, so that no barrier stays half met.
  RAPT_INLINE ~Turns() {
    if (group_ == 0) take();
  }

  RAPT_INLINE void take() const {
    if constexpr (variant::takes_turns) sync_named(first_turn + group_, 2 * warpgroup_size);
  }

  RAPT_INLINE void pass() const {
    const int next = group_ + 1 == consumer_groups ? 0 : group_ + 1;
    if constexpr (variant::takes_turns) arrive_named(first_turn + next, 2 * warpgroup_size);
  }

 private:
  int group_;
};

}  // namespace rapt::gpu
