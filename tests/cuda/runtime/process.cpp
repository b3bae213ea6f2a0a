#include "process.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "cuda/runtime/library.hpp"
#include "rapt/error.hpp"

namespace rapt::test {
namespace {

constexpr unsigned patience_seconds = 300;

[[noreturn]] void be_child(FunctionRef<void()> body) {
  alarm(patience_seconds);
  EXPECT_NO_THROW(body());
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

}  // namespace

void in_children(int copies, FunctionRef<void()> body) {
  std::fflush(nullptr);
  std::vector<pid_t> children(copies);
  for (pid_t& child : children) {
    child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) be_child(body);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0) << "A child failed.";
  }
}

void on_scripted_machine(FunctionRef<void(Script&)> body) {
  const ScratchFolder cache;
  in_child([&] {
    set("RAPT_CACHE_DIR", cache.path());
    set("RAPT_CUDA_DRIVER", scripted("driver/libscripted.so"));
    set("RAPT_NVRTC", scripted("cu13/libnvrtc.so.13"));
    cuda::Library driver(scripted("driver/libscripted.so"));
    body(*cuda::Entry<Script*()>(driver, "rapt_script")());
  });
}

void with_real_nvrtc(FunctionRef<void()> body) {
  on_scripted_machine([&](Script&) {
    set("RAPT_CUDA_DRIVER", scripted("absent"));
    set("RAPT_NVRTC", RAPT_NVRTC_LIBRARY);
    body();
  });
}

std::string scripted(std::string_view path) {
  return std::filesystem::canonical(RAPT_SCRIPTED_DIR) / path;
}

void set(const char* variable, const std::string& value) { setenv(variable, value.c_str(), 1); }

ScratchFolder::ScratchFolder() : path_(testing::TempDir() + "rapt-XXXXXX") {
  if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("Cannot make " + path_);
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

int ScratchFolder::count_files() const {
  int count = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(path_))
    if (entry.is_regular_file()) ++count;
  return count;
}

std::string read_file(const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("Cannot read " + path);
  return (std::ostringstream() << file.rdbuf()).str();
}

void write_file(const std::string& path, std::string_view bytes) {
  if (!(std::ofstream(path, std::ios::binary) << bytes))
    throw std::runtime_error("Cannot write " + path);
}

std::optional<std::string> error_of(FunctionRef<void()> body) {
  try {
    body();
    return {};
  } catch (const BackendError& error) {
    return error.what();
  }
}

testing::AssertionResult says(const std::optional<std::string>& message,
                              std::initializer_list<std::string_view> parts) {
  if (!message) return testing::AssertionFailure() << "There is no message.";
  for (const std::string_view part : parts)
    if (message->find(part) == std::string::npos)
      return testing::AssertionFailure() << '"' << part << "\" is not in: " << *message;
  return testing::AssertionSuccess() << *message;
}

}  // namespace rapt::test
