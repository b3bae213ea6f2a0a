// NVIDIA's libraries are opened at run time, so that building Rapt needs none of CUDA.
#pragma once

#include <optional>
#include <string>

namespace rapt::cuda {

/// A release of CUDA.
struct Version {
  int major = 0;
  int minor = 0;

  /// Such as "12.4".
  std::string name() const;
};

/// The first major version whose NVRTC compiles C++20.
inline constexpr int oldest_cuda = 12;

/// A shared library. It is never closed: NVIDIA's leave threads and exit handlers behind.
class Library {
 public:
  /// An empty library has no symbols.
  Library() = default;

  /// By path, or by a name for the loader to look up. Throws BackendError in the loader's words.
  explicit Library(const std::string& file);

  /// Whether the process already has a library of this name, from whatever folder.
  static bool is_loaded(const std::string& name);

  /// Null if it is missing. The first such name is kept for `require_symbols`.
  void* find(const char* symbol);

  /// Throws BackendError if a symbol was missing.
  void require_symbols() const;

  /// The file that the first symbol came from.
  const std::string& path() const { return path_; }

 private:
  void* handle_ = nullptr;
  std::string path_;
  const char* missing_ = nullptr;
};

/// A function of a library. It keeps its name, for errors.
template <class Signature>
struct Entry;

template <class Result, class... Parameters>
struct Entry<Result(Parameters...)> {
  using Function = Result(Parameters...);

  Entry(Library& library, const char* name)
      : symbol(name), function(reinterpret_cast<Function*>(library.find(name))) {}

  Result operator()(Parameters... arguments) const { return function(arguments...); }

  const char* symbol;
  Function* function;
};

/// The value of an environment variable, unless it is unset or empty.
std::optional<std::string> setting(const char* variable);

}  // namespace rapt::cuda
