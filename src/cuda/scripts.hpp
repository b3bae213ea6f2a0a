// The kernels of each operation, in order. A script refers to what it was made for.
#pragma once

#include "core/backward.hpp"
#include "core/cache_write.hpp"
#include "core/merge.hpp"
#include "core/weights.hpp"
#include "cuda/queue.hpp"

namespace rapt::cuda {

Script forward_script(const Problem& problem, const Outputs& outputs, const Target& target);
Script backward_script(const Problem& problem, const BackwardArrays& arrays, const Target& target);
Script weights_script(const Problem& problem, const ChosenWeights& chosen, const Target& target);
Script key_weights_script(const Problem& problem, const KeyWeights& totals, const Target& target);
Script merge_script(const Merge& merge);
Script write_script(const CacheWrite& write);

}  // namespace rapt::cuda
