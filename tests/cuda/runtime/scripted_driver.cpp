// A CUDA driver for one thread. It runs nothing, but keeps the rules on contexts and captures, and
// can be any release, have any GPUs and fail anywhere.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "script.hpp"

// The definitions need few of the parameters that cuda.h names, and follow our style for the rest.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

rapt::test::Script* rapt_script() {
  static rapt::test::Script script;
  return &script;
}

namespace {

rapt::test::Script& script() { return *rapt_script(); }

/// Their addresses are the GPUs' contexts.
std::array<char, 8> handles;

enum class Needs { nothing, context, no_capture };

/// Does `action` unless a rule is broken or the script says to fail.
CUresult attempt(const char* function, Needs needs, const auto& action) {
  if (const auto found = script().failures.find(function); found != script().failures.end())
    return found->second;
  if (needs != Needs::nothing && script().contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (needs == Needs::no_capture && script().is_capturing &&
      script().capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  action();
  return CUDA_SUCCESS;
}

CUcontext context_of(int gpu) { return reinterpret_cast<CUcontext>(&handles.at(gpu)); }

int& shared_bytes_allowed(CUfunction function) { return *reinterpret_cast<int*>(function); }

void note(CUstream stream) { script().last = {.gpu = script().contexts.back(), .stream = stream}; }

void* allocate(std::size_t bytes) {
  ++script().allocations;
  return std::memset(std::malloc(bytes), 0xff, bytes);
}

void release(void* memory) {
  --script().allocations;
  std::free(memory);
}

void* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

int attribute(CUdevice_attribute which, CUdevice gpu) {
  const int shared_kib = script().architectures.at(gpu) == 90 ? 228 : 100;
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return script().architectures.at(gpu) / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return script().architectures.at(gpu) % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return (shared_kib - 1) << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_kib << 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 28;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return script().has_pools ? 1 : 0;
    default: std::abort();
  }
}

}  // namespace

CUresult cuInit(unsigned) {
  return attempt(__func__, Needs::nothing, [] {});
}

CUresult cuDriverGetVersion(int* version) {
  return attempt(__func__, Needs::nothing, [&] { *version = script().version; });
}

CUresult cuGetErrorName(CUresult, const char** name) {
  return attempt(__func__, Needs::nothing, [&] { *name = "CUDA_ERROR_SCRIPTED"; });
}

CUresult cuGetErrorString(CUresult, const char** words) {
  return attempt(__func__, Needs::nothing, [&] { *words = "as scripted"; });
}

CUresult cuDeviceGetCount(int* count) {
  return attempt(__func__, Needs::nothing,
                 [&] { *count = static_cast<int>(script().architectures.size()); });
}

CUresult cuDeviceGet(CUdevice* gpu, int index) {
  return attempt(__func__, Needs::nothing, [&] { *gpu = index; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice gpu) {
  return attempt(__func__, Needs::nothing, [&] { std::snprintf(name, size, "Card %d", gpu); });
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice) {
  return attempt(__func__, Needs::nothing, [&] { *bytes = std::size_t{12} << 30; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice gpu) {
  return attempt(__func__, Needs::nothing, [&] { *value = attribute(which, gpu); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice gpu) {
  ++script().retains;
  return attempt(__func__, Needs::nothing, [&] { *context = context_of(gpu); });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return attempt(__func__, Needs::nothing, [&] {
    *context = script().contexts.empty() ? nullptr : context_of(script().contexts.back());
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ++script().pushes;
  return attempt(__func__, Needs::nothing, [&] {
    script().contexts.push_back(
        static_cast<int>(reinterpret_cast<char*>(context) - handles.data()));
  });
}

CUresult cuCtxPopCurrent(CUcontext*) {
  return attempt(__func__, Needs::context, [] { script().contexts.pop_back(); });
}

CUresult cuCtxSynchronize() {
  return attempt(__func__, Needs::context, [] { note(nullptr); });
}

CUresult cuModuleLoadData(CUmodule*, const void* image) {
  if (script().images.emplace_back(static_cast<const char*>(image)) == script().refused_image)
    return CUDA_ERROR_INVALID_IMAGE;
  return attempt(__func__, Needs::no_capture, [] { ++script().modules; });
}

CUresult cuModuleUnload(CUmodule) {
  return attempt(__func__, Needs::no_capture, [] { --script().modules; });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return attempt(__func__, Needs::no_capture, [&] {
    script().kernels.emplace_back(name);
    *function = reinterpret_cast<CUfunction>(&script().allowed_shared_bytes.emplace_back(48 << 10));
  });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return attempt(__func__, Needs::context, [&] { shared_bytes_allowed(function) = value; });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void**) {
  if (grid_y * grid_z * block_y * block_z != 1 ||
      static_cast<int>(shared_bytes) > shared_bytes_allowed(function))
    return CUDA_ERROR_INVALID_VALUE;
  return attempt(__func__, Needs::context, [&] {
    const int argument = *static_cast<const int*>(*parameters);
    script().last = {script().contexts.back(), stream, grid_x, block_x, shared_bytes, argument};
    script().last_launch = script().last;
  });
}

/// The map holds the address, the type, and then the sizes, the strides and the box.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  if (reinterpret_cast<std::uintptr_t>(map) % alignof(CUtensorMap) != 0 ||
      std::count(steps, steps + rank, 1U) != rank)
    return CUDA_ERROR_INVALID_VALUE;
  return attempt(__func__, Needs::context, [&] {
    script().mapped_sizes.emplace_back(sizes, sizes + rank);
    *map = {{reinterpret_cast<std::uintptr_t>(data), type}};
    cuuint64_t* const after_sizes = std::copy_n(sizes, rank, map->opaque + 2);
    std::copy_n(box, rank, std::copy_n(strides, rank - 1, after_sizes));
  });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, std::size_t bytes,
                         CUstream stream) {
  return attempt(__func__, Needs::context, [&] {
    std::memset(pointer_to(address), value, bytes);
    note(stream);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  return attempt(__func__, Needs::context, [&] {
    std::memcpy(pointer_to(to), from, bytes);
    note(stream);
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, std::size_t bytes, CUstream stream) {
  return attempt(__func__, Needs::no_capture, [&] {
    *address = bytes > 0 ? reinterpret_cast<CUdeviceptr>(allocate(bytes)) : 0;
    note(stream);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return attempt(__func__, Needs::no_capture, [&] {
    release(pointer_to(address));
    note(stream);
  });
}

CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned flags) {
  if (flags != (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP))
    return CUDA_ERROR_INVALID_VALUE;
  return attempt(__func__, Needs::no_capture, [&] { *memory = allocate(bytes); });
}

CUresult cuMemFreeHost(void* memory) {
  return attempt(__func__, Needs::no_capture, [&] { release(memory); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return attempt(__func__, Needs::no_capture, [&] { note(stream); });
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return attempt(__func__, Needs::context, [&] {
    *status =
        script().is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return attempt(__func__, Needs::nothing, [&] { std::swap(*mode, script().capture_mode); });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
