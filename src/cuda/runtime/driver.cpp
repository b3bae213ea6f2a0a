#include "cuda/runtime/driver.hpp"

#include <pthread.h>

#include <atomic>

#include "base/text.hpp"

namespace rapt::cuda {
namespace {

constexpr const char* advice_on_forks =
    "CUDA does not survive a fork, so start workers afresh (in Python, by the \"spawn\" method), "
    "or fork them before anything uses a GPU";

constinit std::atomic<bool> asked_for = false;
/// Never destroyed, since other threads may still be launching kernels when main() returns.
constinit std::atomic<const Driver*> started = nullptr;
constinit std::atomic<bool> forked = false;

/// A driver that failed to start holds nothing, and its obstacle is as true of the child.
const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  const Driver* inherited = started;
  forked = asked_for && (inherited == nullptr || !inherited->obstacle);
});

std::string explain_failure_to_start(const Driver& driver, Status status) {
  const std::string words = driver.describe(status);
  switch (status) {
    case Status::no_device:
      if (const auto visible = setting("CUDA_VISIBLE_DEVICES"))
        return text("the NVIDIA driver shows no GPU, with CUDA_VISIBLE_DEVICES=", *visible);
      return "the NVIDIA driver shows no GPU";
    case Status::stub_library:
      return text(driver.api.library.path(),
                  " is a toolkit's stub and not the NVIDIA driver, so take its folder off "
                  "LD_LIBRARY_PATH");
    case Status::system_driver_mismatch:
      return text("the NVIDIA driver's library does not match its kernel module: ", words,
                  ". After an update of the driver, restart the machine");
    case Status::not_initialized:
      return text("the NVIDIA driver did not start: ", words,
                  ". It says so in a child of a process that has used a GPU. ", advice_on_forks);
    default: return text("the NVIDIA driver did not start: ", words);
  }
}

std::optional<std::string> open_library(Driver& driver) {
  const std::optional<std::string> chosen = setting("RAPT_CUDA_DRIVER");
  try {
    driver.api = DriverApi{Library(chosen.value_or("libcuda.so.1"))};
    // An old driver lacks functions, but its version says more than their names would.
    int number = 0;
    if (driver.api.get_version.function != nullptr &&
        driver.api.get_version(&number) == Status::success)
      driver.version = Version{number / 1000, number % 1000 / 10};
    if (driver.version && driver.version->major < oldest_cuda)
      return text("the NVIDIA driver serves CUDA ", driver.version->name(), ", but Rapt needs ",
                  oldest_cuda, ", so update the driver to release 525 or later");
    driver.api.library.require_symbols();
    return {};
  } catch (const BackendError& error) {
    if (chosen)
      return text("RAPT_CUDA_DRIVER names ", *chosen, ", which cannot be used: ", error.what());
    return text("no NVIDIA driver was found (", error.what(), ")");
  }
}

Driver start() {
  Driver driver;
  driver.obstacle = open_library(driver);
  if (driver.obstacle) return driver;
  int count = 0;
  Status status = driver.api.init(0);
  if (status == Status::success) status = driver.api.count_devices(&count);
  if (status == Status::success && count == 0) status = Status::no_device;
  if (status == Status::success) {
    driver.gpu_count = count;
  } else {
    driver.obstacle = explain_failure_to_start(driver, status);
  }
  return driver;
}

}  // namespace

std::string Driver::describe(Status status) const {
  const char* name = nullptr;
  const char* words = nullptr;
  if (api.get_error_name(status, &name) != Status::success ||
      api.get_error_string(status, &words) != Status::success)
    return text("error ", static_cast<int>(status));
  return text(words, " (", name, ")");
}

const Driver& driver() {
  if (forked) {
    static const Driver* const lost = new Driver{
        .api = {},
        .obstacle = text("this process was forked from one that had used CUDA. ", advice_on_forks)};
    return *lost;
  }
  if (const Driver* found = started) return *found;
  asked_for = true;  // Before the static's lock is taken, which a fork would leave held.
  static const Driver* const made = new Driver(start());
  started = made;
  return *made;
}

bool is_forked_from_cuda() noexcept { return forked; }

}  // namespace rapt::cuda
