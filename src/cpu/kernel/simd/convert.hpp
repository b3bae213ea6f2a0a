// Moves one vector between an array of any float type and registers.
#pragma once

#include "core/sequence.hpp"
#include "cpu/kernel/simd/vector.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr DType real_type = is_single ? DType::f32 : DType::f64;

/// A finite float64 stays finite, so that a bias of its lowest value is still a number.
inline Real to_real(double x) {
  constexpr double most = is_single ? __FLT_MAX__ : __DBL_MAX__;
  return static_cast<Real>(x * 0 == 0 ? max(-most, min(x, most)) : x);
}

/// How `lanes` elements of one type are stored, and how they become Reals and back.
template <DType dtype>
struct Format {
  using Stored = Vector<std::conditional_t<dtype == DType::f64, double, float>, lanes>;

  static Vec decode(const Stored& x) {
    if constexpr (sizeof(Stored) <= sizeof(Vec)) return __builtin_convertvector(x, Vec);
    Vec narrow{};
    for (int lane = 0; lane < lanes; ++lane) narrow[lane] = to_real(x[lane]);
    return narrow;
  }
  static void encode(Stored& to, Vec x) { to = __builtin_convertvector(x, Stored); }
};

template <>
struct Format<DType::f16> {
  using Stored = Halves;

  static Vec decode(const Halves& x) { return __builtin_convertvector(from_float16(x), Vec); }
  static void encode(Halves& to, Vec x) { to = to_float16(__builtin_convertvector(x, Floats)); }
};

template <>
struct Format<DType::bf16> {
  using Stored = Halves;

  static Vec decode(const Halves& x) { return __builtin_convertvector(from_bfloat16(x), Vec); }
  static void encode(Halves& to, Vec x) {
    const auto bits = Words(__builtin_convertvector(x, Floats));
    const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const auto is_nan = (bits & 0x7fffffff) > 0x7f800000;
    to = __builtin_convertvector(is_nan ? Words{} + 0x7fc0 : rounded, Halves);
  }
};

/// The 8-bit types saturate.
template <>
struct Format<DType::i8> {
  using Stored = Bytes;

  static Vec decode(const Bytes& x) { return __builtin_convertvector(widen_signed(x), Vec); }

  /// Floats near 1.5 · 2^23 are whole, so the addition rounds, and leaves the integer's low bits.
  static void encode(Bytes& to, Vec x) {
    const Vec within = -greater_of(splat(-127), -greater_of(splat(-128), x));
    to = low_bytes(Words(__builtin_convertvector(within, Floats) + 0x1.8p23F));
  }
};

template <>
struct Format<DType::f8_e4m3> {
  using Stored = Bytes;

  /// The bias of a float16's exponent is 8 more, so the same bits there mean this much less.
  static constexpr Real half_factor = 256;

  /// Places the bits of sign-extended bytes in float16s. Subnormals stay subnormal.
  template <class H>
  static H to_halves(H extended) {
    // The spare bit holds the sign, unless adding 1 carries into it, as it does only from a NaN.
    const H bits = extended << 7;
    return bits ^ ((bits + 0x80) & 0x4000);
  }

  static Vec decode(const Bytes& x) {
    return Format<DType::f16>::decode(to_halves(extend_sign(x))) * half_factor;
  }

  static void encode(Bytes& to, Vec x) {
    const Floats size = __builtin_convertvector(-greater_of(splat(-448), -abs(x)), Floats);
    const auto bits = Words(size);
    const Words normal = (bits - ((127 - 7) << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    // Floats near 2^14 are 2^-9 apart, as float8's subnormals are, so the addition rounds to those.
    const Words finite = size < 0x1p-6F ? Words(size + 0x1p14F) : normal;
    const Words sign = Words(__builtin_convertvector(x, Floats)) >> 24 & 0x80;
    to = low_bytes((size <= 448 ? finite : Words{} + 0x7f) | sign);
  }
};

/// Reads and writes up to `lanes` columns of a row. The loops that use it are built once for each
/// type, and apart for adjacent columns, so that they test neither.
template <DType dtype, bool adjacent>
struct RowAccess {
  using Stored = typename Format<dtype>::Stored;
  static constexpr int element_bytes = sizeof(Stored) / lanes;

  Index column_stride;

  /// The lanes past `count` are zero.
  [[gnu::always_inline]] Vec load(const std::byte* from, int count) const {
    Stored x{};
    if constexpr (!adjacent) {
      for (int i = 0; i < count; ++i) {
        __builtin_memcpy(bytes_of(x) + i * element_bytes, from + i * column_stride, element_bytes);
      }
    } else if (count == lanes) {
      __builtin_memcpy(&x, from, sizeof x);
    } else {
      load_first(x, from, count);
    }
    return Format<dtype>::decode(x);
  }

  [[gnu::always_inline]] void store(std::byte* to, Vec values, int count) const {
    Stored x;
    Format<dtype>::encode(x, values);
    if constexpr (!adjacent) {
      for (int i = 0; i < count; ++i) {
        __builtin_memcpy(to + i * column_stride, bytes_of(x) + i * element_bytes, element_bytes);
      }
    } else if (count == lanes) {
      __builtin_memcpy(to, &x, sizeof x);
    } else {
      store_first(to, x, count);
    }
  }

  /// What would be loaded after `values` were stored.
  static Vec rounded(Vec values) {
    Stored x;
    Format<dtype>::encode(x, values);
    return Format<dtype>::decode(x);
  }

 private:
  static std::byte* bytes_of(Stored& x) { return reinterpret_cast<std::byte*>(&x); }
};

/// In attention only a bias or an output mixes float64 with another type, which is too rare for a
/// fast path.
template <DType dtype, bool is_common = (dtype == DType::f64) != is_single, class Body>
[[gnu::always_inline]] inline void with_access_as(Index column_stride, const Body& body) {
  if constexpr (is_common) {
    constexpr RowAccess<dtype, true> adjacent{RowAccess<dtype, true>::element_bytes};
    if (column_stride == adjacent.column_stride) return body(adjacent);
  }
  body(RowAccess<dtype, false>{column_stride});
}

/// Calls `body` with the RowAccess that suits `slice`.
template <class Byte, class Body>
[[gnu::always_inline]] inline void with_access(const BasicSlice<Byte>& slice, const Body& body) {
  switch (slice.dtype) {
    case DType::f16: return with_access_as<DType::f16>(slice.column_stride, body);
    case DType::bf16: return with_access_as<DType::bf16>(slice.column_stride, body);
    case DType::f32: return with_access_as<DType::f32>(slice.column_stride, body);
    default: return with_access_as<DType::f64>(slice.column_stride, body);
  }
}

}  // namespace rapt::cpu::RAPT_ISA
