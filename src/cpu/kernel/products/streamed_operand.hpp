// K or V as the streamed products read it: a tile at a time, where it lies.
#pragma once

#include "cpu/kernel/loops/tile_walk.hpp"
#include "cpu/kernel/products/streaming.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Only channels that lie apart are copied.
class StreamedOperand {
 public:
  StreamedOperand(Arena& arena, const KeySlice& source, int channels)
      : source_(source),
        channels_(channels),
        element_bytes_(size_of(source.dtype)),
        is_adjacent_(source.column_stride == element_bytes_ || channels == 1),
        copies_(arena, tile_keys + lanes, ceil_div(channels, lanes)) {}

  /// The type of the numbers that `rows_of` leads to.
  DType dtype() const { return is_adjacent_ ? source_.dtype : is_single ? DType::f32 : DType::f64; }

  /// Whether the keys are adjacent in place of the channels.
  bool is_transposed() const { return !is_adjacent_ && source_.row_stride == element_bytes_; }

  /// Queues the next tile of all its heads, in runs that are as long as the strides allow.
  void expect(Lookahead& ahead, const Upcoming& next) const {
    if (next.keys.empty() || !(is_adjacent_ || is_transposed())) return;
    for_each_run(source_, next.kv_head, next.keys, [&](Range run, const std::byte* first) {
      const Axis keys{source_.row_stride, run.size()};
      const Axis heads{source_.head_stride, next.heads};
      Index bytes = element_bytes_ * (is_adjacent_ ? channels_ : run.size());
      const Axis own = is_adjacent_ ? keys : Axis{source_.column_stride, channels_};
      Axis inner = heads.stride == bytes ? heads : own;
      Axis outer = heads.stride == bytes ? own : heads;
      for (int n = 0; n < 2 && inner.stride == bytes; ++n) {
        bytes *= inner.count;
        inner = outer;
        outer.count = 1;
      }
      for (Index n = 0; n < outer.count; ++n) {
        ahead.add(first + n * outer.stride, bytes, inner.stride, inner.count);
      }
    });
  }

  StreamedRows rows_of(const KeyTile& tile, KeyRun run) {
    if (!is_adjacent_) {
      copy(tile);
    } else if (located_ != tile.first) {
      rows_.locate(source_, 0, tile.keys());
      located_ = tile.first;
    }
    const Index offset = is_adjacent_ ? tile.kv_head * source_.head_stride : 0;
    return {rows_.of_key + run.begin, offset, run.size()};
  }

 private:
  struct Axis {
    Index stride;
    Index count;
  };

  [[gnu::noinline]] void copy(const KeyTile& tile) {
    for_each_run(source_, tile.kv_head, tile.keys(), [&](Range run, const std::byte* first) {
      for (Index n = 0; n < run.size(); n += lanes) {
        const int keys = static_cast<int>(min<Index>(run.size() - n, lanes));
        for (int c = 0; c < channels_; c += lanes) {
          copy_square(first + n * source_.row_stride + c * source_.column_stride, keys,
                      min(channels_ - c, lanes), copies_[run.begin - tile.first + n] + c / lanes);
        }
      }
    });
    for (int key = 0; key < tile.count + KeyRows::repeats; ++key) {
      rows_.of_key[key] = reinterpret_cast<const std::byte*>(copies_[min(key, tile.count - 1)]);
    }
  }

  /// Reads along the keys, since the channels lie apart.
  void copy_square(const std::byte* from, int keys, int channels, Vec* to) const {
    Vec columns[lanes];
    with_stored_type(source_.dtype, [&, stride = source_.column_stride]<DType dtype>() {
      with_access_as<dtype>(source_.row_stride, [&](const auto access) {
        for (int c = 0; c < channels; ++c) columns[c] = access.load(from + c * stride, keys);
      });
    });
    for (int c = channels; c < lanes; ++c) columns[c] = Vec{};
    transpose([&](int c) { return columns[c]; },
              [to, pitch = copies_.length()](Index key, Vec row) { to[key * pitch] = row; });
  }

  const KeySlice& source_;
  int channels_;
  Index element_bytes_;
  bool is_adjacent_;
  Table<Vec> copies_;  ///< With room for a whole square from any key on.
  KeyRows rows_;       ///< Those of head 0, or the copies.
  Index located_ = -1;
};

/// Some rows, with a row of zeros in place of each key that is not among `kept`.
class KeptRows {
 public:
  /// Bit 0 of `kept` stands for the first of `all`.
  const StreamedRows* of(const StreamedRows* all, KeySet kept) {
    KeySet left_out = keys_before(all->count) & ~kept;
    if (left_out == 0) return all;
    for (int key = 0; key < all->count; ++key) of_key_[key] = all->of_key[key] + all->offset;
    for (; left_out != 0; left_out &= left_out - 1) of_key_[__builtin_ctzll(left_out)] = zeros;
    rows_ = {of_key_, 0, all->count};
    return &rows_;
  }

 private:
  alignas(cache_line_bytes) static constexpr std::byte zeros[max_head_size * sizeof(Real)] = {};

  const std::byte* of_key_[tile_keys];
  StreamedRows rows_;
};

}  // namespace rapt::cpu::RAPT_ISA
