// Writes to a cache. One kernel checks every token, and the next writes them only if all are sound.
#pragma once

#include "cuda/device/utility/elements.hpp"
#include "portable/calls.hpp"
#include "portable/checks.hpp"
#include "portable/token_scale.hpp"

namespace rapt::gpu {

using WriteCall = Parameter<Write>;

RAPT_INLINE const char* token_in(const WriteCall& call, const Array& array, Index n) {
  return address_in(call, array, n / call.tokens, 0, n % call.tokens);
}

RAPT_INLINE Index slot_of(const WriteCall& call, Index n) {
  return read_integer(token_in(call, call.slots, n), call.slots.type);
}

/// Adds it to the set of slots, which is never more than half full.
RAPT_INLINE bool is_new(const WriteCall& call, Index slot) {
  std::uint64_t* const set = call.is_faulty + 1;
  const std::uint64_t mark = slot + 1;
  for (std::uint64_t place = mark * 0x9e3779b97f4a7c15 >> 24;; ++place) {
    const std::uint64_t found = store_if_zero(set + (place & call.set_mask), mark);
    if (found == 0 || found == mark) return found == 0;
  }
}

RAPT_INLINE bool v_agrees_with_k(const WriteCall& call, Index n) {
  const Array& k = call.sides[0].tokens;
  const Array& v = call.sides[1].tokens;
  const char* const key = token_in(call, k, n) + call.v_in_k * k.column_stride;
  const char* const value = token_in(call, v, n);
  if (key == value && k.head_stride == v.head_stride && k.column_stride == v.column_stride) {
    return true;
  }
  for (int head = 0; head < call.heads; ++head) {
    for (int c = 0; c < call.sides[1].channels; ++c) {
      const char* const a = key + (head * k.head_stride + c * k.column_stride);
      const char* const b = value + (head * v.head_stride + c * v.column_stride);
      for (int byte = 0; byte < size_of(k.type); ++byte) {
        if (a[byte] != b[byte]) return false;
      }
    }
  }
  return true;
}

/// The threads of a block share the elements of token `n`.
template <class Require>
RAPT_INLINE void check_elements(const WriteCall& call, Index n, const Require& require) {
  if (n >= call.count || slot_of(call, n) == checks::no_slot) return;
  for (int number = 0; number < call.written_sides; ++number) {
    const Write::Side& side = call.sides[number];
    if (side.refused == checks::Refused::nothing) continue;
    const Array& tokens = side.tokens;
    const char* const token = token_in(call, tokens, n);
    for (Index element = thread_index(); element < Index{call.heads} * side.channels;
         element += simple_threads) {
      const Index head = element / side.channels;
      const Index channel = element % side.channels;
      const char* const from = token + (head * tokens.head_stride + channel * tokens.column_stride);
      const auto value = read_float<double>(from, tokens.type);
      require(checks::element(side.refused, number, n, head, channel, value));
    }
  }
}

/// A thread takes a token's slot, and also a head's scales. If the cache refuses some numbers,
/// there is a block for each token, which looks for them.
RAPT_INLINE void check_write(const WriteCall& call) {
  const auto require = [&](const checks::Check& check) {
    if (!check.holds && store_if_zero(call.is_faulty, 1) == 0) report(call, check.otherwise);
    return check.holds;
  };
  check_elements(call, block_number(call), require);
  const Index n = block_number(call) * simple_threads + thread_index();
  if (n < call.heads) {
    const double scales[2] = {scale_of(call.sides[0].scale, static_cast<int>(n)),
                              scale_of(call.sides[1].scale, static_cast<int>(n))};
    RAPT_UNROLLED
    for (int side = 0; side < 2; ++side) require(checks::scale(side, n, scales[side]));
    require({call.v_in_k < 0 || scales[0] == scales[1], {FaultKind::scales_differ}});
  }
  if (n >= call.count) return;
  const Index slot = slot_of(call, n);
  if (slot == checks::no_slot) return;
  if (require(checks::slot(n, slot, call.capacity))) {
    require({is_new(call, slot), {FaultKind::slot_twice, {n, slot, -1}}});
  }
  require({call.v_in_k < 0 || v_agrees_with_k(call, n),
           {FaultKind::v_differs, {n, call.v_in_k, call.sides[1].channels}}});
}

/// float8 has no infinity, and would saturate, so it stores NaN for one.
template <class T>
RAPT_INLINE void write_scaled(char* to, Element type, T value, T scale) {
  const bool becomes_nan = type == Element::f8_e4m3 && !checks::is_finite(value);
  write_float<T>(to, type, becomes_nan ? not_a_number() : value / scale);
}

RAPT_INLINE void convert(const char* from, Element from_type, char* to, Element to_type,
                         double scale) {
  if (from_type == to_type && (scale == 1 || size_of(to_type) == 1)) {
    for (int byte = 0; byte < size_of(to_type); ++byte) to[byte] = from[byte];
  } else if (from_type == Element::f64 || to_type == Element::f64) {
    write_scaled(to, to_type, read_float<double>(from, from_type), scale);
  } else {
    write_scaled(to, to_type, read_float<float>(from, from_type), static_cast<float>(scale));
  }
}

/// The lanes of a warp share the channels of one head, which begins at `from`.
template <class T>
RAPT_INLINE float find_scale(const Write::Side& side, const char* from) {
  const Array& tokens = side.tokens;
  if (tokens.type == side.cache.type) return 1;
  T largest = 0;
  for (int c = lane(); c < side.channels; c += warp_size) {
    const T x = read_float<T>(from + c * tokens.column_stride, tokens.type);
    if (checks::is_finite(x)) largest = greater(largest, fabs(x));
  }
  RAPT_UNROLLED
  for (int bit = 1; bit < warp_size; bit *= 2)
    largest = greater(largest, from_lane_xor(largest, bit));
  return token_scale(largest, side.cache.type);
}

/// A warp takes a head.
RAPT_INLINE void write_with_token_scales(const Write::Side& side, int heads, const char* token,
                                         char* row, char* scales) {
  const Array& tokens = side.tokens;
  const Array& cache = side.cache;
  for (int head = warp(); head < heads; head += simple_threads / warp_size) {
    const char* const from = token + head * tokens.head_stride;
    char* const to = row + head * cache.head_stride;
    const float scale = tokens.type == Element::f64 ? find_scale<double>(side, from)
                                                    : find_scale<float>(side, from);
    if (lane() == 0) store(scales + head * side.token_scales.head_stride, scale);
    for (int c = lane(); c < side.channels; c += warp_size) {
      convert(from + c * tokens.column_stride, tokens.type, to + c * cache.column_stride,
              cache.type, scale);
    }
  }
}

/// A block takes a token.
RAPT_INLINE void write(const WriteCall& call) {
  struct alignas(16) Piece {
    std::uint32_t words[4];
  };
  const Index slot = slot_of(call, block_number(call));
  if (*call.is_faulty != 0 || slot == checks::no_slot) return;
  const auto slot_in = [&](const Array& array) {
    return array.data + (slot / call.slots_per_row * array.entry_stride +
                         slot % call.slots_per_row * array.row_stride);
  };
  for (int n = 0; n < call.written_sides; ++n) {
    const Write::Side& side = call.sides[n];
    const Array& tokens = side.tokens;
    const Array& cache = side.cache;
    const char* const token = token_in(call, tokens, block_number(call));
    char* const row = slot_in(cache);
    if (side.token_scales.data != nullptr) {
      write_with_token_scales(side, call.heads, token, row, slot_in(side.token_scales));
      continue;
    }
    const int step = side.is_vector_copy ? 16 / size_of(cache.type) : 1;
    const int pieces = side.channels / step;
    for (Index piece = thread_index(); piece < Index{call.heads} * pieces;
         piece += simple_threads) {
      const Index head = piece / pieces;
      const Index channel = piece % pieces * step;
      const char* const from = token + (head * tokens.head_stride + channel * tokens.column_stride);
      char* const to = row + (head * cache.head_stride + channel * cache.column_stride);
      if (side.is_vector_copy) {
        store(to, load<Piece>(from));
      } else {
        convert(from, tokens.type, to, cache.type, scale_of(side.scale, static_cast<int>(head)));
      }
    }
  }
}

}  // namespace rapt::gpu
