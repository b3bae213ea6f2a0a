#pragma once

#include "core/problem.hpp"
#include "rapt/options.hpp"

namespace rapt {

/// These check options against a problem whose q, k, v and batch are already described. They add
/// to its DeviceMetadata, if it has one.
Masking describe_masking(const Problem& problem, const Options& options);
Operand describe_new_token_mask(const TensorView& mask, const Problem& problem);
Scoring describe_scoring(const Problem& problem, const Options& options);
Dropout describe_dropout(const Problem& problem, const Options& options);

}  // namespace rapt
