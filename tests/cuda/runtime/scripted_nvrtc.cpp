// NVRTC RAPT_MAJOR.1, for one program at a time. A "cubin" is such as "sm_80 #2", if it is the
// second that the process has compiled. The log of one for sm_90a is SCRIPTED_LOG.
#include <nvrtc.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

namespace {

#if RAPT_MAJOR == 12
constexpr std::array architectures{70, 75, 80, 86, 87, 89, 90};
#else
constexpr std::array architectures{75, 80, 86, 87, 89, 90, 100, 101, 120};
#endif

std::array<char, 32> cubin;
int compilations = 0;
const char* last_log = "";

nvrtcResult answer(auto* place, auto value) {
  *place = value;
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = RAPT_MAJOR;
  return answer(minor, 1);
}

const char* nvrtcGetErrorString(nvrtcResult) { return "NVRTC_ERROR_SCRIPTED"; }

nvrtcResult nvrtcGetNumSupportedArchs(int* count) { return answer(count, architectures.size()); }

nvrtcResult nvrtcGetSupportedArchs(int* list) {
  std::memcpy(list, architectures.data(), sizeof architectures);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char*, const char*, int,
                               const char* const*, const char* const*) {
  return answer(program, nullptr);
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) { return answer(program, nullptr); }

nvrtcResult nvrtcCompileProgram(nvrtcProgram, int count, const char* const* options) {
  for (int n = 0; n < count; ++n) {
    if (const char* target = std::strstr(options[n], "sm_")) {
      std::snprintf(cubin.data(), cubin.size(), "%s #%d", target, ++compilations);
      const char* const scripted = std::getenv("SCRIPTED_LOG");
      last_log = scripted != nullptr && std::strcmp(target, "sm_90a") == 0 ? scripted : "";
      return NVRTC_SUCCESS;
    }
  }
  return NVRTC_ERROR_INVALID_OPTION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, std::size_t* size) {
  return answer(size, std::strlen(last_log) + 1);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char* log) {
  std::memcpy(log, last_log, std::strlen(last_log) + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram, std::size_t* size) {
  return answer(size, sizeof cubin);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram, char* bytes) {
  std::memcpy(bytes, cubin.data(), sizeof cubin);
  return NVRTC_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
