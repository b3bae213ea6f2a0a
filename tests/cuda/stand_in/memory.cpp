// Allocating, copying and filling.
#include <cstddef>
#include <cstring>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "stand_in/answer.hpp"
#include "stand_in/gpus.hpp"
#include "stand_in/streams.hpp"

namespace rapt::stand_in {
namespace {

/// Streams and graphs share it, so its address is not reused while they may bring it to life.
using Allocation = std::shared_ptr<const Arena::Allocation>;

auto& device_memory() { return lasting<std::map<const std::byte*, Allocation>>(); }
auto& mapped_memory() { return lasting<std::map<const std::byte*, std::vector<std::byte>>>(); }

std::byte* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::size_t size_of(const Allocation& allocation) { return allocation->size(); }
std::size_t size_of(const std::vector<std::byte>& allocation) { return allocation.size(); }

bool holds(const auto& allocations, const void* start, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(start);
  const auto after = allocations.upper_bound(first);
  if (after == allocations.begin()) return false;
  const auto& [base, allocation] = *std::prev(after);
  const auto offset = static_cast<std::size_t>(first - base);
  return offset <= size_of(allocation) && bytes <= size_of(allocation) - offset;
}

std::byte* checked(CUdeviceptr address, std::size_t bytes) {
  std::byte* first = pointer_to(address);
  require(holds(device_memory(), first, bytes) || holds(mapped_memory(), first, bytes),
          CUDA_ERROR_INVALID_VALUE,
          "those " + std::to_string(bytes) + " bytes are not within one allocation");
  return first;
}

Allocation allocate(std::size_t bytes) {
  return std::make_shared<const Arena::Allocation>(current_gpu().memory, bytes);
}

CUdeviceptr hand_out(const Allocation& allocation) {
  count(Event::allocation);
  device_memory()[allocation->data()] = allocation;
  return reinterpret_cast<CUdeviceptr>(allocation->data());
}

auto find_allocation(auto& allocations, const void* first) {
  const auto found = allocations.find(static_cast<const std::byte*>(first));
  require(found != allocations.end(), CUDA_ERROR_INVALID_VALUE, "no allocation begins there");
  return found;
}

void send_copy(void* to, const void* from, std::size_t bytes, CUstream stream) {
  send(stream, [=] { std::memmove(to, from, bytes); });
}

}  // namespace
}  // namespace rapt::stand_in

using namespace rapt::stand_in;

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return answer([&] {
    require_no_capture("cuMemAlloc");
    require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation needs some bytes");
    const Allocation allocation = allocate(bytes);
    const Arena::Access access(current_gpu().memory);
    allocation->begin_life();
    *address = hand_out(allocation);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return answer([&] {
    require_no_capture("cuMemFree");
    const auto found = find_allocation(device_memory(), pointer_to(address));
    wait_for_context();
    device_memory().erase(found);
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, std::size_t bytes, CUstream stream) {
  return answer([&] {
    if (!is_capturing(stream)) require_no_capture("cuMemAllocAsync on another stream");
    *address = 0;
    if (bytes == 0) return;
    const Allocation allocation = allocate(bytes);
    send(stream, [allocation] { allocation->begin_life(); });
    *address = hand_out(allocation);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return answer([&] {
    if (!is_capturing(stream)) require_no_capture("cuMemFreeAsync on another stream");
    const auto found = find_allocation(device_memory(), pointer_to(address));
    send(stream, [allocation = found->second] { allocation->end_life(); });
    device_memory().erase(found);
  });
}

CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return answer([&] {
    current_gpu();
    require_no_capture("cuMemHostAlloc");
    require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation needs some bytes");
    std::vector<std::byte> allocation(bytes, std::byte{0xff});
    std::byte* first = allocation.data();
    mapped_memory()[first] = std::move(allocation);
    *memory = first;
  });
}

CUresult cuMemFreeHost(void* memory) {
  return answer([&] {
    require_no_capture("cuMemFreeHost");
    const auto found = find_allocation(mapped_memory(), memory);
    wait_for_context();
    mapped_memory().erase(found);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t bytes, CUstream stream) {
  return answer([&] {
    send(stream, [first = checked(to, bytes), value, bytes] { std::memset(first, value, bytes); });
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  return answer([&] {
    std::byte* first = checked(to, bytes);
    if (is_capturing(stream) || holds(mapped_memory(), from, bytes)) {
      send_copy(first, from, bytes, stream);
      return;
    }
    // Pageable memory has been read by the time that the call returns. A driver may wait for the
    // stream to do that, so it counts as a wait, though no caller can rely on one.
    count(Event::synchronisation);
    send(stream, [first, staged = std::string(static_cast<const char*>(from), bytes)] {
      std::memcpy(first, staged.data(), staged.size());
    });
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return answer([&] { send_copy(to, checked(from, bytes), bytes, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return answer([&] { send_copy(checked(to, bytes), checked(from, bytes), bytes, stream); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, std::size_t bytes) {
  return answer([&] {
    wait_for(nullptr);
    const Arena::Access access(current_gpu().memory);
    std::memcpy(checked(to, bytes), from, bytes);
  });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, std::size_t bytes) {
  return answer([&] {
    wait_for(nullptr);
    const Arena::Access access(current_gpu().memory);
    std::memcpy(to, checked(from, bytes), bytes);
  });
}
