#pragma once

#include <memory>

#include "core/append.hpp"
#include "core/backend.hpp"

namespace rapt::cpu {

/// Checks each sequence, and fills its length, slots, pages and key mask.
void locate(const gpu::Append& call);

/// Rotates q and k, for a call that `locate` has passed. It is portable code, so a cache holds the
/// same bits on any processor.
std::unique_ptr<Job> plan_rotation(const gpu::Append& call, int threads);

}  // namespace rapt::cpu
