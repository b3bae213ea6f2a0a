// Modules, which are the shared objects that host_compiler.hpp builds, and their kernels.
#pragma once

#include <string>

#include "emulator/services.hpp"
#include "stand_in/answer.hpp"
#include "stand_in/gpus.hpp"

namespace rapt::stand_in {

struct Function {
  std::string name;
  emulator::Entry entry;
  const Gpu* gpu;
  int architecture;  ///< The one that it was compiled for.
  bool is_sm_90a;
  int most_shared_bytes = shared_bytes_by_default;
};

/// Throws a Refusal unless it is a kernel of a loaded module.
Function& function_of(CUfunction handle);

}  // namespace rapt::stand_in
