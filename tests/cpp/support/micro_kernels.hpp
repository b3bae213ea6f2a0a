// The micro-kernels of one instruction set, behind plain functions. As with the library's own
// table, no inline code crosses this boundary.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/sequence.hpp"
#include "expr/op.hpp"

namespace rapt::test {

/// Numbers cross as doubles, and are rounded to the instruction set's own type.
struct MicroKernels {
  const char* name;
  int lanes;
  bool is_single;

  /// These work in place on `lanes` numbers, or on a square of them.
  void (*exp)(double* numbers);
  void (*tanh)(double* numbers);
  void (*transpose)(double* square);

  /// What a score function calls. Only float32 has it. `b` is an exponent.
  void (*estimate)(expr::Op op, double* numbers, const double* b);

  /// These move the first `count` of `lanes` numbers from or to one row.
  void (*load)(const Slice& row, int count, double* numbers);
  void (*store)(const MutableSlice& row, int count, const double* numbers);

  std::uint64_t (*nonzero_bytes)(const unsigned char* bytes);
};

// clang-format off
namespace generic   { extern const MicroKernels micro_kernels; }
namespace generic64 { extern const MicroKernels micro_kernels; }
namespace avx2      { extern const MicroKernels micro_kernels; }
namespace avx2_64   { extern const MicroKernels micro_kernels; }
namespace avx512    { extern const MicroKernels micro_kernels; }
namespace avx512_64 { extern const MicroKernels micro_kernels; }
namespace neon      { extern const MicroKernels micro_kernels; }
// clang-format on

}  // namespace rapt::test
