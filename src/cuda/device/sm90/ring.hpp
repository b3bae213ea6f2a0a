// Stages of shared memory, which some threads fill and others use, in order.
#pragma once

#include "cuda/device/sm90/primitives.hpp"
#include "cuda/device/utility/basics.hpp"

namespace rapt::gpu {

/// Hands out shared memory: barriers and notes from the start, and matrices after them.
class Arena {
 public:
  RAPT_INLINE Shared take_control(int bytes) { return (control_ += bytes) - bytes; }
  RAPT_INLINE Shared take(int bytes) { return (free_ += bytes) - bytes; }

 private:
  Shared control_ = 0;
  Shared free_ = control_bytes;
};

/// Each stage has a barrier that says that it is full, and one that says that it is empty. Every
/// thread keeps its own place in the ring.
template <int stages>
class Ring {
 public:
  RAPT_INLINE explicit Ring(Arena& arena) : barriers_(arena.take_control(16 * stages)) {}

  /// One thread calls this, with the arrivals that fill a stage and the warps that release it.
  RAPT_INLINE void init(int arrivals, int using_warps) const {
    RAPT_UNROLLED
    for (int stage = 0; stage < stages; ++stage) {
      init_barrier(barriers_ + 16 * stage, arrivals);
      init_barrier(barriers_ + 16 * stage + 8, using_warps);
    }
  }

  RAPT_INLINE int stage() const { return static_cast<int>(count_ % stages); }
  RAPT_INLINE Shared full() const { return barriers_ + 16 * stage(); }
  RAPT_INLINE Shared empty() const { return full() + 8; }

  RAPT_INLINE void await_full() const { await_phase(full(), lap()); }

  /// On the first lap this returns at once.
  RAPT_INLINE void await_empty() const { await_phase(empty(), lap() ^ 1); }

  /// Arrives once for a whole warp, and moves on.
  RAPT_INLINE void leave(Shared barrier) {
    sync_warp();
    if (lane() == 0) arrive(barrier);
    advance();
  }

  RAPT_INLINE void advance() {
    ++count_;
    // A count that wraps by itself does so at a multiple of any power of two.
    if ((stages & (stages - 1)) != 0 && count_ == 2 * stages) count_ = 0;
  }

 private:
  RAPT_INLINE int lap() const { return static_cast<int>(count_ / stages % 2); }

  Shared barriers_;
  std::uint32_t count_ = 0;
};

}  // namespace rapt::gpu
