#pragma once

#include "dispatch/choose.hpp"
#include "rapt/options.hpp"

namespace rapt {

/// The overrides of a C++ call: its options, this thread's UseBackend, and the environment.
Overrides overrides_for(const Options& options);

}  // namespace rapt
