// Built once for each instruction set.
#include "support/micro_kernels.hpp"

#include "cpu/kernel/score/arithmetic.hpp"
#include "cpu/kernel/simd/transpose.hpp"

#define RAPT_QUOTE(word) #word
#define RAPT_NAME_OF(macro) RAPT_QUOTE(macro)

namespace rapt::test::RAPT_ISA {
namespace {

namespace isa = cpu::RAPT_ISA;
using isa::lanes;
using isa::Vec;

Vec gather(const double* numbers) {
  Vec x{};
  for (int lane = 0; lane < lanes; ++lane) x[lane] = static_cast<isa::Real>(numbers[lane]);
  return x;
}

void scatter(Vec x, double* numbers) {
  for (int lane = 0; lane < lanes; ++lane) numbers[lane] = x[lane];
}

void exp(double* numbers) { scatter(isa::exp(gather(numbers)), numbers); }
void tanh(double* numbers) { scatter(isa::tanh(gather(numbers)), numbers); }

void transpose(double* square) {
  isa::transpose([=](Index row) { return gather(square + row * lanes); },
                 [=](Index row, Vec column) { scatter(column, square + row * lanes); });
}

void estimate(expr::Op op, double* numbers, const double* b) {
  Vec x = gather(numbers);
  Vec y = gather(b);
  const isa::Packs in_place{reinterpret_cast<std::byte*>(&x), 0};
  isa::estimate(op, {in_place, in_place, {reinterpret_cast<std::byte*>(&y), 0}, {}, 1});
  scatter(x, numbers);
}

/// The compiler sees this bound in the kernels, and without it warns of an overflow.
int bounded(int count) { return isa::min(count, lanes); }

void load(const Slice& row, int count, double* numbers) {
  isa::with_access(
      row, [&](const auto access) { scatter(access.load(row.data, bounded(count)), numbers); });
}

void store(const MutableSlice& row, int count, const double* numbers) {
  isa::with_access(
      row, [&](const auto access) { access.store(row.data, gather(numbers), bounded(count)); });
}

std::uint64_t nonzero_bytes(const unsigned char* bytes) { return isa::nonzero_bytes(bytes); }

}  // namespace

constinit const MicroKernels micro_kernels{
    .name = RAPT_NAME_OF(RAPT_ISA),
    .lanes = lanes,
    .is_single = isa::is_single,
    .exp = exp,
    .tanh = tanh,
    .transpose = transpose,
    .estimate = estimate,
    .load = load,
    .store = store,
    .nonzero_bytes = nonzero_bytes,
};

}  // namespace rapt::test::RAPT_ISA
