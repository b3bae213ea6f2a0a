// The tangent of the backward pass, which is that pass's two kernels on dual numbers.
#pragma once

#include "cuda/device/backward.hpp"
#include "cuda/device/tangent/stage.hpp"

namespace rapt::gpu {

RAPT_INLINE void query_gradients_tangent(const Call& call) {
  query_gradients<DualOperands, TangentStage>(call);
}

RAPT_INLINE void key_gradients_tangent(const Call& call) {
  key_gradients<DualOperands, TangentStage>(call);
}

}  // namespace rapt::gpu
