#include "support/driver.hpp"

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>

#include "cuda/runtime/driver.hpp"
#include "stand_in/inspection.hpp"
#include "support/device.hpp"

namespace rapt::test {
namespace {

const cuda::Library& usable_library() {
  const cuda::Driver& driver = cuda::driver();
  if (driver.obstacle) throw std::runtime_error(*driver.obstacle);
  return driver.api.library;
}

void* find(const char* name) {
  // Asked for once, since Rapt gives a forked child no driver, and a death test is one.
  static const cuda::Library& library = usable_library();
  return cuda::Library(library).find(name);
}

}  // namespace

void* driver_symbol(const char* name) {
  if (void* symbol = find(name)) return symbol;
  throw std::runtime_error(std::string("the driver lacks ") + name);
}

void require_success(CUresult status, const char* function) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string(function) + ": " +
                           cuda::driver().describe(static_cast<cuda::Status>(status)));
}

void releasing(FunctionRef<void()> body) noexcept {
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

InContext::InContext(int gpu) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  RAPT_CALL_DRIVER(cuDeviceGet, &device, gpu);
  RAPT_CALL_DRIVER(cuDevicePrimaryCtxRetain, &context, device);
  RAPT_CALL_DRIVER(cuCtxPushCurrent, context);
}

InContext::~InContext() {
  CUcontext context = nullptr;
  releasing([&] { RAPT_CALL_DRIVER(cuCtxPopCurrent, &context); });
}

Uncounted::Uncounted() {
  if (!is_stand_in()) return;
  pause_ = RAPT_DRIVER(rapt_stand_in_pause_counts);
  pause_(1);
}

Uncounted::~Uncounted() {
  if (pause_ != nullptr) pause_(-1);
}

bool is_stand_in() {
  static const bool found = !cuda::driver().obstacle && find("rapt_stand_in_count") != nullptr;
  return found;
}

Counts counts() {
  using stand_in::Event;
  const auto count = RAPT_DRIVER(rapt_stand_in_count);
  return {.compilations = count(Event::compilation),
          .module_loads = count(Event::module_load),
          .launches = count(Event::launch),
          .synchronisations = count(Event::synchronisation),
          .allocations = count(Event::allocation)};
}

std::vector<BankUse> take_bank_use() {
  const auto add = [](void* all, const char* kernel, const char* file, int line,
                      std::int64_t phases, std::int64_t conflicts) {
    static_cast<std::vector<BankUse>*>(all)->push_back({kernel, file, line, phases, conflicts});
  };
  std::vector<BankUse> all;
  RAPT_DRIVER(rapt_stand_in_take_bank_use)(add, &all);
  return all;
}

}  // namespace rapt::test
