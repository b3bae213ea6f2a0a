#include "stand_in/answer.hpp"

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>
#include <new>

namespace rapt::stand_in {
namespace {

constinit std::mutex lock;
constinit std::array<std::atomic<std::int64_t>, static_cast<int>(Event::allocation) + 1> counts{};

constinit thread_local int pauses = 0;
constinit thread_local CUresult latest_status = CUDA_SUCCESS;
constinit thread_local std::array<char, 1024> latest_reason{};

CUresult refuse(CUresult status, const char* reason) {
  std::snprintf(latest_reason.data(), latest_reason.size(), "%s", reason);
  return latest_status = status;
}

const char* name_of(CUresult status) {
#define RAPT_NAME(name) \
  case name: return #name
  switch (status) {
    RAPT_NAME(CUDA_SUCCESS);
    RAPT_NAME(CUDA_ERROR_ILLEGAL_STATE);
    RAPT_NAME(CUDA_ERROR_INVALID_CONTEXT);
    RAPT_NAME(CUDA_ERROR_INVALID_DEVICE);
    RAPT_NAME(CUDA_ERROR_INVALID_HANDLE);
    RAPT_NAME(CUDA_ERROR_INVALID_IMAGE);
    RAPT_NAME(CUDA_ERROR_INVALID_VALUE);
    RAPT_NAME(CUDA_ERROR_LAUNCH_FAILED);
    RAPT_NAME(CUDA_ERROR_NOT_FOUND);
    RAPT_NAME(CUDA_ERROR_NOT_INITIALIZED);
    RAPT_NAME(CUDA_ERROR_NOT_SUPPORTED);
    RAPT_NAME(CUDA_ERROR_NO_BINARY_FOR_GPU);
    RAPT_NAME(CUDA_ERROR_NO_DEVICE);
    RAPT_NAME(CUDA_ERROR_OUT_OF_MEMORY);
    RAPT_NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    RAPT_NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    RAPT_NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    RAPT_NAME(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    RAPT_NAME(CUDA_ERROR_UNKNOWN);
    default: return nullptr;
  }
#undef RAPT_NAME
}

}  // namespace

CUresult answer(const std::function<void()>& body) noexcept {
  try {
    const std::scoped_lock held(lock);
    body();
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    return refuse(refusal.status, refusal.what());
  } catch (const std::bad_alloc&) {
    return refuse(CUDA_ERROR_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return refuse(CUDA_ERROR_UNKNOWN, error.what());
  }
}

void count(Event event) {
  if (pauses == 0) ++counts[static_cast<int>(event)];
}

}  // namespace rapt::stand_in

using namespace rapt::stand_in;

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = name_of(status);
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult status, const char** words) {
  const CUresult result = cuGetErrorName(status, words);
  if (status != CUDA_SUCCESS && status == latest_status) *words = latest_reason.data();
  return result;
}

std::int64_t rapt_stand_in_count(Event event) { return counts[static_cast<int>(event)]; }
void rapt_stand_in_pause_counts(int change) { pauses += change; }
