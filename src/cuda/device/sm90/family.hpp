// The family of cuda-sm90: wgmma, fed by a producer warpgroup. Its products are asynchronous, so it
// has main loops of its own, over the shared layout, score stage, softmax and walk.
#pragma once

#include "cuda/device/layout/quad.hpp"

#include "cuda/device/sm90/products.hpp"
