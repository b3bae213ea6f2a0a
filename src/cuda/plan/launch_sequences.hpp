// The kernels of each operation, in order. A launch sequence refers to what it was made for.
#pragma once

#include "core/append.hpp"
#include "core/backward.hpp"
#include "core/cache_write.hpp"
#include "core/merge.hpp"
#include "core/tangent.hpp"
#include "core/weights.hpp"
#include "cuda/plan/family.hpp"
#include "cuda/plan/queue.hpp"

namespace rapt::cuda {

LaunchSequence forward_launches(const Problem& problem, const Outputs& outputs,
                                const Target& target);
LaunchSequence backward_launches(const Problem& problem, const BackwardArrays& arrays,
                                 const Target& target);
LaunchSequence tangent_launches(const Problem& problem, const TangentArrays& arrays,
                                const Target& target);
LaunchSequence backward_tangent_launches(const Problem& problem,
                                         const BackwardTangentArrays& arrays, const Target& target);
LaunchSequence weights_launches(const Problem& problem, const ChosenWeights& chosen,
                                const Target& target);
LaunchSequence key_weights_launches(const Problem& problem, const KeyWeights& totals,
                                    const Target& target);
LaunchSequence merge_launches(const Merge& merge);
LaunchSequence append_launches(const Append& step);
LaunchSequence write_launches(const CacheWrite& write);

}  // namespace rapt::cuda
