// The rules for the indices in a call's arrays. The host applies them to arrays on the CPU, and
// kernels apply them to arrays on a GPU.
#pragma once

#include "portable/faults.hpp"

namespace rapt::checks {

struct Check {
  bool holds;
  Finding otherwise;
};

/// The slot of a token that a write skips.
inline constexpr Index no_slot = -1;

/// Entry `n` of cu_seqlens_q or cu_seqlens_k. `before` is the entry before it, or 0 for the first.
constexpr Check offset(FaultKind kind, Index n, Index value, Index before, Index tokens) {
  // After an offset that is out of range, that one is the fault.
  return {value >= 0 && value <= tokens && (value >= before || before > tokens),
          {kind, {n, value, before, tokens}}};
}

constexpr Check length(Index sequence, Index value, Index capacity) {
  return {value >= 0 && value <= capacity, {FaultKind::length, {sequence, value, capacity}}};
}

/// Entry `n` of the page table of a sequence with this many keys.
constexpr Check page(Index sequence, Index n, Index value, Index keys, Index pool) {
  return {value >= 0 && value < pool, {FaultKind::page, {sequence, n, value, keys, pool}}};
}

/// A packed page table has no padding. So a padded one that was flattened is not taken for one.
constexpr Check page_count(Index entries, Index reached) {
  return {entries == reached, {FaultKind::page_count, {entries, reached}}};
}

constexpr Check start(Index value) {
  return {value >= -max_position && value <= max_position, {FaultKind::start, {value}}};
}

constexpr Check key_mask(Index value) {
  return {value == 0 || value == 1, {FaultKind::key_mask, {value}}};
}

/// A cache's scale is a positive number in float32's normal range. `side` is 0 for K and 1 for V.
constexpr Check scale(Index side, Index head, double value) {
  return {value >= 0x1p-126 && value <= 0x1.fffffep127, {FaultKind::scale, {side, head}, value}};
}

constexpr Check slot(Index token, Index value, Index capacity) {
  return {value >= no_slot && value < capacity, {FaultKind::slot, {token, value, capacity}}};
}

/// The numbers that a write refuses, since the cache would have to store a different one.
enum class Refused : std::int32_t {
  nothing,
  not_finite,  ///< int8 has no NaN.
  too_large,   ///< float8 saturates only where the caller has chosen its range, by giving a scale.
};

template <class Real>
constexpr bool is_finite(Real x) {
  return x * 0 == 0;
}

template <class Real>
constexpr bool can_store(Refused refused, Real x) {
  if (refused != Refused::too_large) return refused == Refused::nothing || is_finite(x);
  // Up to 464, the nearest float8 would be at most 448 even if its exponents never ran out. An
  // infinity makes `finite` NaN with no branch, so that loops over this become vector code.
  const Real finite = x + x * 0;
  return !(finite * finite > 464 * 464);
}

/// An element of a token that is about to be written. `side` is 0 for K and 1 for V.
constexpr Check element(Refused refused, Index side, Index token, Index head, Index channel,
                        double value) {
  const auto kind = refused == Refused::not_finite ? FaultKind::not_finite : FaultKind::too_large;
  return {can_store(refused, value), {kind, {side, token, head, channel}, value}};
}

}  // namespace rapt::checks
