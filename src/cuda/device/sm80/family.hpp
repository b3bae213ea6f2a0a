// The family of cuda-sm80: mma.sync on tensor cores, fed by cp.async. Every family supplies these
// names: a layout, `Arena`, `OwnRows`, `own_rows`, `Pipeline`, `dot`, `add_weighted` and
// `exponential`.
#pragma once

#include "cuda/device/layout/quad.hpp"

#include "cuda/device/sm80/pipeline.hpp"
#include "cuda/device/sm80/products.hpp"
