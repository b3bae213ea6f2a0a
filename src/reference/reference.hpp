#pragma once

#include "core/backend.hpp"

namespace rapt::reference {

/// The definition of attention in float64, one query row at a time. It is slow on purpose: every
/// other back end is measured against it, so it must be plain enough to check by eye.
const Backend& backend();

}  // namespace rapt::reference
