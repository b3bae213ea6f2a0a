#include "base/float_mode.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#include <cfenv>
#endif

namespace rapt {

#if defined(__x86_64__)

FloatMode::FloatMode(Subnormals subnormals) noexcept : saved_(_mm_getcsr()) {
  constexpr unsigned no_traps = 0x1f80;
  constexpr unsigned flush_inputs_and_results = 0x8040;
  // Raised flags are left up: a write that lowers them stalls the core, and they change no result.
  const unsigned flags = saved_ & 0x3f;
  _mm_setcsr(flags | no_traps | (subnormals == Subnormals::flush ? flush_inputs_and_results : 0));
}

FloatMode::~FloatMode() { _mm_setcsr(static_cast<unsigned>(saved_)); }

#elif defined(__aarch64__)

// Both registers keep their meaning in the low 32 bits, so one word saves the pair.
FloatMode::FloatMode(Subnormals subnormals) noexcept {
  constexpr std::uint64_t flush_to_zero = 1U << 24;
  const std::uint64_t wanted = subnormals == Subnormals::flush ? flush_to_zero : 0;
  std::uint64_t control = 0;
  std::uint64_t status = 0;
  asm volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(control), "=r"(status));
  asm volatile("msr fpcr, %0" : : "r"(wanted) : "memory");
  saved_ = control | status << 32;
}

FloatMode::~FloatMode() {
  asm volatile("msr fpcr, %0\n\tmsr fpsr, %1"
               :
               : "r"(saved_ & 0xffffffff), "r"(saved_ >> 32)
               : "memory");
}

#else

// Standard C++ can set only the rounding.
FloatMode::FloatMode(Subnormals /*subnormals*/) noexcept : saved_(std::fegetround()) {
  std::fesetround(FE_TONEAREST);
}

FloatMode::~FloatMode() { std::fesetround(static_cast<int>(saved_)); }

#endif

}  // namespace rapt
