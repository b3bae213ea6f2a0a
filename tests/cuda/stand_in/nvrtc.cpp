// NVRTC's functions, over the host's compiler. They take no lock, so threads compile side by side.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include <algorithm>
#include <array>
#include <exception>
#include <span>
#include <string>
#include <vector>

#include "stand_in/answer.hpp"
#include "stand_in/host_compiler.hpp"

using namespace rapt::stand_in;

namespace {

constexpr std::array architectures{75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121};

Program& program_of(nvrtcProgram handle) { return *reinterpret_cast<Program*>(handle); }

/// 0 unless the options ask for machine code that this version could make.
int target_in(std::span<const char* const> options) {
  const auto asks_for = [&](const std::string& name) {
    return std::any_of(options.begin(), options.end(), [&](const char* option) {
      return option == "--gpu-architecture=" + name || option == "-arch=" + name;
    });
  };
  for (const int architecture : architectures) {
    if (asks_for("sm_" + std::to_string(architecture))) return architecture;
  }
  return asks_for("sm_90a") ? sm_90a : 0;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = fingerprint();
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  switch (result) {
    case NVRTC_SUCCESS: return "NVRTC_SUCCESS";
    case NVRTC_ERROR_INVALID_OPTION: return "NVRTC_ERROR_INVALID_OPTION";
    case NVRTC_ERROR_COMPILATION: return "NVRTC_ERROR_COMPILATION";
    case NVRTC_ERROR_INTERNAL_ERROR: return "NVRTC_ERROR_INTERNAL_ERROR";
    default: return "NVRTC_ERROR unknown";
  }
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = architectures.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* supported) {
  std::copy(architectures.begin(), architectures.end(), supported);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* handle, const char* text, const char* name,
                               int header_count, const char* const* header_texts,
                               const char* const* header_names) {
  Program program{{name != nullptr ? name : "default_program", text}};
  for (int i = 0; i < header_count; ++i)
    program.headers.push_back({header_names[i], header_texts[i]});
  *handle = reinterpret_cast<nvrtcProgram>(new Program(std::move(program)));
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* handle) {
  delete reinterpret_cast<Program*>(*handle);
  *handle = nullptr;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram handle, int option_count, const char* const* options) {
  Program& program = program_of(handle);
  const std::span all(options, option_count);
  const int target = target_in(all);
  if (target == 0) {
    program.log = "nvrtc: error: invalid value for --gpu-architecture (-arch)";
    return NVRTC_ERROR_INVALID_OPTION;
  }
  std::vector<std::string> definitions(all.begin(), all.end());
  std::erase_if(definitions, [](const std::string& option) { return !option.starts_with("-D"); });

  count(Event::compilation);
  try {
    build(program, target, definitions);
  } catch (const std::exception& error) {
    program.log = error.what();
    return NVRTC_ERROR_INTERNAL_ERROR;
  }
  return program.cubin.empty() ? NVRTC_ERROR_COMPILATION : NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram handle, std::size_t* size) {
  *size = program_of(handle).log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram handle, char* log) {
  const std::string& text = program_of(handle).log;
  std::copy_n(text.c_str(), text.size() + 1, log);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram handle, std::size_t* size) {
  *size = program_of(handle).cubin.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram handle, char* cubin) {
  const std::string& bytes = program_of(handle).cubin;
  std::copy(bytes.begin(), bytes.end(), cubin);
  return NVRTC_SUCCESS;
}
