#include "cuda/runtime/library.hpp"

#include <dlfcn.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "base/text.hpp"

namespace rapt::cuda {
namespace {

/// Local, so that a second copy of NVRTC cannot stand in for the symbols of the host's own.
constexpr int open_flags = RTLD_NOW | RTLD_LOCAL;

/// With links resolved, since a library's companions lie beside the file itself.
std::string file_that_defines(const void* symbol) {
  Dl_info found{};
  if (dladdr(symbol, &found) == 0) return {};
  std::array<char, PATH_MAX> resolved{};
  return realpath(found.dli_fname, resolved.data()) != nullptr ? resolved.data() : found.dli_fname;
}

}  // namespace

std::string Version::name() const { return text(major, ".", minor); }

Library::Library(const std::string& file) : handle_(dlopen(file.c_str(), open_flags)) {
  if (handle_ == nullptr) fail<BackendError>(dlerror());
}

bool Library::is_loaded(const std::string& name) {
  return dlopen(name.c_str(), open_flags | RTLD_NOLOAD) != nullptr;
}

void* Library::find(const char* symbol) {
  void* found = handle_ != nullptr ? dlsym(handle_, symbol) : nullptr;
  if (found == nullptr && missing_ == nullptr) missing_ = symbol;
  if (found != nullptr && path_.empty()) path_ = file_that_defines(found);
  return found;
}

void Library::require_symbols() const {
  if (missing_ != nullptr) fail<BackendError>("it has no function ", missing_);
}

std::optional<std::string> setting(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return {};
  return value;
}

}  // namespace rapt::cuda
