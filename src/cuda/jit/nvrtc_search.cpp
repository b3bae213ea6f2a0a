#include "cuda/jit/nvrtc_search.hpp"

#include <unistd.h>

#include <mutex>
#include <utility>

#include "base/text.hpp"
#include "cuda/runtime/driver.hpp"

namespace rapt::cuda {
namespace {

/// Later major versions are looked for only if the driver serves them.
constexpr int newest_known_cuda = 13;

constinit std::mutex given_folders_mutex;

std::vector<std::string>& given_folders() {
  static std::vector<std::string> folders;
  return folders;
}

/// Goes by the files' names, so that it opens no copy of another version. It adds a sentence to
/// `troubles` for each file that is there and cannot be used.
std::optional<Nvrtc> first_between(int oldest, int newest, const std::vector<std::string>& folders,
                                   std::string& troubles) {
  std::vector<std::string> names;
  for (int major = newest; major >= oldest; --major) names.push_back(text("libnvrtc.so.", major));

  const auto attempt = [&](const std::string& file) -> std::optional<Nvrtc> {
    try {
      return Nvrtc(Library(file));
    } catch (const BackendError& error) {
      if (file.find('/') != std::string::npos && access(file.c_str(), F_OK) == 0)
        troubles += text(". ", file, " cannot be used: ", error.what());
      return {};
    }
  };
  // The loader answers to a name with the copy that it already has.
  for (const std::string& name : names)
    if (auto nvrtc = Library::is_loaded(name) ? attempt(name) : std::nullopt) return nvrtc;
  for (const std::string& folder : folders)
    for (const std::string& name : names)
      if (auto nvrtc = attempt(folder.empty() ? name : text(folder, "/", name))) return nvrtc;
  return {};
}

/// A driver loads the machine code of every release up to its own major version.
std::optional<std::string> mismatch(const Nvrtc& nvrtc, std::optional<Version> driver_version) {
  if (!driver_version || nvrtc.version.major <= driver_version->major) return {};
  return text("the NVIDIA driver serves CUDA ", driver_version->name(),
              ", and cannot load what NVRTC ", nvrtc.version.name(), " (", nvrtc.api.library.path(),
              ") compiles. Update the driver to one for CUDA ", nvrtc.version.major,
              nvrtc.version.major == 13 ? " (release 580 or later)" : "", ", or ",
              advice_on_installing_nvrtc(driver_version->major));
}

FoundNvrtc take_chosen(const std::string& file, std::optional<Version> driver_version) {
  try {
    Nvrtc nvrtc{Library(file)};
    if (nvrtc.version.major < oldest_cuda)
      fail<BackendError>("it is NVRTC ", nvrtc.version.name(), ", and Rapt needs ", oldest_cuda,
                         " or later");
    std::optional<std::string> obstacle = mismatch(nvrtc, driver_version);
    if (obstacle) *obstacle += ". This copy was chosen by RAPT_NVRTC";
    return {std::move(nvrtc), std::move(obstacle)};
  } catch (const BackendError& error) {
    return {.obstacle = text("RAPT_NVRTC names ", file, ", which cannot be used: ", error.what())};
  }
}

}  // namespace

void set_nvrtc_folders(std::vector<std::string> folders) {
  if (is_forked_from_cuda()) return;
  const std::scoped_lock lock(given_folders_mutex);
  given_folders() = std::move(folders);
}

std::vector<std::string> nvrtc_folders() {
  const std::scoped_lock lock(given_folders_mutex);
  std::vector<std::string> folders = given_folders();
  const auto add_toolkit = [&](const std::string& root) {
    for (const char* folder : {"/lib64", "/lib"}) folders.push_back(root + folder);
  };
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"})
    if (const auto root = setting(variable)) add_toolkit(*root);
  folders.emplace_back();
  add_toolkit("/usr/local/cuda");
  return folders;
}

FoundNvrtc search_for_nvrtc(std::optional<Version> driver_version,
                            const std::vector<std::string>& folders) {
  if (const auto chosen = setting("RAPT_NVRTC")) return take_chosen(*chosen, driver_version);
  const int served = driver_version ? driver_version->major : newest_known_cuda;
  std::string troubles;
  std::optional<Nvrtc> nvrtc = first_between(oldest_cuda, served, folders, troubles);
  // An NVRTC that is too new is worth finding, for the explanation.
  if (!nvrtc) nvrtc = first_between(served + 1, newest_known_cuda, folders, troubles);
  if (!nvrtc)
    return {.obstacle = text("NVRTC, which compiles the kernels, was not found, so ",
                             advice_on_installing_nvrtc(served), troubles)};
  std::optional<std::string> obstacle = mismatch(*nvrtc, driver_version);
  if (obstacle) *obstacle += troubles;
  return {std::move(nvrtc), std::move(obstacle)};
}

const FoundNvrtc& found_nvrtc() {
  const Driver& machine = driver();
  if (is_forked_from_cuda()) {
    static const FoundNvrtc* const lost = new FoundNvrtc{.obstacle = machine.obstacle};
    return *lost;
  }
  static const FoundNvrtc* const found = new FoundNvrtc(
      search_for_nvrtc(machine.obstacle ? std::nullopt : machine.version, nvrtc_folders()));
  return *found;
}

std::string advice_on_installing_nvrtc(int major) {
  const std::string package =
      major == 12 ? "nvidia-cuda-nvrtc-cu12" : text("'nvidia-cuda-nvrtc==", major, ".*'");
  return text("run `pip install --upgrade ", package,
              "`, or set RAPT_NVRTC to the path of a libnvrtc.so.", major);
}

}  // namespace rapt::cuda
