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

}  // namespace rapt::checks
