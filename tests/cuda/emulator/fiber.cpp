#include "emulator/fiber.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

// ucontext would make a system call at each switch, and take 15 times as long.
#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl rapt_switch_fiber
  .hidden rapt_switch_fiber
  .type rapt_switch_fiber, @function
rapt_switch_fiber:
  .irp register, rbp, rbx, r12, r13, r14, r15
    push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
    pop %\register
  .endr
  ret
  .popsection
)");
#else
#error "The emulator switches fibers only on x86-64."
#endif

namespace rapt::emulator {
namespace {

// The registers, the address at which to resume, and a null one that ends a backtrace.
constexpr int saved_words = 8;
constexpr int resumed_word = 6;

constexpr std::size_t guard_bytes = std::size_t{1} << 16;
constexpr std::size_t mapped_bytes = std::size_t{1} << 20;  // A sanitizer's report runs here too.

}  // namespace

Stack::Stack() {
  void* memory = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  mprotect(memory, guard_bytes, PROT_NONE);
  memory_ = static_cast<std::byte*>(memory);
}

Stack::~Stack() { munmap(memory_, mapped_bytes); }

std::byte* Stack::top() const {
  // If all stacks began at one offset, their busiest lines would share a few sets of the cache.
  const std::size_t stagger = reinterpret_cast<std::uintptr_t>(memory_) / mapped_bytes % 32 * 1152;
  return memory_ + mapped_bytes - stagger;
}

void* Stack::start(void (*body)()) {
  auto* saved = reinterpret_cast<std::uintptr_t*>(top()) - saved_words;
  std::fill_n(saved, saved_words, 0);
  saved[resumed_word] = reinterpret_cast<std::uintptr_t>(body);
  return saved;
}

}  // namespace rapt::emulator
