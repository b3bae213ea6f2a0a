// Converts a token for a cache. Each step rounds as IEEE 754 says, and NaN has one form, so a cache
// holds the same bits whichever instruction set wrote it.
#pragma once

#include "cpu/kernel/loops/arena.hpp"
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

/// Calls visit(access, address, width) for each vector of some heads of a token, in order.
template <class Byte, class Visit>
[[gnu::always_inline]] inline void for_each_vector(const BasicSlice<Byte> token, Range heads,
                                                   int channels, const Visit& visit) {
  with_any_access(token, [&](const auto access) __attribute__((always_inline)) {
    const Index step = lanes * access.column_stride;
    for (Index head = heads.begin; head < heads.end; ++head) {
      Byte* at = token.at(head);
      int left = channels;
      for (; left >= lanes; left -= lanes, at += step) visit(access, at, lanes);
      if (left != 0) visit(access, at, left);
    }
  });
}

/// The bits of magnitudes are in their order, with NaN the highest.
class Largest {
 public:
  void add(Vec x) { bits_ = bits_ > Bits(abs(x)) ? bits_ : Bits(abs(x)); }

  template <int block = lanes / 2>
  [[gnu::always_inline]] Real of_all_lanes() {
    Vec even = Vec(bits_);
    Vec odd = even;
    swap_blocks<block>(even, odd);
    bits_ = Bits(even) > Bits(odd) ? Bits(even) : Bits(odd);
    if constexpr (block > 1) return of_all_lanes<block / 2>();
    return Vec(bits_)[0];
  }

 private:
  Bits bits_{};
};

inline double largest_in(const Slice& token, Index heads, int channels) {
  Largest largest;
  for_each_vector(token, {0, heads}, channels, [&](auto access, const std::byte* at, int width) {
    largest.add(access.load(at, width));
  });
  return largest.of_all_lanes();
}

/// Some heads of a token, on their way from one type to another.
class TokenBuffer {
 public:
  explicit TokenBuffer(int channels) : channels_(channels), length_(ceil_div(channels, lanes)) {}

  int most_heads() const { return capacity / length_; }

  [[gnu::noinline]] void load(const Slice& from, Range heads, DType stored) {
    Vec* next = vectors_;
    Bits faults{};
    for_each_vector(from, heads, channels_, [&](auto access, const std::byte* at, int width) {
      const Vec x = *next++ = access.load(at, width);
      faults |= Bits(x * 0);
    });
    if (!any(Vec(faults) != 0)) return;
    // NaN loses its payload. float8 has no infinity, and would saturate, so it gets NaN for one.
    for (Vec& x : Span<Vec>{vectors_, next - vectors_}) {
      const Bits sign = Bits(x) ^ Bits(abs(x));
      x = abs(x) <= infinity ? x : Vec(Bits(splat(not_a_number)) | sign);
      if (stored == DType::f8_e4m3) x = is_finite(x) ? x : splat(not_a_number);
    }
  }

  /// The largest magnitude in the nth head, but for NaN.
  Real largest(Index n) {
    Vec top{};
    for (const Vec x : row(n)) top = greater_of(abs(x), top);
    Largest largest;
    largest.add(top);
    return largest.of_all_lanes();
  }

  void divide(Index n, Real scale) {
    for (Vec& x : row(n)) x /= scale;
  }

  [[gnu::noinline]] void store(const MutableSlice& to, Range heads) const {
    const Vec* next = vectors_;
    for_each_vector(to, heads, channels_, [&](auto access, std::byte* at, int width) {
      access.store(at, *next++, width);
    });
  }

 private:
  static constexpr int capacity = max_head_size / lanes;

  Span<Vec> row(Index n) { return {vectors_ + n * length_, length_}; }

  int channels_;
  int length_;
  Vec vectors_[capacity];
};

inline void write_token(const TokenWrite& write) {
  TokenBuffer buffer(write.channels);
  for (Index first = 0; first < write.heads; first += buffer.most_heads()) {
    const Range heads{first, min(first + buffer.most_heads(), write.heads)};
    buffer.load(write.from, heads, write.to.dtype);
    if (write.token_scales) {
      const auto scale = [&](Index n) -> float& {
        return *reinterpret_cast<float*>(write.token_scales.at(first + n));
      };
      // Each scale ends a long chain of steps, so all are found before any is used.
      for (Index n = 0; n < heads.size(); ++n) {
        scale(n) = token_scale(buffer.largest(n), write.to.dtype);
      }
      for (Index n = 0; n < heads.size(); ++n) buffer.divide(n, scale(n));
    } else if (write.head_scales != nullptr) {
      for (Index n = 0; n < heads.size(); ++n) {
        buffer.divide(n, static_cast<Real>(write.head_scales[first + n]));
      }
    }
    buffer.store(write.to, heads);
  }
}

}  // namespace rapt::cpu::RAPT_ISA
