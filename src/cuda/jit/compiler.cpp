#include "cuda/jit/compiler.hpp"

#include <utility>

#include "base/text.hpp"
#include "cuda/jit/nvrtc_search.hpp"

namespace rapt::cuda {
namespace {

const Nvrtc& require_nvrtc() {
  const FoundNvrtc& found = found_nvrtc();
  if (!found.nvrtc) fail<BackendError>(found.obstacle.value_or(""), ".");
  return *found.nvrtc;
}

class Program {
 public:
  Program(const Nvrtc& nvrtc, const Recipe& recipe) : nvrtc_(nvrtc) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const Header& header : recipe.headers) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    const std::string file = recipe.source.kernel + ".cu";
    nvrtc_.check(nvrtc_.api.create_program(&handle_, recipe.source.text.c_str(), file.c_str(),
                                           static_cast<int>(names.size()), texts.data(),
                                           names.data()));
  }

  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { nvrtc_.api.destroy_program(&handle_); }

  NvrtcStatus compile(const std::vector<std::string>& options) {
    std::vector<const char*> words;
    words.reserve(options.size());
    for (const std::string& option : options) words.push_back(option.c_str());
    return nvrtc_.api.compile(handle_, static_cast<int>(words.size()), words.data());
  }

  std::string cubin() const { return fetch(nvrtc_.api.get_cubin_size, nvrtc_.api.get_cubin); }

  std::string log() const {
    std::string log = fetch(nvrtc_.api.get_log_size, nvrtc_.api.get_log);
    while (!log.empty() && (log.back() == '\0' || log.back() == '\n')) log.pop_back();
    return log;
  }

 private:
  std::string fetch(const auto& get_size, const auto& get) const {
    std::size_t size = 0;
    nvrtc_.check(get_size(handle_, &size));
    std::string bytes(size, '\0');
    nvrtc_.check(get(handle_, bytes.data()));
    return bytes;
  }

  const Nvrtc& nvrtc_;
  void* handle_ = nullptr;
};

}  // namespace

std::string Compiled::complaint(const Source& source) const {
  // Other messages of the series C75xx only report a wait or a fence that was added.
  std::size_t words = log.find("Potential Performance Loss");
  // With fewer, a warpgroup would wait for ever for registers that nobody has to give back.
  if (words == std::string::npos && source.registers > 0 &&
      log.find(text("Used ", source.registers, " registers")) == std::string::npos) {
    words = log.find("Used ");
  }
  if (words == std::string::npos) return {};
  const std::size_t start = log.rfind('\n', words) + 1;
  return log.substr(start, log.find('\n', words) - start);
}

Recipe recipe_for(const Source& source, int architecture) {
  const Nvrtc& nvrtc = require_nvrtc();
  std::vector<std::string> options{
      "--std=c++20",
      // Device code is plain C++, with no `__device__`, so that a host can run it too.
      "-default-device",
      // The source alone says which operations are fused, so the two passes round alike.
      "--fmad=false",
      // Headers that are shared with the CPU's kernels have attributes that NVRTC does not know.
      "--diag-suppress=1097",
      // The log counts registers and spills.
      "--ptxas-options=-v"};
  // From 12.9 NVRTC keeps a cache of its own, through libcuda.so.1, which it opens and starts. That
  // would store each kernel twice.
  if (nvrtc.version.major > 12 || nvrtc.version.minor >= 9) options.emplace_back("--no-cache");
  return {source, architecture, embedded_headers(), std::move(options), nvrtc.identity};
}

Compiled compile(const Recipe& recipe) {
  const Nvrtc& nvrtc = require_nvrtc();
  std::vector<std::string> options = recipe.options;
  // Machine code, which any driver of this major version loads. PTX needs one as new as NVRTC.
  options.push_back(
      text("--gpu-architecture=sm_", recipe.architecture, recipe.source.is_specific ? "a" : ""));
  Program program(nvrtc, recipe);
  const NvrtcStatus status = program.compile(options);
  if (status != NvrtcStatus::success)
    fail<BackendError>("NVRTC ", nvrtc.version.name(), " (", nvrtc.api.library.path(),
                       ") could not compile ", recipe.source.kernel, " for sm_",
                       recipe.architecture, ": ", nvrtc.api.get_error_string(status), ".\n",
                       program.log());
  return {program.cubin(), program.log()};
}

Compiled compile(const Source& source, int architecture) {
  return compile(recipe_for(source, architecture));
}

}  // namespace rapt::cuda
