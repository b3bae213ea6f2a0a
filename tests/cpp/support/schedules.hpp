// What the tests of both passes' schedules need: problems of any size, and a model of their time.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cpu/kernels.hpp"
#include "support/call.hpp"

namespace rapt::test {

inline constexpr std::array kernel_shapes = {
    cpu::KernelShape{.lanes = 2, .strip_rows = 4, .real_bytes = 8},
    cpu::KernelShape{.lanes = 4, .strip_rows = 24, .real_bytes = 4},
    cpu::KernelShape{.lanes = 8, .strip_rows = 24, .real_bytes = 4},
    cpu::KernelShape{.lanes = 16, .strip_rows = 48, .real_bytes = 4}};

/// A problem whose q, k and v take up no memory, and so must not be read.
Problem problem_of(const Sizes& sizes, const Options& options = {},
                   const std::optional<Offsets>& offsets = {});

/// The pairs that a kernel computes: for each strip, every key that any of its rows sees.
double pairs_in(const Sequence& s, Range rows, Range keys, cpu::KernelShape shape);

/// How long workers take over these pieces, if each claims the next when free.
double time_for(const std::vector<double>& pieces, int workers);

}  // namespace rapt::test
