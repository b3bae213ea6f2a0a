#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rapt/block_mask.hpp"
#include "rapt/function.hpp"
#include "rapt/stream.hpp"
#include "rapt/tensor.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// The order of the axes of q, k, v and out. "b" stands for any number of batch axes.
enum class Layout : std::uint8_t {
  bshd,  ///< (batch..., tokens, heads, channels); packed, (tokens, heads, channels).
  bhsd,  ///< (batch..., heads, tokens, channels); packed, (heads, tokens, channels).
};

/// The query at position p sees the keys from p - left to p + right. An absent side is open.
struct Window {
  std::optional<std::int64_t> left{};
  std::optional<std::int64_t> right{};
};

/// Which keys each query may see. It is nothing, or one of these:
/// - A bool array, true where a key is visible: (Lq, Lk), or (B, H, Lq, Lk) where any axis may
///   be 1.
/// - A function (b, h, p, j) -> bool. On the CPU each call or plan builds a block mask of it, and
///   so copies its tables. On a GPU the kernels evaluate it.
/// - A block mask, built beforehand, that covers the call's positions and keys.
struct Mask : std::variant<std::monostate, TensorView, Function, BlockMask> {
  using variant::variant;

  Mask(std::nullopt_t /*none*/) {}  // NOLINT(misc-explicit-constructor)
  template <std::convertible_to<variant> Kind>
  Mask(const std::optional<Kind>& maybe)  // NOLINT(misc-explicit-constructor)
      : variant(maybe ? variant(*maybe) : variant()) {}

  explicit operator bool() const noexcept { return index() != 0; }
};

/// What a call may ask for beyond softmax(scale · QKᵀ) V. Every option combines with every other.
///
/// Below, B stands for the batch axes (for packed sequences, their number), H for the query
/// heads, and Lq and Lk for the lengths. Query i of a sequence has the position p = i + q_start.
/// A score is scaled, capped, given ALiBi and the biases, passed through `score_mod`, and then
/// hidden or not, in that order. Functions see b as a sequence's row-major number in B.
struct Options {
  Layout layout = Layout::bshd;

  /// Hides the keys j > p.
  bool causal = false;
  Window window{};
  /// One integer, or an integer array (B). By default Lk - Lq: the last query meets the last key.
  std::variant<std::monostate, std::int64_t, TensorView> q_start{};
  /// (B, Lk), bool or 0/1: which keys exist. It moves no position.
  std::optional<TensorView> key_mask{};
  Mask mask{};
  /// Up to eight float arrays to add, each shaped as a mask's array may be. An entry of -inf makes
  /// the score -inf, which hides.
  std::vector<TensorView> bias{};

  /// By default 1 / sqrt(channels of q).
  std::optional<double> scale{};
  /// Replaces the score s with softcap · tanh(s / softcap).
  std::optional<double> softcap{};
  /// Slopes, (H) or (B, H): adds -slope · |p - j|.
  std::optional<TensorView> alibi{};
  /// (H): one more logit for each head, which counts in the softmax's denominator alone.
  std::optional<TensorView> sinks{};
  /// A function (score, b, h, p, j) -> number, whose answer replaces the score. If it reads a table
  /// out of range for a visible pair, the call throws IndexError once it has run.
  std::optional<Function> score_mod{};

  /// The chance of dropping each probability. The survivors are scaled by 1 / (1 - dropout).
  double dropout = 0;
  /// Dropout needs one. With it, (b, h, p, j) alone decide what is dropped, on every back end.
  std::optional<std::uint64_t> seed{};

  /// Receives each row's natural log-sum-exp: (B, H, Lq), or (H, tokens) for packed sequences.
  /// It is float32, or float64 for float64 inputs.
  std::optional<MutableTensorView> lse{};
  /// Receives what the backward pass needs: each row's highest score, and its sum of
  /// e^(score - highest). It is as `lse`, with a last axis of 2.
  std::optional<MutableTensorView> statistics{};

  /// The name of the back end to run on. It outranks UseBackend and RAPT_BACKEND.
  std::optional<std::string> backend{};

  Stream stream{};
  /// One integer in place of `seed`. On a GPU the kernels read it, so a graph that is replayed can
  /// draw afresh.
  std::optional<TensorView> seed_array{};
};

}  // namespace rapt
#pragma GCC visibility pop
