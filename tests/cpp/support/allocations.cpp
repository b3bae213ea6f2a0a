#include "support/allocations.hpp"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>

namespace {

constinit std::atomic<std::int64_t> allocations = 0;
constinit thread_local std::int64_t* successes_left = nullptr;

constexpr std::align_val_t usual{alignof(std::max_align_t)};

void* allocate(std::size_t bytes, std::align_val_t alignment) noexcept {
  ++allocations;
  if (successes_left != nullptr && (*successes_left)-- == 0) return nullptr;
  void* memory = nullptr;
  const auto boundary = static_cast<std::size_t>(std::max(alignment, usual));
  return posix_memalign(&memory, boundary, std::max<std::size_t>(bytes, 1)) == 0 ? memory : nullptr;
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

void operator delete(void* p) noexcept { std::free(p); }
void operator delete[](void* p) noexcept { std::free(p); }
void operator delete(void* p, std::size_t) noexcept { std::free(p); }
void operator delete[](void* p, std::size_t) noexcept { std::free(p); }
void operator delete(void* p, Alignment) noexcept { std::free(p); }
void operator delete[](void* p, Alignment) noexcept { std::free(p); }
void operator delete(void* p, std::size_t, Alignment) noexcept { std::free(p); }
void operator delete[](void* p, std::size_t, Alignment) noexcept { std::free(p); }
void operator delete(void* p, Nothrow) noexcept { std::free(p); }
void operator delete[](void* p, Nothrow) noexcept { std::free(p); }
void operator delete(void* p, Alignment, Nothrow) noexcept { std::free(p); }
void operator delete[](void* p, Alignment, Nothrow) noexcept { std::free(p); }

namespace rapt::test {

std::int64_t allocations_in(FunctionRef<void()> body) {
  const std::int64_t before = allocations;
  body();
  return allocations - before;
}

FailingAllocation::FailingAllocation(std::int64_t successes) : successes_(successes) {
  successes_left = &successes_;
}

FailingAllocation::~FailingAllocation() { successes_left = nullptr; }

}  // namespace rapt::test
