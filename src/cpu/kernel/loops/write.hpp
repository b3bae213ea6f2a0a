// Converts a token for a cache. Each step rounds as IEEE 754 says, and NaN has one form, so a cache
// holds the same bits whichever instruction set wrote it.
#pragma once

#include "cpu/kernel/simd/convert.hpp"
#include "cpu/kernel/simd/transpose.hpp"
#include "cpu/kernels.hpp"
#include "portable/token_scale.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr Real not_a_number = static_cast<Real>(__builtin_nan(""));

/// A write mixes any two types, and runs in float64 if that is one of them.
template <class Byte, class Body>
[[gnu::always_inline]] inline void with_any_access(const BasicSlice<Byte>& slice,
                                                   const Body& body) {
  const Index stride = slice.column_stride;
  if constexpr (!std::is_const_v<Byte>) {
    if (slice.dtype == DType::i8) return with_access_as<DType::i8, true>(stride, body);
    if (slice.dtype == DType::f8_e4m3) return with_access_as<DType::f8_e4m3, true>(stride, body);
  }
  switch (slice.dtype) {
    case DType::f16: return with_access_as<DType::f16, true>(stride, body);
    case DType::bf16: return with_access_as<DType::bf16, true>(stride, body);
    case DType::f32: return with_access_as<DType::f32, true>(stride, body);
    default: return with_access_as<real_type, true>(stride, body);
  }
}

/// Calls visit(v, width, address) for each vector of a row's channels.
template <class Access, class Byte, class Visit>
[[gnu::always_inline]] inline void for_each_vector(Access access, Byte* row, int channels,
                                                   const Visit& visit) {
  const int whole = channels / lanes;
  const Index step = lanes * access.column_stride;
  for (int v = 0; v < whole; ++v) visit(v, lanes, row + v * step);
  if (channels % lanes != 0) visit(whole, channels % lanes, row + whole * step);
}

/// The bits of magnitudes are in their order, with NaN the highest.
class Largest {
 public:
  void add(Vec x) { bits_ = bits_ > Bits(abs(x)) ? bits_ : Bits(abs(x)); }

  template <int block = lanes / 2>
  [[gnu::always_inline]] Real of_all_lanes() {
    Vec even = Vec(bits_);
    Vec odd = even;
    swap_blocks<block>(even, odd, std::make_integer_sequence<int, lanes>{});
    bits_ = Bits(even) > Bits(odd) ? Bits(even) : Bits(odd);
    if constexpr (block > 1) return of_all_lanes<block / 2>();
    return Vec(bits_)[0];
  }

 private:
  Bits bits_{};
};

inline double largest_in(const Slice& token, Index heads, int channels) {
  Largest largest;
  with_any_access(token, [&](const auto access) {
    for (Index head = 0; head < heads; ++head) {
      for_each_vector(access, token.at(head), channels, [&](int, int width, const std::byte* at) {
        largest.add(access.load(at, width));
      });
    }
  });
  return largest.of_all_lanes();
}

/// One head of a token, on its way from one type to another.
class HeadRow {
 public:
  explicit HeadRow(int channels) : channels_(channels) {}

  /// Returns the largest magnitude, which is NaN if a number is.
  Real load(const Slice& from, Index head) {
    Largest largest;
    with_any_access(from, [&](const auto access) {
      for_each_vector(access, from.at(head), channels_, [&](int v, int width, const std::byte* at) {
        largest.add(vectors_[v] = access.load(at, width));
      });
    });
    return largest.of_all_lanes();
  }

  /// Drops NaN's payload, and returns the largest finite magnitude. float8 has no infinity, and
  /// would saturate, so it gets NaN for one.
  [[gnu::noinline]] Real settle_non_finite(DType stored) {
    Largest largest;
    for (int v = 0; v < ceil_div(channels_, lanes); ++v) {
      Vec& x = vectors_[v];
      largest.add(is_finite(x) ? x : Vec{});
      const Bits sign = Bits(x) ^ Bits(abs(x));
      x = abs(x) <= infinity ? x : Vec(Bits(splat(not_a_number)) | sign);
      if (stored == DType::f8_e4m3) x = is_finite(x) ? x : splat(not_a_number);
    }
    return largest.of_all_lanes();
  }

  void divide(Real scale) {
    for (int v = 0; v < ceil_div(channels_, lanes); ++v) vectors_[v] /= scale;
  }

  void store(const MutableSlice& to, Index head) const {
    with_any_access(to, [&](const auto access) {
      for_each_vector(access, to.at(head), channels_, [&](int v, int width, std::byte* at) {
        access.store(at, vectors_[v], width);
      });
    });
  }

 private:
  int channels_;
  Vec vectors_[max_head_size / lanes];
};

inline void write_token(const TokenWrite& write) {
  HeadRow row(write.channels);
  for (Index head = 0; head < write.heads; ++head) {
    Real largest = row.load(write.from, head);
    if (largest * 0 != 0) largest = row.settle_non_finite(write.to.dtype);
    if (write.token_scales) {
      const float scale = token_scale(largest, write.to.dtype);
      __builtin_memcpy(write.token_scales.at(head), &scale, sizeof scale);
      row.divide(scale);
    } else if (write.head_scales != nullptr) {
      row.divide(static_cast<Real>(write.head_scales[head]));
    }
    row.store(write.to, head);
  }
}

}  // namespace rapt::cpu::RAPT_ISA
