// The two tangent passes of a call, and the bound on their error. Tangents have the axes of the
// call's own arrays, in either layout.
//
// The exact answer is tangent_formula.hpp's, so the reference is judged like any other back end.
// The bound is one rounding of the largest entry, plus the stable term of a gradient (see
// accuracy.hpp), plus two terms that only narrow types have:
//
// - Kernels go on from out and its tangent as they were stored, and may round out's gradient to
//   q's type. The formula is run on those too, and the distance between its answers is added.
// - A product in 16 bits rounds its weights, so one rounding of each of its terms is added.
//
// A table's entries are computed in their own type, or in float32. So in a float64 call, float32's
// eps times M is added to all that follows from a narrower table's tangent, and to its gradient.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <vector>

#include "support/gradients.hpp"
#include "support/tangent_formula.hpp"

namespace rapt::test {

/// A unit-normal tangent for each float input, and poisoned results in the type of sums.
Tangents all_tangents(Factory& make, const Call& call);

/// Any of them, with any strides, and with that of out in any type.
Tangents random_tangents(Factory& make, const Call& call);

/// The same direction, with new poisoned arrays for its results.
Tangents renewed(Factory& make, Tangents tangents);

/// The tangents as the API takes them.
Tangents in_layout(Tangents tangents, Layout layout);

/// The one-line calls.
void push_forward_into(const Tangents& tangents, const Saved& saved, const Call& call,
                       const std::string& backend);
void differentiate_into(const Gradients& gradients, const Tangents& tangents, const Saved& saved,
                        const Call& call, const std::string& backend);

/// What all three passes leave. `gradients` holds the tangents of the gradients.
struct Moved {
  Saved saved;
  Tangents tangents;
  std::optional<Gradients> gradients;
};

/// In the order of TangentEvaluation::results.
std::vector<Wanted> results_in(const Call& call, const Moved& moved);

/// Runs the passes, into renewed copies of the requests. Given `threads`, the two tangent passes
/// are planned for so many, and run_shuffled.
Moved run_tangents(Factory& make, const Call& call, const Tangents& direction,
                   const std::optional<Gradients>& asked, const std::string& backend,
                   std::optional<int> threads = {});

/// The formula's answer, worked out once to judge any number of back ends.
class TangentExpectation {
 public:
  TangentExpectation(const Call& call, const Tangents& direction,
                     const std::optional<Gradients>& asked);

  testing::AssertionResult admits(const Moved& got) const;

 private:
  Call call_;
  TangentEvaluation exact_;
};

/// The bound on every back end that takes the call, and that no gap in a result is written.
testing::AssertionResult has_accurate_tangents(Factory& make, const Call& call,
                                               const Tangents& direction,
                                               const std::optional<Gradients>& asked,
                                               std::optional<int> threads = {});

testing::AssertionResult same_bits(const Call& call, const Moved& actual, const Moved& expected);

}  // namespace rapt::test
