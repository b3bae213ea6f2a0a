// What comes before the write and the attention of flash_attn_with_kvcache.
#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "core/validate.hpp"
#include "portable/append.hpp"

namespace rapt {

/// They have flash-attn's names and meanings.
struct AppendOptions {
  std::variant<std::monostate, Index, TensorView> cache_seqlens{};
  std::optional<TensorView> cache_batch_idx{};
  std::optional<TensorView> cache_leftpad{};
  std::optional<TensorView> block_table{};
  std::optional<TensorView> rotary_cos{};
  std::optional<TensorView> rotary_sin{};
  bool rotary_interleaved = true;
};

struct AppendInputs {
  TensorView q;
  TensorView k_cache;
  TensorView v_cache;
  std::optional<TensorView> k;
};

/// Performing it fills the arrays that it has made for the two calls that follow.
struct Append {
  gpu::Append call;
  Stream stream;

  Inputs attention;
  std::optional<TensorView> key_mask{};
  TensorView k{};
  TensorView slots{};

  Device device() const { return attention.q.device; }
};

/// Gives memory on the call's device, which lasts as long as the call does.
using Allocate = std::function<void*(Index bytes)>;

/// It reads no array.
Append describe_append(const AppendInputs& inputs, const AppendOptions& given,
                       const Options& options, const Allocate& allocate);

}  // namespace rapt
