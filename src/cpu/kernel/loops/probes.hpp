// Loops that run at the machine's limits, for the benchmark to measure kernels against.
#pragma once

#include "cpu/kernel/products/register_tile.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Runs `steps` rounds of independent multiply-adds on registers, and returns the FLOPs done.
/// `Operand` is Vec, or Words for pairs of bfloat16.
template <class Operand>
double burn_flops(Index steps) {
  // Volatile operands and results keep the compiler from working any of this out.
  volatile Real seed = 0;
  const auto factor = Operand(splat(seed));
  RegisterTile<register_vectors> tile;
  tile.for_each([&](int /*row*/, int /*v*/, Vec& sum) { sum = splat(seed); });
  for (Index step = 0; step < steps; ++step) {
    tile.for_each(
        [=](int /*row*/, int /*v*/, Vec& sum) { sum = multiply_add(factor, factor, sum); });
  }
  Vec total{};
  tile.for_each([&](int /*row*/, int /*v*/, Vec sum) { total += sum; });
  seed = any(total != 0) ? 1 : 0;
  constexpr double products = std::is_same_v<Operand, Vec> ? 1 : 2;
  return 2 * products * register_rows * strip_rows * static_cast<double>(steps);
}

/// Reads every byte, in some streams side by side. Which count fills the memory's pipeline depends
/// on the processor. The address and the size are multiples of 4,096, and `streams` divides 8.
inline bool read_memory(const std::byte* memory, std::size_t bytes, int streams) {
  constexpr int per_step = 8;
  const std::size_t length = bytes / sizeof(Bits) / streams;
  const Bits* from[per_step];
  const int each = per_step / streams;
  unrolled<per_step>([&](int n) {
    from[n] = reinterpret_cast<const Bits*>(memory) + n / each * length + n % each;
  });
  Bits seen{};
  for (std::size_t i = 0; i < length; i += each) {
    unrolled<per_step>([&](int n) { seen |= from[n][i]; });
  }
  return any(seen != 0);
}

}  // namespace rapt::cpu::RAPT_ISA
