// Checks mask functions, block masks and score functions against the problem that they serve.
#pragma once

#include <memory>

#include "core/problem.hpp"
#include "rapt/block_mask.hpp"
#include "rapt/function.hpp"

namespace rapt {

void check_mask_function(const Function& function, const Problem& problem);

/// These need the problem's positions, and give null for a problem without a single pair. The
/// blocks built from a function answer only inside the band, so they serve no call with a wider
/// one.
std::shared_ptr<const mask::Grid> build_blocks(const expr::Graph& function, const Problem& problem);
std::shared_ptr<const mask::Grid> describe_blocks(const BlockMask& blocks, const Problem& problem);

std::shared_ptr<ScoreMod> describe_score_mod(const Function& function, const Problem& problem);

}  // namespace rapt
