// The runtime looks at its machine once for each process. So every test runs in a child, and the
// parent never touches CUDA.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <string_view>

#include "rapt/threads.hpp"
#include "script.hpp"

namespace rapt::test {

/// Runs `body` in `copies` children at once. If one fails or hangs, so does the test.
void in_children(int copies, FunctionRef<void()> body);
inline void in_child(FunctionRef<void()> body) { in_children(1, body); }

/// Runs `body` in a child with an empty cache of its own, the scripted driver, and the scripted
/// NVRTC 13.1. Nothing has started them yet.
void on_scripted_machine(FunctionRef<void(Script&)> body);

/// The same, but with the real NVRTC and no driver.
void with_real_nvrtc(FunctionRef<void()> body);

/// A file or folder among the scripted libraries.
std::string scripted(std::string_view path);

void set(const char* variable, const std::string& value);

/// Empty at first, and removed with all that it holds.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::string& path() const { return path_; }
  int count_files() const;

 private:
  std::string path_;
};

std::string read_file(const std::string& path);
void write_file(const std::string& path, std::string_view bytes);

/// The message of the BackendError that `body` throws, if it does.
std::optional<std::string> error_of(FunctionRef<void()> body);

/// Whether there is a message, with all of these parts.
testing::AssertionResult says(const std::optional<std::string>& message,
                              std::initializer_list<std::string_view> parts);

}  // namespace rapt::test
