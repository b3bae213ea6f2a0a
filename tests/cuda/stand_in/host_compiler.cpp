#include "stand_in/host_compiler.hpp"

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <sstream>
#include <system_error>

#include "stand_in/arena.hpp"

namespace rapt::stand_in {
namespace {

namespace fs = std::filesystem;

/// The emulator has its own version of each, under the same name.
constexpr std::array replaced_headers{"cuda/device/utility/primitives.hpp",
                                      "cuda/device/sm90/primitives.hpp"};

std::string for_shell(const std::string& word) {
  std::string result = "'";
  for (const char letter : word) result += letter == '\'' ? "'\\''" : std::string(1, letter);
  return result + '\'';
}

std::string contents_of(const fs::path& path) {
  std::ostringstream contents;
  contents << std::ifstream(path, std::ios::binary).rdbuf();
  return contents.str();
}

/// Objects follow the process, so one build of the stand-in serves sanitized tests and plain
/// Python.
std::string compiler_flags() {
  std::string flags = RAPT_KERNEL_FLAGS;
  if (has_address_sanitizer()) flags += " " RAPT_KERNEL_SANITIZER_FLAGS;
  if (const char* more = std::getenv("RAPT_STAND_IN_FLAGS")) flags += ' ' + std::string(more);
  return flags;
}

/// An object needs this library by its soname, which the loader then finds to be open already.
std::string own_path() {
  Dl_info library{};
  dladdr(reinterpret_cast<const void*>(&fingerprint), &library);
  return fs::absolute(library.dli_fname);
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = fs::temp_directory_path() / "rapt-stand-in-XXXXXX";
    if (mkdtemp(name.data()) == nullptr)
      throw std::system_error(errno, std::system_category(), name);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

  void write(const File& file) const {
    const fs::path name = fs::path(file.name).lexically_normal();
    if (name.empty() || name.is_absolute() || *name.begin() == "..") {
      throw std::invalid_argument("the stand-in takes only relative names, not " + file.name);
    }
    fs::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name, std::ios::binary) << file.text;
  }

 private:
  fs::path path_;
};

void stamp(std::string& object, int target) {
  Elf64_Ehdr header;
  std::memcpy(&header, object.data(), sizeof(header));
  header.e_flags = target;
  header.e_entry = fingerprint();
  std::memcpy(object.data(), &header, sizeof(header));
}

}  // namespace

int fingerprint() {
  static const int value = [] {
    std::string all = RAPT_HOST_COMPILER RAPT_HOST_COMPILER_VERSION + compiler_flags();
    const fs::path folder = RAPT_CUDA_TESTS_DIR "/emulator";
    for (const char* name : replaced_headers) all += contents_of(folder / name);
    for (const char* name : {"hopper_services.hpp", "mathematics.hpp", "services.hpp"}) {
      all += contents_of(folder / name);
    }
    return static_cast<int>(std::hash<std::string>{}(all) % 900'000'000 + 100'000'000);
  }();
  return value;
}

void build(Program& program, int target, const std::vector<std::string>& definitions) {
  const TemporaryFolder folder;
  folder.write(program.source);
  for (const File& header : program.headers) {
    if (std::ranges::find(replaced_headers, header.name) != replaced_headers.end()) {
      folder.write({header.name, "#include \"emulator/" + header.name + "\"\n"});
    } else if (header.name != "cstdint") {
      folder.write(header);
    }
  }

  // Compiling apart from linking, with no trace of the folder's name, lets ccache serve a variant
  // whose own headers have not changed, and one that was built for another architecture.
  const std::string compiler = for_shell(RAPT_HOST_COMPILER) + ' ' + compiler_flags();
  std::string command = "cd " + for_shell(folder.path()) +
                        " && exec >.log 2>&1 && unset LD_PRELOAD && " +
                        RAPT_HOST_COMPILER_LAUNCHER " " + compiler;
  for (const std::string& definition : definitions) command += ' ' + for_shell(definition);
  command += " -fdebug-prefix-map=\"$PWD\"=. -fmacro-prefix-map=./= -I. -I" +
             for_shell(RAPT_CUDA_TESTS_DIR) + " -c -x c++ " + for_shell(program.source.name) +
             " -o kernel.o && " + compiler + " -shared kernel.o " + for_shell(own_path()) +
             " -o kernel.so";
  const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)

  program.log = contents_of(folder.path() / ".log");
  program.cubin = status == 0 ? contents_of(folder.path() / "kernel.so") : "";
  if (!program.cubin.empty()) stamp(program.cubin, target);
}

}  // namespace rapt::stand_in
