#include "stand_in/gpus.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <sstream>
#include <string>

#include "stand_in/answer.hpp"

namespace rapt::stand_in {
namespace {

constexpr std::array<Model, 8> models{{{"V100", 70, 80, 96, 96},
                                       {"T4", 75, 40, 64, 64},
                                       {"A100", 80, 108, 163, 164},
                                       {"RTX 3090", 86, 82, 99, 100},
                                       {"RTX 4090", 89, 128, 99, 100},
                                       {"H100", 90, 132, 227, 228},
                                       {"B200", 100, 148, 227, 228},
                                       {"RTX 5090", 120, 170, 99, 100}}};

/// An array, since a vector would be gone before the static objects of the main thread.
constinit thread_local std::array<Gpu*, 16> contexts{};
constinit thread_local std::size_t depth = 0;

std::deque<Gpu>& gpus() {
  auto& all = lasting<std::deque<Gpu>>();
  require(!all.empty(), CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
  return all;
}

Gpu& gpu_at(int index) {
  require(index >= 0 && index < std::ssize(gpus()), CUDA_ERROR_INVALID_DEVICE,
          "there is no GPU " + std::to_string(index));
  return gpus()[index];
}

Gpu& gpu_of(CUcontext context) {
  for (Gpu& gpu : gpus()) {
    if (reinterpret_cast<CUcontext>(&gpu) == context && gpu.retained > 0) return gpu;
  }
  throw Refusal(CUDA_ERROR_INVALID_CONTEXT, "that is not a retained context");
}

std::deque<Gpu> listed_gpus() {
  const char* list = std::getenv("RAPT_STAND_IN_GPUS");
  std::istringstream words(list != nullptr ? list : "90,80,86,75");
  std::deque<Gpu> listed;
  for (std::string word; std::getline(words, word, ',');) {
    const auto* model = std::find_if(models.begin(), models.end(), [&](const Model& known) {
      return std::to_string(known.architecture) == word;
    });
    require(model != models.end(), CUDA_ERROR_INVALID_VALUE,
            "RAPT_STAND_IN_GPUS lists an unknown architecture, " + word);
    listed.emplace_back(*model);
  }
  require(!listed.empty(), CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected");
  return listed;
}

int attribute_of(const Model& model, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return model.architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return model.architecture % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return model.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return model.shared_per_block_kib << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return model.shared_per_multiprocessor_kib << 10;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return 1;
    default:
      throw Refusal(CUDA_ERROR_NOT_SUPPORTED,
                    "the stand-in lacks device attribute " + std::to_string(attribute));
  }
}

}  // namespace

Gpu& current_gpu() {
  gpus();
  require(depth > 0, CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
  return *contexts[depth - 1];
}

}  // namespace rapt::stand_in

using namespace rapt::stand_in;

CUresult cuInit(unsigned flags) {
  return answer([&] {
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "cuInit takes no flags");
    if (auto& all = lasting<std::deque<Gpu>>(); all.empty()) all = listed_gpus();
  });
}

CUresult cuDriverGetVersion(int* version) {
  const char* asked = std::getenv("RAPT_STAND_IN_DRIVER_VERSION");
  *version = asked != nullptr ? static_cast<int>(std::strtol(asked, nullptr, 10)) : 13000;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return answer([&] { *count = static_cast<int>(gpus().size()); });
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  return answer([&] {
    gpu_at(index);
    *device = index;
  });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return answer([&] { std::snprintf(name, size, "Stand-in %s", gpu_at(device).model.name); });
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice device) {
  return answer([&] {
    gpu_at(device);
    *bytes = Arena::capacity;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return answer([&] { *value = attribute_of(gpu_at(device).model, attribute); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return answer([&] {
    ++gpu_at(device).retained;
    *context = reinterpret_cast<CUcontext>(&gpu_at(device));
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  return answer([&] {
    *is_active = gpu_at(device).retained > 0 ? 1 : 0;
    *flags = 0;
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return answer([&] {
    gpus();
    *context = depth > 0 ? reinterpret_cast<CUcontext>(contexts[depth - 1]) : nullptr;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return answer([&] {
    Gpu& gpu = gpu_of(context);
    require(depth < contexts.size(), CUDA_ERROR_ILLEGAL_STATE, "contexts are pushed, not popped");
    contexts[depth++] = &gpu;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return answer([&] {
    Gpu& gpu = current_gpu();
    if (context != nullptr) *context = reinterpret_cast<CUcontext>(&gpu);
    --depth;
  });
}
