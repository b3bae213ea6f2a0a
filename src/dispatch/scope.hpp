#pragma once

#include "dispatch/choose.hpp"

namespace rapt {

/// The overrides of a C++ call: its argument, this thread's UseBackend, and the environment.
Overrides overrides_for(const std::optional<std::string>& argument);

}  // namespace rapt
