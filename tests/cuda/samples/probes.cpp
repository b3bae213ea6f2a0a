// Lets clang-tidy and editors read the probes' kernels.
#include "probes/kernels.hpp"
