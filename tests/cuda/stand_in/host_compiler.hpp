// Builds a kernel's source for the emulator, as a shared object that serves as its cubin.
//
// The object's header bears the target in `e_flags`, as a cubin's does, and the fingerprint
// in `e_entry`. The loader reads neither.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace rapt::stand_in {

/// In a target, beside the number of its architecture, this bit stands for the "a" of sm_90a.
inline constexpr int specific_target = 0x800;
inline constexpr int sm_90a = 90 | specific_target;

struct File {
  std::string name;
  std::string text;
};

struct Program {
  File source;
  std::vector<File> headers{};
  std::string log{};
  std::string cubin{};  ///< Empty unless it has compiled.
};

/// Of all that shapes an object besides the program: the emulator's headers, the compiler and its
/// flags. It is also the stand-in's minor version of NVRTC, which keeps stale entries of Rapt's
/// disk cache out of use.
int fingerprint();

/// Sets the log, and the cubin if it succeeds.
void build(Program& program, int target, const std::vector<std::string>& definitions);

}  // namespace rapt::stand_in
