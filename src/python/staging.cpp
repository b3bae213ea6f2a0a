#include "python/staging.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>

namespace rapt::python {
namespace {

constexpr std::size_t buffer_bytes = std::size_t{8} << 20;

}  // namespace

struct Staging::Buffer {
  std::array<std::byte, buffer_bytes> bytes;
  /// The host sets this when the buffer is full, and the stream clears it after the last copy.
  std::atomic<bool> is_in_flight;
};

Staging& Staging::of(int gpu) {
  // The buffers are never freed, since copies from them may still be queued at exit.
  static auto* const all = new std::map<int, Staging>();
  return all->try_emplace(gpu, cuda::Gpu::at(gpu)).first->second;
}

Staging::Staging(cuda::Gpu& gpu) : gpu_(gpu), memory_(gpu.mapped_memory(2 * sizeof(Buffer))) {}

Staging::Buffer& Staging::current() const {
  return reinterpret_cast<Buffer*>(memory_.get())[turn_];
}

void Staging::upload(std::byte* to, const std::byte* from, std::size_t bytes) {
  for (std::size_t sent = 0; sent < bytes;) {
    Buffer& buffer = current();
    if (buffer.is_in_flight) gpu_.wait_for(nullptr);
    const std::size_t piece = std::min(bytes - sent, buffer_bytes - used_bytes_);
    std::byte* const staged = buffer.bytes.data() + used_bytes_;
    std::memcpy(staged, from + sent, piece);
    gpu_.upload(to + sent, staged, piece, nullptr);
    sent += piece;
    used_bytes_ += piece;
    if (used_bytes_ == buffer_bytes) {
      turn_ = 1 - turn_;
      used_bytes_ = 0;
      buffer.is_in_flight = true;
      gpu_.fill_with_zeros(&buffer.is_in_flight, sizeof(buffer.is_in_flight), nullptr);
    }
  }
}

}  // namespace rapt::python
