// The tile instructions of AMX: eight registers, each of 16 lines of 64 bytes.
//
// They are written in assembly language, so the object needs no flag that would let the compiler
// use them elsewhere. GCC 12's intrinsics also hide their reads of memory from the optimiser.
#pragma once

#include <cstdint>

namespace rapt::cpu::avx512::amx {

/// While it lives, this thread's registers all have the full size, and the calls below may be made.
/// A host may configure its threads once for good, so it gets its own configuration back.
class Configured {
 public:
  Configured() {
    static constexpr Configuration full{
        1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("sttilecfg %0" : "=m"(before_));
    asm volatile("ldtilecfg %0" ::"m"(full));
  }
  Configured(const Configured&) = delete;
  Configured& operator=(const Configured&) = delete;

  /// Released registers spare the system from saving them at each switch of threads.
  ~Configured() {
    if (before_.palette == 0) {
      asm volatile("tilerelease");
    } else {
      asm volatile("ldtilecfg %0" ::"m"(before_));
    }
  }

 private:
  struct alignas(64) Configuration {
    std::uint8_t palette;  ///< 0 for none.
    std::uint8_t reserved[15];
    std::uint16_t line_bytes[16];
    std::uint8_t lines[16];
  };

  Configuration before_;
};

template <int tile>
void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(tile));
}

template <int tile>
void load(const void* from, std::int64_t stride_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride_bytes), "i"(tile)
               : "memory");
}

template <int tile>
void store(void* to, std::int64_t stride_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride_bytes), "i"(tile) : "memory");
}

/// c[m][n] += Σ_k a[m][k] · b[k][n], where a and b hold pairs of bfloat16 and c holds floats.
template <int c, int a, int b>
void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(c), "i"(a), "i"(b));
}

}  // namespace rapt::cpu::avx512::amx
