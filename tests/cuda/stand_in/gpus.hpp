// The GPUs that the stand-in shows: the architectures that RAPT_STAND_IN_GPUS lists, such as
// "80,75". Each is also its own primary context, and there are no others.
#pragma once

#include "stand_in/arena.hpp"

namespace rapt::stand_in {

struct Model {
  const char* name;
  int architecture;
  int multiprocessors;
  int shared_per_block_kib;
  int shared_per_multiprocessor_kib;
};

inline constexpr int most_threads = 1024;
inline constexpr int shared_bytes_by_default = 48 << 10;

struct Gpu {
  explicit Gpu(const Model& like) : model(like) {}

  Model model;
  int retained = 0;
  Arena memory;
};

/// The one whose context is current on this thread. Throws a Refusal if there is none.
Gpu& current_gpu();

}  // namespace rapt::stand_in
