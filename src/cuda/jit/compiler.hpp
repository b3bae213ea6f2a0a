// From a kernel's source to its machine code, by NVRTC.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "cuda/jit/headers.hpp"

namespace rapt::cuda {

/// One variant of a kernel. Its text may include the embedded headers.
struct Source {
  std::string kernel;  ///< The name of its one `extern "C"` entry point.
  std::string text;
  bool is_specific = false;  ///< Whether it uses instructions that only its architecture has.

  /// The registers that each thread must start with, if its warpgroups trade registers, and
  /// otherwise 0.
  int registers = 0;
};

struct Compiled {
  std::string cubin;
  std::string log;  ///< With the assembler's count of registers and spills.

  /// The line of the log in which the assembler says that it has serialised wgmma, or has ignored
  /// the registers that the warpgroups ask for. Empty if there is none.
  std::string complaint(const Source& source) const;

  bool operator==(const Compiled&) const = default;
};

/// All that decides a kernel's machine code.
struct Recipe {
  Source source;
  int architecture;
  std::span<const Header> headers;
  std::vector<std::string> options;
  std::string compiler;  ///< Its identity.
};

/// Throws BackendError if there is no NVRTC.
Recipe recipe_for(const Source& source, int architecture);

/// Needs no driver. Throws BackendError, with the compiler's log, if it fails.
Compiled compile(const Recipe& recipe);
Compiled compile(const Source& source, int architecture);

}  // namespace rapt::cuda
