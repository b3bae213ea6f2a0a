#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/backend.hpp"

namespace rapt {

/// Kernels that stand or fall together. The two tangent passes are one family, so that only a
/// program that takes a tangent pays for their check.
enum class Family : std::uint8_t {
  forward,
  forward_float64,
  backward,
  backward_float64,
  tangent,
  tangent_float64
};

inline constexpr std::array families = {Family::forward,  Family::forward_float64,
                                        Family::backward, Family::backward_float64,
                                        Family::tangent,  Family::tangent_float64};

std::string_view name_of(Family family);
bool is_float64(Family family);
Pass pass_of(Family family);
Family forward_family(const Problem& problem);
Family backward_family(const Problem& problem);
Family tangent_family(const Problem& problem);

struct CheckResult {
  bool applies = true;  ///< False if the back end has no such kernels.
  std::optional<std::string> failure{};
};

/// Runs a small problem on `backend` and on the reference, on this thread, and compares. This
/// catches a compiler that built a kernel wrongly, and hardware that no one has tested.
CheckResult self_check(const Backend& backend, Family family);

/// The same for a back end on one GPU. It waits for `stream`, which must not be being captured.
CheckResult self_check_on_gpu(const Backend& backend, Family family, Device device,
                              const Stream& stream);

}  // namespace rapt
