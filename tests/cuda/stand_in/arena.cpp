#include "stand_in/arena.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <iterator>
#include <new>

#include "stand_in/answer.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier)
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* first, std::size_t bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* first, std::size_t bytes);
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier)

namespace rapt::stand_in {
namespace {

/// On each side of an allocation, so that a stray row of a tile is not taken for a neighbour's.
constexpr std::size_t margin = std::size_t{64} << 10;

/// All that the driver promises. Allocations get no more, so that nothing relies on it.
constexpr std::size_t alignment = 256;

/// Addresses are reused only after this many bytes, so that a stale pointer finds dead memory.
constexpr std::size_t lap = std::size_t{64} << 20;

/// Tests of 64-bit offsets touch little of their arrays, and should not pay for the rest.
constexpr std::size_t most_filled = std::size_t{64} << 20;

}  // namespace

bool has_address_sanitizer() { return __asan_poison_memory_region != nullptr; }

Arena::Arena() {
  void* base =
      mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  madvise(base, capacity, MADV_NOHUGEPAGE);  // Most allocations are small, and far apart.
  base_ = static_cast<std::byte*>(base);
}

Arena::~Arena() { munmap(base_, capacity); }

std::size_t Arena::take_slot(std::size_t bytes) {
  const std::size_t size = (std::min(bytes, capacity) + alignment) / margin * margin + 3 * margin;
  for (std::size_t begin : {next_ < lap ? next_ : 0, std::size_t{0}}) {
    auto after = slots_.upper_bound(begin);
    if (after != slots_.begin()) begin = std::max(begin, std::prev(after)->second);
    for (; after != slots_.end() && after->first < begin + size; ++after) begin = after->second;
    if (begin + size > capacity) continue;
    next_ = slots_[begin] = begin + size;
    if (next_ > used_) rapt_stand_in_guard(base_ + used_, next_ - used_, true);
    used_ = std::max(used_, next_);
    return begin;
  }
  throw Refusal(CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
}

Arena::Access::Access(const Arena& arena) : arena_(arena) {
  if (mprotect(arena_.base_, arena_.used_, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
}

Arena::Access::~Access() { mprotect(arena_.base_, arena_.used_, PROT_NONE); }

Arena::Allocation::Allocation(Arena& arena, std::size_t bytes)
    : arena_(arena), bytes_(bytes), slot_(arena.take_slot(bytes)) {}

Arena::Allocation::~Allocation() {
  end_life();
  arena_.slots_.erase(slot_);
}

std::byte* Arena::Allocation::data() const { return arena_.base_ + slot_ + margin + alignment; }

void Arena::Allocation::begin_life() const {
  rapt_stand_in_guard(data(), bytes_, false);
  std::memset(data(), 0xff, std::min(bytes_, most_filled));
}

void Arena::Allocation::end_life() const {
  rapt_stand_in_guard(data(), bytes_ + alignment, true);
  madvise(arena_.base_ + slot_ + margin, alignment + bytes_, MADV_DONTNEED);
}

}  // namespace rapt::stand_in

void rapt_stand_in_guard(const void* first, std::size_t bytes, bool is_forbidden) {
  if (!rapt::stand_in::has_address_sanitizer()) return;
  (is_forbidden ? __asan_poison_memory_region : __asan_unpoison_memory_region)(first, bytes);
}
