#include "support/allocations.hpp"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace {

constinit std::atomic<std::int64_t> allocations = 0;
constinit std::atomic<std::int64_t> live = 0;
constinit thread_local std::int64_t* successes_left = nullptr;
constinit thread_local bool shortage_lasts = false;

constexpr std::align_val_t usual{alignof(std::max_align_t)};

/// A stronger order would tie all threads together, and so hide their races from TSan.
void add(std::atomic<std::int64_t>& count, int more) noexcept {
  count.fetch_add(more, std::memory_order_relaxed);
}

void* allocate(std::size_t bytes, std::align_val_t alignment) noexcept {
  add(allocations, 1);
  const std::int64_t left = successes_left == nullptr ? 1 : (*successes_left)--;
  if (left == 0 || (left < 0 && shortage_lasts)) return nullptr;
  void* memory = nullptr;
  const auto boundary = static_cast<std::size_t>(std::max(alignment, usual));
  if (posix_memalign(&memory, boundary, std::max<std::size_t>(bytes, 1)) != 0) return nullptr;
  add(live, 1);
  return memory;
}

void release(void* memory) noexcept {
  if (memory != nullptr) add(live, -1);
  std::free(memory);
}

void* allocate_or_throw(std::size_t bytes, std::align_val_t alignment) {
  if (void* memory = allocate(bytes, alignment)) return memory;
  throw std::bad_alloc();
}

using Alignment = std::align_val_t;
using Nothrow = const std::nothrow_t&;

}  // namespace

// Every form is replaced, as a sanitizer's own would not pair with these.
void* operator new(std::size_t n) { return allocate_or_throw(n, usual); }
void* operator new[](std::size_t n) { return allocate_or_throw(n, usual); }
void* operator new(std::size_t n, Alignment to) { return allocate_or_throw(n, to); }
void* operator new[](std::size_t n, Alignment to) { return allocate_or_throw(n, to); }
void* operator new(std::size_t n, Nothrow) noexcept { return allocate(n, usual); }
void* operator new[](std::size_t n, Nothrow) noexcept { return allocate(n, usual); }
void* operator new(std::size_t n, Alignment to, Nothrow) noexcept { return allocate(n, to); }
void* operator new[](std::size_t n, Alignment to, Nothrow) noexcept { return allocate(n, to); }

void operator delete(void* p) noexcept { release(p); }
void operator delete[](void* p) noexcept { release(p); }
void operator delete(void* p, std::size_t) noexcept { release(p); }
void operator delete[](void* p, std::size_t) noexcept { release(p); }
void operator delete(void* p, Alignment) noexcept { release(p); }
void operator delete[](void* p, Alignment) noexcept { release(p); }
void operator delete(void* p, std::size_t, Alignment) noexcept { release(p); }
void operator delete[](void* p, std::size_t, Alignment) noexcept { release(p); }
void operator delete(void* p, Nothrow) noexcept { release(p); }
void operator delete[](void* p, Nothrow) noexcept { release(p); }
void operator delete(void* p, Alignment, Nothrow) noexcept { release(p); }
void operator delete[](void* p, Alignment, Nothrow) noexcept { release(p); }

namespace rapt::test {

std::int64_t allocations_in(FunctionRef<void()> body) {
  const std::int64_t before = allocations;
  body();
  return allocations - before;
}

std::int64_t live_allocations() { return live; }

FailingAllocation::FailingAllocation(std::int64_t successes, Shortage shortage)
    : successes_(successes) {
  shortage_lasts = shortage == Shortage::lasting;
  successes_left = &successes_;
}

FailingAllocation::~FailingAllocation() { successes_left = nullptr; }

}  // namespace rapt::test
