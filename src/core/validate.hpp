// The one place where arguments are checked. What leaves here is safe for any back end to run.
#pragma once

#include <optional>

#include "core/problem.hpp"
#include "rapt/options.hpp"
#include "rapt/plan.hpp"

namespace rapt {

/// The offsets of packed sequences.
struct Offsets {
  TensorView queries;
  TensorView keys;
};

/// The arrays that every call has.
struct Inputs {
  TensorView q;
  TensorView k;
  TensorView v;
  std::optional<Offsets> offsets{};
};

Problem describe(const Inputs& inputs, const Options& options);

Outputs describe_outputs(const Problem& problem, const MutableTensorView& out,
                         const std::optional<MutableTensorView>& lse);

/// Moves a problem and its outputs to other arrays. On an error neither changes.
void rebind(Problem& problem, Outputs& outputs, const Arrays& arrays);

}  // namespace rapt
