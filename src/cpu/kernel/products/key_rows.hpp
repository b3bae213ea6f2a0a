// The one source of keys: where a tile's rows of K or V lie, whatever the storage.
#pragma once

#include "cpu/kernel/score/key_set.hpp"
#include "cpu/kernel/simd/convert.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Calls visit(keys, row) for each run of `keys` that lies in one page, with its first row.
template <class Visit>
[[gnu::always_inline]] inline void for_each_run(const PagedSlice& from, Index kv_head, Range keys,
                                                const Visit& visit) {
  if (from.pages == nullptr) return visit(keys, from.at(kv_head, keys.begin));
  Index page = keys.begin / from.page_size;
  Index slot = keys.begin % from.page_size;
  for (Index first = keys.begin; first < keys.end; ++page, slot = 0) {
    const Index end = min(first + from.page_size - slot, keys.end);
    visit(Range{first, end}, from.at(kv_head, slot) + from.pages[page] * from.page_stride);
    first = end;
  }
}

/// Loops may take this many keys at a time without testing for the tile's end.
inline constexpr int most_keys_per_step = 4;

struct KeyRows {
  /// How often the last row is repeated, which lets any loop finish its step.
  static constexpr int repeats = 16;

  alignas(sizeof(Vec)) const std::byte* of_key[tile_keys + repeats];
  int count;

  /// `keys` is not empty.
  void locate(const KeySlice& from, Index kv_head, Range keys) {
    count = static_cast<int>(keys.size());
    const std::byte** next = of_key;
    const std::byte* last = nullptr;
    for_each_run(from, kv_head, keys,
                 [&, stride = from.row_stride](Range run, const std::byte* row) {
                   for (Index n = 0; n < run.size(); ++n) next[n] = row + n * stride;
                   next += run.size();
                   last = row + (run.size() - 1) * stride;
                 });
    unrolled<repeats>([&](int n) { next[n] = last; });
  }
};

/// What a head's stored numbers are to be multiplied by.
inline double scale_of(const KeySlice& stored, Index kv_head) {
  return stored.scale ? read_float(stored.scale.at(kv_head), stored.scale.dtype) : 1;
}

/// Calls body<dtype>() with the type of K and V. Validation leaves float64 kernels no other.
template <class Body>
[[gnu::always_inline]] inline void with_stored_type(DType dtype, const Body& body) {
  if constexpr (is_single) {
    switch (dtype) {
      case DType::i8: return body.template operator()<DType::i8>();
      case DType::f8_e4m3: return body.template operator()<DType::f8_e4m3>();
      case DType::f16: return body.template operator()<DType::f16>();
      case DType::bf16: return body.template operator()<DType::bf16>();
      default: return body.template operator()<DType::f32>();
    }
  } else {
    body.template operator()<DType::f64>();
  }
}

}  // namespace rapt::cpu::RAPT_ISA
