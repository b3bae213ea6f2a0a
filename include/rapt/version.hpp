#pragma once

#include <string_view>

namespace rapt {

/// The release of the library and of the Python package, whose build reads this line.
inline constexpr std::string_view version = "0.1.0";

}  // namespace rapt
