// The narrow float formats, worked out from their definition by arithmetic and not by moving bits.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>

#include "rapt/dtype.hpp"

namespace rapt::test {

/// The value of one of the 256 patterns of float8_e4m3fn.
double float8_value(int pattern);

/// Whether `decode` gives the value of each of the 65,536 patterns.
testing::AssertionResult decodes_every_value(DType dtype,
                                             const std::function<double(std::uint16_t)>& decode);

/// Whether `encode` keeps each value, sends each tie to even and the floats on either side of it to
/// the nearer value, overflows to infinity, and keeps NaN.
testing::AssertionResult rounds_to_nearest_even(DType dtype,
                                                const std::function<std::uint16_t(float)>& encode);

}  // namespace rapt::test
