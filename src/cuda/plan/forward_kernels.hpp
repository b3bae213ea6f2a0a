// The kernels of a forward pass, for any launch sequence that begins with one.
#pragma once

#include <optional>

#include "cuda/plan/attention_call.hpp"

namespace rapt::cuda {

/// Each sequence goes to one of two kernels by its own number of rows, so packed queries need both.
class ForwardKernels {
 public:
  ForwardKernels(const AttentionCall& attention, DType result_type);

  /// `call` names the results.
  void launch(Queue& queue, const AttentionCall& attention, gpu::Attention& call,
              const Arguments& arguments) const;

 private:
  std::optional<Variant> tiled_;
  std::optional<Variant> decoding_;
};

}  // namespace rapt::cuda
