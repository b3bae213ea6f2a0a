#pragma once

#include <string_view>
#include <vector>

namespace rapt::cpu {

/// The vector extensions that both this processor and its operating system support, by the names
/// that Linux gives them.
const std::vector<std::string_view>& features();

}  // namespace rapt::cpu
