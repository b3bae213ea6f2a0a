// The parameter of a Hopper kernel.
#pragma once

#include "cuda/device/layout/sequence.hpp"
#include "portable/hopper.hpp"

namespace rapt::gpu {

struct HopperCall {
  Call call;
  Hopper hopper;
};

}  // namespace rapt::gpu
