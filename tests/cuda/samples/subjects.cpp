// Lets clang-tidy and editors read the kernels that test the emulator.
#include "harness/attention_kernel.hpp"
#include "harness/cube_kernel.hpp"
#include "harness/small_hopper_kernels.hpp"
#include "harness/small_kernels.hpp"
