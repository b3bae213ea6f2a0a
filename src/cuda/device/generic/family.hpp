// The family of cuda-generic: plain arithmetic, for any type, head size and strides. It uses the
// layout of tensor cores, so that all else is written once. sm80/family.hpp lists what it supplies.
#pragma once

#include "cuda/device/layout/quad.hpp"

#include "cuda/device/generic/pipeline.hpp"
#include "cuda/device/generic/products.hpp"
