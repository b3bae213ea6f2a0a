// The part of the CUDA driver's API that Rapt uses. A test compares all of it with cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "cuda/runtime/library.hpp"

namespace rapt::cuda {

/// CUresult. These are the values that Rapt tells apart.
enum class Status {
  success = 0,
  out_of_memory = 2,
  not_initialized = 3,
  stub_library = 34,
  no_device = 100,
  system_driver_mismatch = 803,
  stream_capture_implicit = 906,
};

enum class DeviceAttribute {
  multiprocessor_count = 16,
  compute_capability_major = 75,
  compute_capability_minor = 76,
  max_shared_memory_per_multiprocessor = 81,
  max_shared_memory_per_block_optin = 97,
  memory_pools_supported = 115,
};

enum class FunctionAttribute { max_dynamic_shared_size_bytes = 8 };
enum class CaptureStatus { none = 0 };
enum class CaptureMode { relaxed = 2 };

enum class MapType { float16 = 6, bfloat16 = 9 };
enum class MapInterleave { none = 0 };
enum class MapSwizzle { of_128_bytes = 3 };
enum class MapPromotion { of_128_bytes = 2 };
enum class MapFill { zeros = 0 };

inline constexpr unsigned host_memory_portable = 1;
inline constexpr unsigned host_memory_mapped = 2;

/// Contexts, modules, functions and streams are all `void*`, and a device is an `int`.
struct DriverApi {
  using Address = unsigned long long;

  Library library;

  Entry<Status(unsigned flags)> init{library, "cuInit"};
  Entry<Status(int* version)> get_version{library, "cuDriverGetVersion"};
  Entry<Status(Status, const char** name)> get_error_name{library, "cuGetErrorName"};
  Entry<Status(Status, const char** words)> get_error_string{library, "cuGetErrorString"};

  Entry<Status(int* count)> count_devices{library, "cuDeviceGetCount"};
  Entry<Status(int* device, int index)> get_device{library, "cuDeviceGet"};
  Entry<Status(char* name, int size, int device)> get_name{library, "cuDeviceGetName"};
  Entry<Status(std::size_t* bytes, int device)> get_memory{library, "cuDeviceTotalMem_v2"};
  Entry<Status(int* value, DeviceAttribute, int device)> get_attribute{library,
                                                                       "cuDeviceGetAttribute"};

  Entry<Status(void** context, int device)> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Entry<Status(void** context)> get_context{library, "cuCtxGetCurrent"};
  Entry<Status(void* context)> push_context{library, "cuCtxPushCurrent_v2"};
  Entry<Status(void** context)> pop_context{library, "cuCtxPopCurrent_v2"};
  Entry<Status()> synchronize_context{library, "cuCtxSynchronize"};

  Entry<Status(void** module, const void* image)> load_module{library, "cuModuleLoadData"};
  Entry<Status(void* module)> unload_module{library, "cuModuleUnload"};
  Entry<Status(void** function, void* module, const char* name)> get_function{
      library, "cuModuleGetFunction"};
  Entry<Status(void* function, FunctionAttribute, int value)> set_attribute{library,
                                                                            "cuFuncSetAttribute"};
  /// Rapt passes one pointer in `parameters`, and no `extra`.
  Entry<Status(void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
               unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
               void** parameters, void** extra)>
      launch{library, "cuLaunchKernel"};
  Entry<Status(void* map, MapType, std::uint32_t rank, void* data, const std::uint64_t* sizes,
               const std::uint64_t* strides, const std::uint32_t* box, const std::uint32_t* steps,
               MapInterleave, MapSwizzle, MapPromotion, MapFill)>
      encode_tensor_map{library, "cuTensorMapEncodeTiled"};

  Entry<Status(Address, unsigned char value, std::size_t bytes, void* stream)> fill{
      library, "cuMemsetD8Async"};
  Entry<Status(Address to, const void* from, std::size_t bytes, void* stream)> upload{
      library, "cuMemcpyHtoDAsync_v2"};
  Entry<Status(Address*, std::size_t bytes, void* stream)> allocate{library, "cuMemAllocAsync"};
  Entry<Status(Address, void* stream)> release{library, "cuMemFreeAsync"};
  Entry<Status(void** memory, std::size_t bytes, unsigned flags)> allocate_on_host{
      library, "cuMemHostAlloc"};
  Entry<Status(void* memory)> release_on_host{library, "cuMemFreeHost"};

  Entry<Status(void* stream)> synchronize_stream{library, "cuStreamSynchronize"};
  Entry<Status(void* stream, CaptureStatus*)> get_capture_status{library, "cuStreamIsCapturing"};
  Entry<Status(CaptureMode*)> exchange_capture_mode{library, "cuThreadExchangeStreamCaptureMode"};
};

/// As much of the driver as could be had.
struct Driver {
  DriverApi api;
  std::optional<Version> version{};       ///< The newest CUDA that it serves.
  int gpu_count = 0;                      ///< 0 if there is an obstacle.
  std::optional<std::string> obstacle{};  ///< If there is one, `api` must not be called.

  /// Such as "out of memory (CUDA_ERROR_OUT_OF_MEMORY)".
  std::string describe(Status status) const;
};

/// The first call opens and starts libcuda.so.1, or what RAPT_CUDA_DRIVER names. In a child that
/// was forked after that, the driver has an obstacle.
const Driver& driver();

/// Whether this is such a child. Any lock that CUDA or this back end held at the fork is held for
/// good, so it must ask before it takes one. Asking opens nothing.
bool is_forked_from_cuda() noexcept;

}  // namespace rapt::cuda
