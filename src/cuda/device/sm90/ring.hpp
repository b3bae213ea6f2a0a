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

  RAPT_INLINE int stage() const { return stage_; }
  RAPT_INLINE Shared full() const { return barriers_ + 16 * stage(); }
  RAPT_INLINE Shared empty() const { return full() + 8; }

  RAPT_INLINE void await_full() const { await_phase(full(), lap_); }

  /// On the first lap this returns at once.
  RAPT_INLINE void await_empty() const { await_phase(empty(), lap_ ^ 1); }

  /// Arrives once for a whole warp, and moves on.
  RAPT_INLINE void leave(Shared barrier) {
    sync_warp();
    if (elected()) arrive(barrier);
    advance();
  }

  RAPT_INLINE void advance() {
    if constexpr (stages == 2) {
      lap_ ^= stage_;
      stage_ ^= 1;
    } else if (++stage_ == stages) {
      stage_ = 0;
      lap_ ^= 1;
    }
  }

 private:
  Shared barriers_;
  int stage_ = 0;
  int lap_ = 0;  ///< Only its parity.
};

}  // namespace rapt::gpu
