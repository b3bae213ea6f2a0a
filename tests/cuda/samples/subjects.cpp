// Lets clang-tidy and editors read the kernels that test the emulator.
#include "harness/attention_kernel.hpp"
#include "harness/small_kernels.hpp"
