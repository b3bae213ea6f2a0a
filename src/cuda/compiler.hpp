// From a kernel's source to its machine code, by NVRTC.
#pragma once

#include <string>

namespace rapt::cuda {

/// One variant of a kernel. Its text may include the embedded headers.
struct Source {
  std::string kernel;  ///< The name of its one `extern "C"` entry point.
  std::string text;
};

struct Compiled {
  std::string cubin;
  std::string log;  ///< With the assembler's count of registers and spills.
};

/// Needs no driver. Throws BackendError, with the compiler's log, if it fails.
Compiled compile(const Source& source, int architecture);

}  // namespace rapt::cuda
