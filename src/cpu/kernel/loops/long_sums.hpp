// Running sums whose error does not grow with their length.
//
// A sum loses every term that is under half its last bit. So a long one has two parts. Terms are
// added to the recent part, and every few dozen terms that is parked: the other part takes what it
// can hold of their total, and leaves the rest. A short sum is never parked, and costs a count.
#pragma once

#include <cstdint>

#include "cpu/kernel/simd/vector.hpp"

namespace rapt::cpu::RAPT_ISA {

/// How many terms come between two parkings, in scratch memory and in a gradient's own array. The
/// second is further away, but spares the backward pass a copy of sums that grow with the length.
inline constexpr int terms_per_parking = 32;
inline constexpr int gradient_terms_per_parking = 64;

/// Counts the terms of some sums. Their parked parts are unset until `has_parked`.
struct Tally {
  std::uint8_t terms;
  bool has_parked;

  /// Comes before each term, and calls park() if the recent parts hold `most`.
  template <class Park>
  [[gnu::always_inline]] void count(int most, const Park& park) {
    if (terms == most) [[unlikely]] {
      park();
      *this = {.terms = 0, .has_parked = true};
    }
    ++terms;
  }
};

/// Returns the new parked part, as `round` leaves it. What is not finite stays in `recent`.
template <class Round>
[[gnu::always_inline]] inline Vec park(Vec parked, Vec& recent, const Round& round) {
  const Vec total = round(parked + recent);
  const Vec held = is_finite(total) ? total : parked;
  recent += parked - held;
  return held;
}

inline Vec park(Vec parked, Vec& recent) {
  return park(parked, recent, [](Vec x) { return x; });
}

}  // namespace rapt::cpu::RAPT_ISA
