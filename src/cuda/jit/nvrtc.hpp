// The part of NVRTC's API that Rapt uses. A test compares all of it with nvrtc.h.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "cuda/runtime/library.hpp"

namespace rapt::cuda {

/// nvrtcResult.
enum class NvrtcStatus { success = 0 };

/// A program is a `void*`. The size of a log counts its closing zero.
struct NvrtcApi {
  Library library;

  Entry<NvrtcStatus(int* major, int* minor)> get_version{library, "nvrtcVersion"};
  Entry<const char*(NvrtcStatus)> get_error_string{library, "nvrtcGetErrorString"};
  Entry<NvrtcStatus(int* count)> count_architectures{library, "nvrtcGetNumSupportedArchs"};
  Entry<NvrtcStatus(int* architectures)> get_architectures{library, "nvrtcGetSupportedArchs"};

  Entry<NvrtcStatus(void** program, const char* text, const char* name, int header_count,
                    const char* const* header_texts, const char* const* header_names)>
      create_program{library, "nvrtcCreateProgram"};
  Entry<NvrtcStatus(void** program)> destroy_program{library, "nvrtcDestroyProgram"};
  Entry<NvrtcStatus(void* program, int option_count, const char* const* options)> compile{
      library, "nvrtcCompileProgram"};

  Entry<NvrtcStatus(void* program, std::size_t* size)> get_log_size{library,
                                                                    "nvrtcGetProgramLogSize"};
  Entry<NvrtcStatus(void* program, char* log)> get_log{library, "nvrtcGetProgramLog"};
  Entry<NvrtcStatus(void* program, std::size_t* size)> get_cubin_size{library, "nvrtcGetCUBINSize"};
  Entry<NvrtcStatus(void* program, char* cubin)> get_cubin{library, "nvrtcGetCUBIN"};
};

/// One copy of NVRTC.
struct Nvrtc {
  /// Throws BackendError if the library is not NVRTC.
  explicit Nvrtc(Library library);

  /// Throws BackendError unless the status is success.
  void check(NvrtcStatus status) const;

  /// What to compile for, so that a GPU of this architecture runs the result.
  std::optional<int> target_for(int architecture) const;

  NvrtcApi api;
  Version version;
  std::vector<int> architectures;  ///< Those that it compiles for: 80 for sm_80.

  /// Differs between two compilers that may give different code, and is the same for two copies of
  /// one.
  std::string identity;
};

}  // namespace rapt::cuda
