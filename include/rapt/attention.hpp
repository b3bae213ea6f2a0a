#pragma once

#include "rapt/options.hpp"
#include "rapt/tensor.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// Writes softmax(scale · QKᵀ) V to `out`, using memory linear in the lengths.
///
/// q is (B, Lq, H, D), k is (B, Lk, Hk, D), v is (B, Lk, Hk, Dv) and out is (B, Lq, H, Dv), or as
/// `options.layout` says. Hk divides H. q, k and v have one float type, except that q may be
/// float32 over 16-bit k and v; out may have any float type. A row that sees no key gets zeros.
void attention(const TensorView& q, const TensorView& k, const TensorView& v,
               const MutableTensorView& out, const Options& options = {});

/// The same over sequences laid end to end: q is (tokens, H, D), and sequence b owns the queries
/// from cu_seqlens_q[b] up to cu_seqlens_q[b + 1], and likewise the keys. Rows of `out` that no
/// sequence owns get zeros.
void attention_packed(const TensorView& q, const TensorView& k, const TensorView& v,
                      const TensorView& cu_seqlens_q, const TensorView& cu_seqlens_k,
                      const MutableTensorView& out, const Options& options = {});

}  // namespace rapt
#pragma GCC visibility pop
