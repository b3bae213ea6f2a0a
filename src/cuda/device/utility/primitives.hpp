// All that kernels ask of the hardware. The rest of the device code is plain C++ over these names,
// so the tests run it on a host by replacing this one header.
//
// Lane 4 g + t of a warp holds these elements of the operands of `multiply_add_matrices`, two
// 16-bit numbers to a word, the lower index in the lower half:
//
//   a (16 x 16)   a[0]: row g, columns 2t and 2t + 1   a[1]: row g + 8   a[2], a[3]: columns + 8
//   b (16 x 8)    b0: rows 2t and 2t + 1, column g     b1: rows + 8
//   c (16 x 8)    c[0], c[1]: row g, columns 2t and 2t + 1               c[2], c[3]: row g + 8
#pragma once

#include <cstdint>

#define RAPT_INLINE __forceinline__
#define RAPT_OUTLINE __noinline__
#define RAPT_UNROLLED _Pragma("unroll")
#define RAPT_ROLLED _Pragma("unroll 1")

/// Begins a kernel of `threads` threads, of which `blocks` blocks should fit on a multiprocessor.
/// The kernel's body finds its one parameter as `call`.
#define RAPT_KERNEL(name, threads, blocks, Call)   \
  extern "C" __global__ __launch_bounds__(threads, \
                                          blocks) void name(const __grid_constant__ Call call)

namespace rapt::gpu {

// Threads. Every lane of the warp, or thread of the block, must reach the same call.

inline constexpr std::uint32_t whole_warp = 0xffffffff;

/// The remainder changes nothing. It tells the compiler that quotients of this are shifts.
RAPT_INLINE int thread_index() { return static_cast<int>(threadIdx.x % 1024); }
RAPT_INLINE std::uint32_t block_index() { return blockIdx.x; }
RAPT_INLINE void sync_block() { __syncthreads(); }
RAPT_INLINE void sync_warp() { __syncwarp(); }

/// A bit for each lane.
RAPT_INLINE std::uint32_t ballot(bool vote) { return __ballot_sync(whole_warp, vote); }

RAPT_INLINE bool any_lane(bool vote) { return __any_sync(whole_warp, vote) != 0; }

/// For numbers of 4 or 8 bytes.
template <class T>
RAPT_INLINE T from_lane(T value, int lane) {
  return __shfl_sync(whole_warp, value, lane);
}

template <class T>
RAPT_INLINE T from_lane_xor(T value, int bits) {
  return __shfl_xor_sync(whole_warp, value, bits);
}

// Shared memory, which is reached by the number of a byte in the block's dynamic allocation.

using Shared = int;

/// The swizzle of TMA and wgmma is a function of the address, and repeats every 1,024 bytes.
extern __shared__ __align__(1024) unsigned char shared_memory[];

/// T has 4, 8 or 16 bytes, and is aligned to its size.
template <class T>
RAPT_INLINE T load_shared(Shared from) {
  return *reinterpret_cast<const T*>(shared_memory + from);
}

template <class T>
RAPT_INLINE void store_shared(Shared to, T value) {
  *reinterpret_cast<T*>(shared_memory + to) = value;
}

RAPT_INLINE std::uint32_t address_of(Shared place) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared_memory)) + place;
}

// Ampere and later.

/// Starts to copy 8 or 16 bytes, aligned to that. If they are not `present`, zeros arrive, and
/// `from` is not read.
template <int bytes>
RAPT_INLINE void copy_async(Shared to, const void* from, bool present) {
  if constexpr (bytes == 16) {
    asm volatile(
        "{ .reg .pred absent; setp.eq.s32 absent, %2, 0;"
        "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(address_of(to)),
        "l"(from), "r"(int{present})
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred absent; setp.eq.s32 absent, %2, 0;"
        "  cp.async.ca.shared.global.L2::128B [%0], [%1], 8, absent; }" ::"r"(address_of(to)),
        "l"(from), "r"(int{present})
        : "memory");
  }
}

/// Makes one group of the copies that this thread has started since the last.
RAPT_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the last `pending` of this thread's groups. Others need a barrier to see them.
template <int pending>
RAPT_INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/// Loads four 8 x 8 matrices of 16-bit numbers. Lane 8 m + r gives the place of row r of matrix m,
/// and lane 4 g + t receives columns 2t and 2t + 1 of row g of each.
RAPT_INLINE void load_matrices(std::uint32_t (&to)[4], Shared row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address_of(row))
               : "memory");
}

/// Loads as load_matrices does, but lane 4 g + t receives rows 2t and 2t + 1 of column g.
RAPT_INLINE void load_matrices_transposed(std::uint32_t (&to)[4], Shared row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address_of(row))
               : "memory");
}

/// c += a b on the tensor cores, in bfloat16 or else float16.
template <bool is_bfloat16>
RAPT_INLINE void multiply_add_matrices(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                                       std::uint32_t b1) {
  if constexpr (is_bfloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

/// Rounds two numbers to bfloat16 or else float16, to nearest and ties to even.
template <bool is_bfloat16>
RAPT_INLINE std::uint32_t pack_halves(float low, float high) {
  std::uint32_t word;
  if constexpr (is_bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// Ada and later.

/// CUDA 12.0 has the next instruction only from Hopper on.
inline constexpr bool compiles_float8_conversion =
    __CUDA_ARCH__ >= 900 || __CUDACC_VER_MAJOR__ > 12 || __CUDACC_VER_MINOR__ > 0;

/// Widens the two float8 (E4M3) numbers in the lower or the upper half of a word to float16.
RAPT_INLINE std::uint32_t widen_float8_pair(std::uint32_t bytes, int half) {
  std::uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
  std::uint32_t word;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(halves[half]));
  return word;
}

// Numbers. Kernels also call C's mathematical functions, by their overloads in the global scope.

RAPT_INLINE float float16_value(std::uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

/// Rounds to nearest, ties to even.
RAPT_INLINE std::uint16_t float16_bits(float value) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

/// a b + c, in each half of the words.
RAPT_INLINE std::uint32_t multiply_add_float16_pairs(std::uint32_t a, std::uint32_t b,
                                                     std::uint32_t c) {
  std::uint32_t word;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  return word;
}

/// Each hexadecimal digit of `picks`, from the lowest, names a byte of the result among the four of
/// `low` and then the four of `high`.
RAPT_INLINE std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high, std::uint32_t picks) {
  return __byte_perm(low, high, picks);
}

RAPT_INLINE float float_of_bits(std::uint32_t bits) { return __uint_as_float(bits); }
RAPT_INLINE std::uint32_t bits_of(float value) { return __float_as_uint(value); }
RAPT_INLINE double double_of_bits(std::int64_t bits) { return __longlong_as_double(bits); }
RAPT_INLINE std::uint64_t bits_of_double(double value) { return __double_as_longlong(value); }

/// Good to two units in the last place. Subnormal results are 0.
RAPT_INLINE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

/// Good to one unit in the last place. Subnormal numbers count as 0.
RAPT_INLINE float fast_reciprocal(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

/// A zero that the compiler cannot see through.
RAPT_INLINE int opaque_zero() { return static_cast<int>(threadIdx.y); }

/// Returns its address unchanged. The compiler keeps that whole, where it would add up its parts
/// again at each use.
RAPT_INLINE const char* settled(const char* address) {
  asm("" : "+l"(address));
  return address;
}

RAPT_INLINE std::uint32_t settled(std::uint32_t number) {
  asm("" : "+r"(number));
  return number;
}

/// Returns its number unchanged. What a rare branch makes of it stays in that branch, where the
/// compiler would compute it before the loop and keep it in registers.
RAPT_INLINE int pinned(int number) {
  asm volatile("" : "+r"(number));
  return number;
}

/// The number of the lowest set bit, of which there is one.
RAPT_INLINE int lowest_bit(std::uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }

// Global memory, beyond plain loads and stores.

RAPT_INLINE void add_atomically(float* sum, float term) { atomicAdd(sum, term); }
RAPT_INLINE void add_atomically(double* sum, double term) { atomicAdd(sum, term); }

/// Returns what the word held. The sum wraps.
RAPT_INLINE std::uint64_t add_atomically(std::uint64_t* sum, std::uint64_t term) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(sum), term);
}

/// Stores `value` if the word holds less.
RAPT_INLINE void raise_atomically(std::uint64_t* word, std::uint64_t value) {
  atomicMax(reinterpret_cast<unsigned long long*>(word), value);
}

/// Stores `value` if the word holds 0, and returns what it held.
RAPT_INLINE std::uint64_t store_if_zero(std::uint64_t* word, std::uint64_t value) {
  return atomicCAS(reinterpret_cast<unsigned long long*>(word), 0, value);
}

/// The host sees this thread's earlier stores before its later ones.
RAPT_INLINE void fence_for_host() { __threadfence_system(); }

}  // namespace rapt::gpu
