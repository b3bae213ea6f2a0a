// The registers of a score function's program, and the loop over them.
#pragma once

#include "cpu/function/program.hpp"
#include "cpu/kernel/simd/vector.hpp"

namespace rapt::cpu::RAPT_ISA {

inline constexpr int widest_pack_bytes = 8 * lanes;

inline int lane_bytes(Lane lane) { return lane == Lane::i64 || lane == Lane::f64 ? 8 : 4; }

/// Packs at even steps in memory. With a stride of 0 one pack serves every key, and with a negative
/// one they overlap, as the diagonals of neighbouring keys do.
struct Packs {
  std::byte* first;
  Index stride;

  /// `count` numbers of pack `n`, from `lane` on.
  template <class T, int count = lanes>
  [[gnu::always_inline]] Vector<T, count> load(int n, int lane = 0) const {
    Vector<T, count> x;
    __builtin_memcpy(&x, first + n * stride + lane * sizeof(T), sizeof x);
    return x;
  }

  template <class V>
  [[gnu::always_inline]] void store(int n, int lane, const V& x) const {
    __builtin_memcpy(first + n * stride + lane * sizeof x[0], &x, sizeof x);
  }

  template <class T>
  [[gnu::always_inline]] T number(int n, int lane) const {
    T x;
    __builtin_memcpy(&x, first + n * stride + lane * sizeof(T), sizeof x);
    return x;
  }
};

/// What one step works on.
struct Operands {
  Packs result;
  Packs a;
  Packs b;
  Packs c;
  int count;
};

/// result = f(a), f(a, b) or f(a, b, c), on vectors of T that the processor has: a pack of wide
/// numbers may take two.
template <class T, class Result = T, class F>
[[gnu::noinline]] void map(const Operands& operands, const F f) {
  constexpr int width = min<int>(lanes, sizeof(Vec) / max(sizeof(T), sizeof(Result)));
  using V = Vector<T, width>;
  const Operands x = operands;  // A copy, which no store can change.
  for (int n = 0; n < x.count; ++n) {
#pragma GCC unroll 2
    for (int lane = 0; lane < lanes; lane += width) {
      const auto from = [&](const Packs& packs) { return packs.load<T, width>(n, lane); };
      if constexpr (std::is_invocable_v<F, V>) {
        x.result.store(n, lane, f(from(x.a)));
      } else if constexpr (std::is_invocable_v<F, V, V>) {
        x.result.store(n, lane, f(from(x.a), from(x.b)));
      } else {
        x.result.store(n, lane, f(from(x.a), from(x.b), from(x.c)));
      }
    }
  }
}

/// Calls body<T>() with the type that `lane` names.
template <class Body>
[[gnu::always_inline]] inline void with_type(Lane lane, const Body& body) {
  switch (lane) {
    case Lane::i32: return body.template operator()<std::int32_t>();
    case Lane::i64: return body.template operator()<std::int64_t>();
    case Lane::f32: return body.template operator()<float>();
    case Lane::f64: return body.template operator()<double>();
  }
}

}  // namespace rapt::cpu::RAPT_ISA
