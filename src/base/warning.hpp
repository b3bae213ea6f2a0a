// Warnings tell of a call that goes on, but more slowly than it should.
#pragma once

#include <string>

namespace rapt {

using Warn = void (*)(const std::string& message);

/// It throws whatever the handler does.
void issue_warning(const std::string& message);

/// Sends warnings elsewhere than to stderr.
void set_warning_handler(Warn handler);

}  // namespace rapt
