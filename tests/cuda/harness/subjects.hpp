// Runs the kernels of this folder through the stand-in's own functions.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "cuda/jit/compiler.hpp"
#include "harness/calls.hpp"
#include "support/device.hpp"
#include "support/driver.hpp"

namespace rapt::test {

inline constexpr bool is_sanitized = RAPT_IS_SANITIZED != 0;

// The stand-in's GPUs, by default.
inline constexpr int hopper = 0;
inline constexpr int ampere = 1;
inline constexpr int consumer_ampere = 2;
inline constexpr int turing = 3;

/// The stand-in finds this folder's headers itself, so the disk cache would not see them change.
std::string build_subjects(const cuda::Source& source, int architecture);

/// From a new module in the current context.
CUfunction function_in(const std::string& image, const char* name);

/// All the kernels that are not Hopper's, in one image.
const std::string& subjects_for(int architecture);

/// From a new module in the current context, which is that of `gpu`.
CUfunction subject_named(const char* name, int gpu = hopper);

struct Shape {
  unsigned blocks = 1;
  unsigned threads = 32;
  unsigned shared_bytes = 0;
};

template <class Call>
CUresult launch(CUfunction function, const Shape& shape, const Call& call, void* stream = nullptr) {
  Call copy = call;
  void* parameters[] = {&copy};  // NOLINT(misc-const-correctness)
  return RAPT_DRIVER(cuLaunchKernel)(function, shape.blocks, 1, 1, shape.threads, 1, 1,
                                     shape.shared_bytes, static_cast<CUstream>(stream), parameters,
                                     nullptr);
}

/// Runs a small kernel over a copy of `words`, and returns them. A fault is thrown.
std::vector<std::uint32_t> run_small(const char* name, const Shape& shape,
                                     std::vector<std::uint32_t> words, int a = 0, int b = 0,
                                     int gpu = hopper);

/// The line of a file in this folder whose comment is "[name]".
int line_named(const std::string& file, const std::string& name);

/// Whether `body` throws, with a message in which the regular expression is found.
testing::AssertionResult faults(const std::string& pattern, FunctionRef<void()> body);

}  // namespace rapt::test
