// Warnings tell of a call that goes on, but more slowly than it should.
#pragma once

#include <string>

namespace rapt {

using Warn = void (*)(const std::string& message);

/// A warning throws whatever the handler throws.
void issue_warning(const std::string& message);

/// Sends warnings elsewhere than to stderr.
void set_warning_handler(Warn handler);

}  // namespace rapt
