// The steps of a program that work lane by lane.
#pragma once

#include "cpu/kernel/score/elementary.hpp"
#include "cpu/kernel/score/registers.hpp"
#include "cpu/kernel/simd/convert.hpp"

namespace rapt::cpu::RAPT_ISA {

template <class From, class To>
void convert(const Operands& x) {
  map<From, To>(x, []<class V>(V a) {
    if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
      // NaN and what is out of range give the lowest integer.
      constexpr From limit = sizeof(To) == 4 ? 0x1p31 : 0x1p63;
      a = a > -limit && a < limit ? a : V{} - limit;
    }
    return __builtin_convertvector(a, Vector<To, sizeof(V) / sizeof(From)>);
  });
}

template <class T>
void compute_integers(Code code, const Operands& x) {
  using Unsigned = std::make_unsigned_t<T>;  // It wraps.
  constexpr Unsigned last_bit = 8 * sizeof(T) - 1;
  switch (code) {
    case Code::add: return map<Unsigned>(x, [](auto a, auto b) { return a + b; });
    case Code::subtract: return map<Unsigned>(x, [](auto a, auto b) { return a - b; });
    case Code::multiply: return map<Unsigned>(x, [](auto a, auto b) { return a * b; });
    case Code::minimum: return map<T>(x, [](auto a, auto b) { return a < b ? a : b; });
    case Code::maximum: return map<T>(x, [](auto a, auto b) { return a > b ? a : b; });
    case Code::select: return map<T>(x, [](auto a, auto b, auto c) { return (a & b) | (~a & c); });
    case Code::bit_and: return map<T>(x, [](auto a, auto b) { return a & b; });
    case Code::bit_or: return map<T>(x, [](auto a, auto b) { return a | b; });
    case Code::bit_xor: return map<T>(x, [](auto a, auto b) { return a ^ b; });
    case Code::shift_left:
      return map<Unsigned>(
          x, []<class V>(V a, V by) { return by > last_bit ? V{} : a << (by & last_bit); });
    default:
      return map<T>(x, []<class V>(V a, V by) {
        return a >> ((by & ~T{last_bit}) != 0 ? V{} + T{last_bit} : by);
      });
  }
}

/// Halves go to the even neighbour, as they do in the sum.
template <class T, class V>
V rounded(V x) {
  constexpr T whole = sizeof(T) == 4 ? 0x1p23 : 0x1p52;
  using Signs = decltype(x < 0);
  const Signs sign = Signs(x) & Signs(-V{});
  const V size = V(Signs(x) ^ sign);
  return size < whole ? V(Signs((size + whole) - whole) | sign) : x;
}

template <class T>
void compute_reals(Code code, const Operands& x) {
  switch (code) {
    case Code::add: return map<T>(x, [](auto a, auto b) { return a + b; });
    case Code::subtract: return map<T>(x, [](auto a, auto b) { return a - b; });
    case Code::multiply: return map<T>(x, [](auto a, auto b) { return a * b; });
    case Code::divide: return map<T>(x, [](auto a, auto b) { return a / b; });
    case Code::minimum:
      return map<T>(x, [](auto a, auto b) { return a <= b ? a : a > b ? b : a + b; });
    case Code::maximum:
      return map<T>(x, [](auto a, auto b) { return a >= b ? a : a < b ? b : a + b; });
    case Code::chain: return map<T>(x, [](auto a, auto b) { return a == 0 ? a : a * b; });
    case Code::round: return map<T>(x, [](auto a) { return rounded<T>(a); });
    case Code::floor:
      return map<T>(x,
                    [](auto a) { return rounded<T>(a) > a ? rounded<T>(a) - 1 : rounded<T>(a); });
    default:
      return map<T>(x, [](auto a) {
        for (std::size_t lane = 0; lane < sizeof a / sizeof(T); ++lane) {
          a[lane] = static_cast<T>(__builtin_sqrt(a[lane]));
        }
        return a;
      });
  }
}

template <class T>
void compute_as(const Step& step, const Operands& x) {
  switch (step.code) {
    case Code::convert:
      return with_type(step.result.lane, [&]<class To>() {
        if constexpr (!std::is_same_v<T, To>) convert<T, To>(x);
      });
    case Code::equal: return map<T>(x, [](auto a, auto b) { return a == b; });
    case Code::less: return map<T>(x, [](auto a, auto b) { return a < b; });
    case Code::less_equal: return map<T>(x, [](auto a, auto b) { return a <= b; });
    default:
      if constexpr (std::is_integral_v<T>) {
        compute_integers<T>(step.code, x);
      } else {
        compute_reals<T>(step.code, x);
      }
  }
}

template <DType dtype>
void round_to(const Operands& x) {
  map<float>(x, [](Floats a) {
    Halves narrow;
    Format<dtype>::encode(narrow, __builtin_convertvector(a, Vec));
    return __builtin_convertvector(Format<dtype>::decode(narrow), Floats);
  });
}

inline void estimate(expr::Op op, const Operands& x) {
  using expr::Op;
  switch (op) {
    case Op::exp: map<Real>(x, [](Vec a) { return elementary::exp(a); }); break;
    case Op::exp2: map<Real>(x, [](Vec a) { return elementary::exp2(a); }); break;
    case Op::expm1: map<Real>(x, [](Vec a) { return elementary::expm1(a); }); break;
    case Op::log: map<Real>(x, [](Vec a) { return elementary::log(a); }); break;
    case Op::log2: map<Real>(x, [](Vec a) { return elementary::log2(a); }); break;
    case Op::log1p: map<Real>(x, [](Vec a) { return elementary::log1p(a); }); break;
    case Op::tanh: map<Real>(x, [](Vec a) { return tanh(a); }); break;
    case Op::sigmoid: map<Real>(x, [](Vec a) { return elementary::sigmoid(a); }); break;
    case Op::erf: map<Real>(x, [](Vec a) { return elementary::erf(a); }); break;
    case Op::sin: map<Real>(x, [](Vec a) { return elementary::sine<0>(a); }); break;
    case Op::cos: map<Real>(x, [](Vec a) { return elementary::sine<1>(a); }); break;
    case Op::atan: map<Real>(x, [](Vec a) { return elementary::atan(a); }); break;
    default: map<Real>(x, [](Vec a, Vec b) { return elementary::power(a, b); }); break;
  }
}

/// The log or log2 of float32 values that are held as doubles, with the bits of apply_to_lanes.
/// Buckets of distances, as in T5, take one for each diagonal.
inline void exact_logarithm(expr::Op op, const Operands& x) {
  map<double>(x, [op]<class V>(V a) {
    constexpr int width = sizeof(V) / sizeof(double);
    using Wide = Vector<std::uint64_t, width>;
    constexpr std::uint64_t root_of_half = 0x3fe6a09e667f3bcd;
    constexpr std::uint64_t one = std::uint64_t{1023} << 52;
    // With a = 2^e · m and m near 1, log m = 2 atanh s, whose series is good to 2^-48 here.
    const Wide bits = Wide(a) + (one - root_of_half);
    const V e = V(bits >> 52 | Wide(V{} + 0x1p52)) - (0x1p52 + 1023);
    const V m = V((bits << 12 >> 12) + root_of_half);
    const V s = (m - 1) / (m + 1);
    V series{};
    unrolled<9>([&](int n) { series = series * (s * s) + 2.0 / (17 - 2 * n); });
    const V y =
        (e * 0.6931471805599453 + s * series) * (op == expr::Op::log ? 1 : 1.4426950408889634);

    // The rounding to float32 is certain unless a change far larger than that error alters it.
    const auto narrowed = [](V wide) {
      return __builtin_convertvector(__builtin_convertvector(wide, Vector<float, width>), V);
    };
    V result = narrowed(y * (1 - 0x1p-44));
    const auto is_certain = result == narrowed(y * (1 + 0x1p-44)) && a > 0 && a < 0x1p128;
    std::int64_t are_certain = -1;
    unrolled<width>([&](int lane) { are_certain &= is_certain[lane]; });
    if (are_certain == 0) apply_to_lanes(op, expr::Type::f32, &a, &a, &result, width);
    return result;
  });
}

inline void compute(const Step& step, const Operands& x) {
  switch (step.code) {
    case Code::from_float16:
      map<std::uint32_t>(x,
                         [](Words a) { return from_float16(__builtin_convertvector(a, Halves)); });
      break;
    case Code::round_to_float16: round_to<DType::f16>(x); break;
    case Code::round_to_bfloat16: round_to<DType::bf16>(x); break;
    case Code::estimate:
      if constexpr (is_single) estimate(step.op, x);
      break;
    default: with_type(step.operands[0].lane, [&]<class T>() { compute_as<T>(step, x); }); break;
  }
}

}  // namespace rapt::cpu::RAPT_ISA
