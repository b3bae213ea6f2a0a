#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rapt::cpu {

/// The vector extensions that both this processor and its operating system support, by the names
/// that Linux gives them.
const std::vector<std::string_view>& features();

inline bool has_feature(std::string_view name) { return std::ranges::count(features(), name) > 0; }

/// Whether AVX512-BF16 multiplies faster than float32 does. On AMD it does twice the work in the
/// same time. Intel issues it at half the rate or less, so there it gains nothing.
bool multiplies_pairs_faster();

/// Asks the operating system to let this process use AMX, which Linux does only on request. Returns
/// why it will not.
std::optional<std::string> ask_for_amx();

}  // namespace rapt::cpu
