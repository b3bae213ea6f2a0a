#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rapt/options.hpp"
#include "rapt/tensor.hpp"

#pragma GCC visibility push(default)
namespace rapt {

struct MergeOptions {
  Layout layout = Layout::bshd;
  /// Receives the log-sum-exp over all the keys.
  std::optional<MutableTensorView> lse{};
  std::optional<std::string> backend{};
  Stream stream{};
};

/// Joins the results of the same queries over disjoint keys into the result over them all.
///
/// Each part is an `out` and an `lse` as rapt::attention writes them; outputs may differ in float
/// type. A row whose lse is -inf adds nothing, whatever its output holds. `out` and `options.lse`
/// may be the very arrays of a part, to accumulate in place.
void merge(const std::vector<TensorView>& outputs, const std::vector<TensorView>& lses,
           const MutableTensorView& out, const MergeOptions& options = {});

}  // namespace rapt
#pragma GCC visibility pop
