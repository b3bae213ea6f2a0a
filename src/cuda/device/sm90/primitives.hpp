// What kernels ask of Hopper, beyond utility/primitives.hpp. The tests replace this header too.
//
// TMA and wgmma reach memory through the *async proxy*. They see what a thread has stored there, or
// copied with `copy_async`, only if a proxy fence lies between the two.
#pragma once

#include "cuda/device/utility/primitives.hpp"
#include "portable/hopper.hpp"

// A wait that has not ended after half a minute never will, so it traps instead of holding the GPU.
// The upper word of the timer counts 4.3 s. `brkpt` assembles to the instruction that `trap` does,
// but ptxas holds a kernel with a `trap` to the registers that it started with.
// clang-format off
#define RAPT_BOUNDED_WAIT(attempt)                                    \
  "{ .reg .pred done, again; .reg .u32 start, time, word;"            \
  attempt "@done bra DONE;"                                           \
  "mov.u32 start, %%globaltimer_hi;"                                  \
  "AGAIN:" attempt                                                    \
  "mov.u32 time, %%globaltimer_hi; sub.u32 time, time, start;"        \
  "setp.le.and.u32 again, time, 8, !done; @again bra AGAIN;"          \
  "@!done brkpt; DONE: }"
// clang-format on

namespace rapt::gpu {

// Warpgroups, which are four warps from a multiple of four. All of a group's threads must reach the
// same call.

/// Gives back all but `count` of each thread's registers, a multiple of 8 from 24 to 256.
template <int count>
RAPT_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(count));
}

/// Waits until other warpgroups have given back enough.
template <int count>
RAPT_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(count));
}

/// True in one lane of the warp, and always the same one. Under this condition, unlike any other,
/// the compiler goes on using the warp's uniform registers.
RAPT_INLINE bool elected() {
  std::uint32_t is_elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(is_elected));
  return is_elected != 0;
}

// Named barriers, from 1 to 15, at which whole warps meet. `count` is of all the threads that take
// part.

RAPT_INLINE void sync_named(int barrier, int count) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

/// Counts this warp, and does not wait.
RAPT_INLINE void arrive_named(int barrier, int count) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

// An mbarrier is 8 aligned bytes of shared memory. Its phase ends once it has had all its arrivals
// and all the bytes that it was told to expect, and the next phase then begins.

RAPT_INLINE void init_barrier(Shared barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(barrier)), "r"(arrivals)
               : "memory");
}

/// Whoever sees the phase end also sees what this thread has done so far.
RAPT_INLINE void arrive(Shared barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(barrier)) : "memory");
}

RAPT_INLINE void expect_bytes(Shared barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address_of(barrier)), "r"(bytes)
               : "memory");
}

/// `expect_bytes`, and then `arrive`.
RAPT_INLINE void arrive_expecting(Shared barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(barrier)),
               "r"(bytes)
               : "memory");
}

/// Arrives once every `copy_async` that this thread has started has landed. Whoever sees the phase
/// end sees those copies, but not this thread's other stores.
RAPT_INLINE void arrive_after_copies(Shared barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address_of(barrier))
               : "memory");
}

/// Waits until the current phase's parity differs from `parity`. The first phase has parity 0.
RAPT_INLINE void await_phase(Shared barrier, int parity) {
  asm volatile(RAPT_BOUNDED_WAIT("mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;")
               :
               : "r"(address_of(barrier)), "r"(parity)
               : "memory");
}

// Counters in global memory, by which blocks wait for each other.

/// Waits until the counter holds `value`, and then sees all that came before it was set.
RAPT_INLINE void await_counter(const std::uint32_t* counter, std::uint32_t value) {
  asm volatile(
      RAPT_BOUNDED_WAIT("ld.acquire.gpu.global.u32 word, [%0]; setp.eq.u32 done, word, %1;")
      :
      : "l"(__cvta_generic_to_global(counter)), "r"(value)
      : "memory");
}

RAPT_INLINE void set_counter(std::uint32_t* counter, std::uint32_t value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(__cvta_generic_to_global(counter)),
               "r"(value)
               : "memory");
}

// Proxy fences.

RAPT_INLINE void fence_shared_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
RAPT_INLINE void fence_global_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// TMA, which one thread starts. Addresses and counts of bytes are multiples of 16.

/// Starts to copy the map's box at these coordinates to a multiple of 1,024, and counts the box's
/// bytes on `barrier`. Elements outside the array arrive as zeros. `map` lies in the parameter.
RAPT_INLINE void load_box(Shared to, const TensorMap& map, int channel, int head, int token,
                          int entry, Shared barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(address_of(to)),
      "l"(&map), "r"(channel), "r"(head), "r"(token), "r"(entry), "r"(address_of(barrier))
      : "memory");
}

RAPT_INLINE void load_bulk(Shared to, const void* from, int bytes, Shared barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(address_of(to)),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(address_of(barrier))
      : "memory");
}

RAPT_INLINE void store_bulk(float* to, Shared from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(to)),
               "r"(address_of(from)), "r"(bytes)
               : "memory");
}

/// Adds each number to its place, rounding to nearest. Subnormal numbers count as 0.
RAPT_INLINE void add_bulk(float* to, Shared from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(to)),
               "r"(address_of(from)), "r"(bytes)
               : "memory");
}

/// Makes one group of the bulk stores and additions that this thread has started since the last.
RAPT_INLINE void commit_bulk() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/// Waits until all of this thread's groups have read their shared memory.
RAPT_INLINE void await_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// Waits until they have also written their global memory.
RAPT_INLINE void await_bulk_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

/// The reverse of `load_matrices`.
RAPT_INLINE void store_matrices(Shared row, const std::uint32_t (&from)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address_of(row)),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

// wgmma: a warpgroup's product of a (64 x 16) and b (16 x 64 or 128). Warp w has rows 16 w to
// 16 w + 15 of the sums, and of `a` if that is in registers, laid out as in
// `multiply_add_matrices`. From a product's start to its wait, the thread must leave its registers
// alone.

/// Of an operand in shared memory. sm90/matrix.hpp builds them.
using Descriptor = std::uint64_t;

/// A thread's part of 64 columns of sums: eight blocks of eight columns.
using Sums = float (*)[4];

/// Comes before a warpgroup's first product, and between a thread's use of a register and a product
/// that takes it.
RAPT_INLINE void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Makes one group of the products that have been started since the last.
RAPT_INLINE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the last `pending` groups. Each warp waits only for its own rows.
template <int pending>
RAPT_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

/// Keeps the compiler from moving a use of this register across a fence or a wait.
RAPT_INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
RAPT_INLINE void pin(std::uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// clang-format off
#define RAPT_BLOCK(sums, n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define RAPT_SUMS(sums)                                                                \
  RAPT_BLOCK(sums, 0), RAPT_BLOCK(sums, 1), RAPT_BLOCK(sums, 2), RAPT_BLOCK(sums, 3),  \
  RAPT_BLOCK(sums, 4), RAPT_BLOCK(sums, 5), RAPT_BLOCK(sums, 6), RAPT_BLOCK(sums, 7)
#define RAPT_LOW  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "  \
                  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define RAPT_HIGH "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "  \
                  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RAPT_WGMMA(columns, operands, ...)                                                       \
  if constexpr (is_bfloat16) {                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" columns "k16.f32.bf16.bf16 " operands ";"   \
                 : __VA_ARGS__);                                                                 \
  } else {                                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" columns "k16.f32.f16.f16 " operands ";"     \
                 : __VA_ARGS__);                                                                 \
  }
// clang-format on

/// Starts low = a b, or low += a b if it `adds`. An operand's rows in shared memory run along the
/// summed axis, unless it `is_transposed`. With `high`, b has 128 columns.
template <bool is_bfloat16, bool is_transposed, bool adds>
RAPT_INLINE void start_product(Descriptor a, Descriptor b, Sums low) {
  RAPT_WGMMA("64", "{" RAPT_LOW "}, %32, %33, %34, 1, 1, %35, %35", RAPT_SUMS(low) : "l"(a), "l"(b),
             "n"(int{adds}), "n"(int{is_transposed}))
}

template <bool is_bfloat16, bool is_transposed, bool adds>
RAPT_INLINE void start_product(Descriptor a, Descriptor b, Sums low, Sums high) {
  RAPT_WGMMA("128", "{" RAPT_LOW ", " RAPT_HIGH "}, %64, %65, %66, 1, 1, %67, %67", RAPT_SUMS(low),
             RAPT_SUMS(high) : "l"(a), "l"(b), "n"(int{adds}), "n"(int{is_transposed}))
}

/// Starts low += a b, for an `a` in registers and a `b` that is transposed.
template <bool is_bfloat16>
RAPT_INLINE void start_product(const std::uint32_t (&a)[4], Descriptor b, Sums low) {
  RAPT_WGMMA("64", "{" RAPT_LOW "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1",
             RAPT_SUMS(low) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

template <bool is_bfloat16>
RAPT_INLINE void start_product(const std::uint32_t (&a)[4], Descriptor b, Sums low, Sums high) {
  RAPT_WGMMA("128", "{" RAPT_LOW ", " RAPT_HIGH "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1",
             RAPT_SUMS(low), RAPT_SUMS(high) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
}

}  // namespace rapt::gpu
