// Attention over a KV cache, and writes to one.
//
// A cache is (rows, slots, Hk, D), or (rows, Hk, slots, D) for Layout::bhsd, with any strides. In a
// dense cache row b holds sequence b. In a paged one the rows are pages, of any size from 1.
#pragma once

#include <optional>
#include <variant>

#include "rapt/options.hpp"
#include "rapt/tensor.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// What a cache's stored numbers are multiplied by: one positive number, or a float array (Hk).
/// An int8 cache needs one. For any other it is 1 by default.
///
/// An 8-bit cache may have token scales instead: a float32 array with the cache's shape but for its
/// channels. write_cache finds them, and so needs a MutableTensorView.
using CacheScale = std::variant<std::monostate, double, TensorView, MutableTensorView>;

/// How a call reads its cache.
struct CacheOptions {
  /// Integers, (B, pages for each sequence): key j of sequence b is in slot j % slots of page
  /// page_table[b][j / slots]. Entries past a sequence's length are not read. A packed table has
  /// one axis, and lists just the pages that the lengths reach, sequence after sequence.
  std::optional<TensorView> page_table{};
  /// With these offsets q is (tokens, H, D), as for attention_packed: so prefill chunks and single
  /// tokens share a call.
  std::optional<TensorView> cu_seqlens_q{};
  CacheScale k_scale{};
  CacheScale v_scale{};
  /// Bool, (Lq, Lq) or (B, H, Lq, Lq) with any axes of size 1: which of a sequence's last Lq keys
  /// each query sees. It hides no earlier key.
  std::optional<TensorView> new_token_mask{};
};

/// rapt::attention over the first kv_lengths[b] keys of each sequence, which include its new
/// tokens. It never writes the cache.
///
/// q is (B, Lq, H, D). The caches have one type, which may also be int8 or float8 unless q is
/// float64, and `v_cache` may be a view of `k_cache`. Options over keys are indexed by a sequence's
/// own j, and may be longer than the longest sequence.
void attention_cached(const TensorView& q, const TensorView& k_cache, const TensorView& v_cache,
                      const TensorView& kv_lengths, const MutableTensorView& out,
                      const CacheOptions& cache = {}, const Options& options = {});

struct WriteOptions {
  Layout layout = Layout::bshd;
  CacheScale k_scale{};
  CacheScale v_scale{};
  Stream stream{};
};

/// Stores each token of k and v in its slot: row · slots in a row + offset, or -1 for none.
///
/// k is (..., tokens, Hk, D), or as the layout says, and `slots` is (..., tokens). Numbers are
/// divided by their scale and rounded to nearest, ties to even. If `v_cache` is some channels of
/// `k_cache`, then v must equal those channels of k. On an error nothing is written.
///
/// With a scale, 8-bit types saturate. Without one, a number past float8's range is an error. NaN
/// and infinities are errors for int8, and float8 stores them as NaN. Tokens that already have the
/// cache's 8-bit type are copied as they are.
///
/// Token scales are written too: each is the largest finite magnitude among a head's channels, over
/// 127 or 448. It is 1 for a token that is copied.
void write_cache(const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                 const TensorView& k, const TensorView& v, const TensorView& slots,
                 const WriteOptions& options = {});

}  // namespace rapt
#pragma GCC visibility pop
