// Rapt's declarations of the driver and NVRTC, against NVIDIA's headers.
#include <cuda.h>
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <optional>
#include <set>
#include <type_traits>

#include "cuda/jit/nvrtc.hpp"
#include "cuda/runtime/driver.hpp"
#include "portable/hopper.hpp"

namespace rapt::cuda {
namespace {

/// Our name for one of NVIDIA's types.
template <class Theirs>
struct Translation : std::type_identity<Theirs> {};

template <class Theirs>
using Ours = typename Translation<Theirs>::type;

template <class T>
struct Translation<T*> : std::type_identity<Ours<T>*> {};

template <class Result, class... Parameters>
struct Translation<Result(Parameters...)> : std::type_identity<Ours<Result>(Ours<Parameters>...)> {
};

/// The two must be passed alike.
template <class Theirs, class OurType>
  requires(sizeof(Theirs) == sizeof(OurType))
using Becomes = std::type_identity<OurType>;

// clang-format off
template <> struct Translation<CUcontext> : Becomes<CUcontext, void*> {};
template <> struct Translation<CUmodule> : Becomes<CUmodule, void*> {};
template <> struct Translation<CUfunction> : Becomes<CUfunction, void*> {};
template <> struct Translation<CUstream> : Becomes<CUstream, void*> {};
template <> struct Translation<CUresult> : Becomes<CUresult, Status> {};
template <> struct Translation<CUdevice_attribute> : Becomes<CUdevice_attribute, DeviceAttribute> {};
template <> struct Translation<CUfunction_attribute> : Becomes<CUfunction_attribute, FunctionAttribute> {};
template <> struct Translation<CUstreamCaptureMode> : Becomes<CUstreamCaptureMode, CaptureMode> {};
template <> struct Translation<CUstreamCaptureStatus> : Becomes<CUstreamCaptureStatus, CaptureStatus> {};
template <> struct Translation<CUtensorMap*> : Becomes<CUtensorMap*, void*> {};
template <> struct Translation<CUtensorMapDataType> : Becomes<CUtensorMapDataType, MapType> {};
template <> struct Translation<CUtensorMapInterleave> : Becomes<CUtensorMapInterleave, MapInterleave> {};
template <> struct Translation<CUtensorMapSwizzle> : Becomes<CUtensorMapSwizzle, MapSwizzle> {};
template <> struct Translation<CUtensorMapL2promotion> : Becomes<CUtensorMapL2promotion, MapPromotion> {};
template <> struct Translation<CUtensorMapFloatOOBfill> : Becomes<CUtensorMapFloatOOBfill, MapFill> {};
template <> struct Translation<nvrtcProgram> : Becomes<nvrtcProgram, void*> {};
template <> struct Translation<nvrtcResult> : Becomes<nvrtcResult, NvrtcStatus> {};
// clang-format on

class Declarations : public testing::Test {
 protected:
  template <class Theirs, class Signature>
  void compare(const Entry<Signature>& entry, const char* symbol) {
    EXPECT_STREQ(entry.symbol, symbol);
    EXPECT_TRUE((std::is_same_v<Signature, Ours<Theirs>>)) << symbol;
    compared_.insert(&entry);
  }

  template <class Api>
  void expect_all_compared() const {
    EXPECT_EQ(compared_.size(), (sizeof(Api) - sizeof(Library)) / sizeof(Entry<void()>));
  }

 private:
  std::set<const void*> compared_;
};

// cuda.h gives a function its versioned name by a macro, which is expanded before it is quoted.
#define QUOTE(name) #name
#define COMPARE(entry, function) compare<decltype(function)>(entry, QUOTE(function))

TEST_F(Declarations, OfTheDriversFunctions) {
  const DriverApi api{};
  COMPARE(api.init, cuInit);
  COMPARE(api.get_version, cuDriverGetVersion);
  COMPARE(api.get_error_name, cuGetErrorName);
  COMPARE(api.get_error_string, cuGetErrorString);
  COMPARE(api.count_devices, cuDeviceGetCount);
  COMPARE(api.get_device, cuDeviceGet);
  COMPARE(api.get_name, cuDeviceGetName);
  COMPARE(api.get_memory, cuDeviceTotalMem);
  COMPARE(api.get_attribute, cuDeviceGetAttribute);
  COMPARE(api.retain_context, cuDevicePrimaryCtxRetain);
  COMPARE(api.get_context, cuCtxGetCurrent);
  COMPARE(api.push_context, cuCtxPushCurrent);
  COMPARE(api.pop_context, cuCtxPopCurrent);
  COMPARE(api.synchronize_context, cuCtxSynchronize);
  COMPARE(api.load_module, cuModuleLoadData);
  COMPARE(api.unload_module, cuModuleUnload);
  COMPARE(api.get_function, cuModuleGetFunction);
  COMPARE(api.set_attribute, cuFuncSetAttribute);
  COMPARE(api.launch, cuLaunchKernel);
  COMPARE(api.encode_tensor_map, cuTensorMapEncodeTiled);
  COMPARE(api.fill, cuMemsetD8Async);
  COMPARE(api.upload, cuMemcpyHtoDAsync);
  COMPARE(api.allocate, cuMemAllocAsync);
  COMPARE(api.release, cuMemFreeAsync);
  COMPARE(api.allocate_on_host, cuMemHostAlloc);
  COMPARE(api.release_on_host, cuMemFreeHost);
  COMPARE(api.synchronize_stream, cuStreamSynchronize);
  COMPARE(api.get_capture_status, cuStreamIsCapturing);
  COMPARE(api.exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  expect_all_compared<DriverApi>();
}

TEST_F(Declarations, OfNvrtcsFunctions) {
  const NvrtcApi api{};
  COMPARE(api.get_version, nvrtcVersion);
  COMPARE(api.get_error_string, nvrtcGetErrorString);
  COMPARE(api.count_architectures, nvrtcGetNumSupportedArchs);
  COMPARE(api.get_architectures, nvrtcGetSupportedArchs);
  COMPARE(api.create_program, nvrtcCreateProgram);
  COMPARE(api.destroy_program, nvrtcDestroyProgram);
  COMPARE(api.compile, nvrtcCompileProgram);
  COMPARE(api.get_log_size, nvrtcGetProgramLogSize);
  COMPARE(api.get_log, nvrtcGetProgramLog);
  COMPARE(api.get_cubin_size, nvrtcGetCUBINSize);
  COMPARE(api.get_cubin, nvrtcGetCUBIN);
  expect_all_compared<NvrtcApi>();
}

// These are switches so that the compiler notices an enumerator that is left out.

std::optional<int> theirs(Status ours) {
  switch (ours) {
    case Status::success: return CUDA_SUCCESS;
    case Status::out_of_memory: return CUDA_ERROR_OUT_OF_MEMORY;
    case Status::not_initialized: return CUDA_ERROR_NOT_INITIALIZED;
    case Status::stub_library: return CUDA_ERROR_STUB_LIBRARY;
    case Status::no_device: return CUDA_ERROR_NO_DEVICE;
    case Status::system_driver_mismatch: return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
    case Status::stream_capture_implicit: return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  return {};
}

std::optional<int> theirs(DeviceAttribute ours) {
  switch (ours) {
    case DeviceAttribute::multiprocessor_count: return CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
    case DeviceAttribute::compute_capability_major:
      return CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    case DeviceAttribute::compute_capability_minor:
      return CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
    case DeviceAttribute::max_shared_memory_per_multiprocessor:
      return CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
    case DeviceAttribute::max_shared_memory_per_block_optin:
      return CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    case DeviceAttribute::memory_pools_supported: return CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
  }
  return {};
}

TEST_F(Declarations, OfConstants) {
  for (int ours = 0; ours < 10'000; ++ours) {
    EXPECT_EQ(theirs(Status{ours}).value_or(ours), ours);
    EXPECT_EQ(theirs(DeviceAttribute{ours}).value_or(ours), ours);
  }
  EXPECT_EQ(FunctionAttribute::max_dynamic_shared_size_bytes,
            FunctionAttribute{CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES});
  EXPECT_EQ(CaptureStatus::none, CaptureStatus{CU_STREAM_CAPTURE_STATUS_NONE});
  EXPECT_EQ(CaptureMode::relaxed, CaptureMode{CU_STREAM_CAPTURE_MODE_RELAXED});
  EXPECT_EQ(MapType::float16, MapType{CU_TENSOR_MAP_DATA_TYPE_FLOAT16});
  EXPECT_EQ(MapType::bfloat16, MapType{CU_TENSOR_MAP_DATA_TYPE_BFLOAT16});
  EXPECT_EQ(MapInterleave::none, MapInterleave{CU_TENSOR_MAP_INTERLEAVE_NONE});
  EXPECT_EQ(MapSwizzle::of_128_bytes, MapSwizzle{CU_TENSOR_MAP_SWIZZLE_128B});
  EXPECT_EQ(MapPromotion::of_128_bytes, MapPromotion{CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
  EXPECT_EQ(MapFill::zeros, MapFill{CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE});
  EXPECT_EQ(sizeof(gpu::TensorMap), sizeof(CUtensorMap));
  EXPECT_EQ(host_memory_portable, CU_MEMHOSTALLOC_PORTABLE);
  EXPECT_EQ(host_memory_mapped, CU_MEMHOSTALLOC_DEVICEMAP);
  EXPECT_EQ(NvrtcStatus::success, NvrtcStatus{NVRTC_SUCCESS});
}

}  // namespace
}  // namespace rapt::cuda
