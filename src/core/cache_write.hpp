#pragma once

#include <optional>
#include <vector>

#include "core/operand.hpp"
#include "portable/checks.hpp"
#include "rapt/cache.hpp"

namespace rapt {

/// A valid write to a cache: no two tokens share a byte of it, and it shares none with them.
struct CacheWrite {
  /// K or V.
  struct Side {
    MutableOperand cache;
    Operand tokens;
    std::vector<double> scales;     ///< One for each head, or none.
    Operand device_scales{};        ///< In their place, if they lie on a GPU.
    MutableOperand token_scales{};  ///< In their place, where the job stores those that it finds.
    /// The job looks for these among the tokens before it writes any.
    checks::Refused refused = checks::Refused::nothing;
  };

  /// What is left for a GPU's kernels to check.
  struct DeviceMetadata {
    Operand slots;  ///< In place of `slots`.
    /// Where V is a part of K: the side that is not written, which must agree with K's from this
    /// channel on.
    std::optional<Side> v_in_k{};
    Index first_channel = 0;
  };

  std::vector<Side> sides;  ///< K alone, if V is a part of it.
  Dims batch;
  Index tokens = 0;          ///< In each batch entry.
  std::vector<Index> slots;  ///< Of every token, in row-major order.
  std::optional<DeviceMetadata> device_metadata{};
  Stream stream{};

  /// The heads of one token, and of the slot that it goes to.
  Slice token(const Operand& from, Index n) const {
    return from.slice(batch, n / tokens, n % tokens);
  }
  MutableSlice slot(const MutableOperand& cache, Index n) const;

  bool refuses_numbers() const {
    return sides.front().refused != checks::Refused::nothing ||
           sides.back().refused != checks::Refused::nothing;
  }
};

CacheWrite describe_write(const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                          const TensorView& k, const TensorView& v, const TensorView& slots,
                          const WriteOptions& options);

}  // namespace rapt
