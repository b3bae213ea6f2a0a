// The kernels of a forward pass, for any launch sequence that begins with one.
#pragma once

#include <array>
#include <optional>

#include "cuda/plan/attention_call.hpp"

namespace rapt::cuda {

/// Each sequence goes to one of three kernels by its own numbers of queries and rows, so packed
/// queries may need them all.
class ForwardKernels {
 public:
  ForwardKernels(const AttentionCall& attention, DType result_type);

  /// `call` names the results.
  void launch(Queue& queue, const AttentionCall& attention, gpu::Attention& call,
              const Arguments& arguments) const;

 private:
  void decode(Queue& queue, const AttentionCall& attention, gpu::Attention& call,
              const Arguments& arguments) const;

  bool splits_chunks_ = false;
  std::optional<Variant> tiled_;
  std::array<std::optional<Variant>, 2> decoding_;  ///< The narrow one, and the wide one.
};

}  // namespace rapt::cuda
