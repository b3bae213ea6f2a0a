// The backward pass of a call. Gradients have the axes of the call's own arrays, in either layout.
#pragma once

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "support/call.hpp"

namespace rapt::test {

/// The gradient of one input, if it is wanted.
struct Wanted {
  std::string name;
  TensorView input;
  std::optional<MutableTensorView> gradient;
};

/// A gradient that the test knows to be there.
template <class View>
View present(const std::optional<View>& gradient) {
  if (!gradient) throw std::logic_error("this gradient is absent");
  return *gradient;
}

/// The gradients as the API takes them.
Gradients in_layout(Gradients gradients, Layout layout);

/// One entry each for q, k, v, the call's biases, its score function's tables and its sinks, in
/// that order.
std::vector<Wanted> wanted_of(const Call& call, const Gradients& gradients);

/// Unit-normal gradients of out and lse, and a poisoned array for each float input's. All have the
/// type of sums.
Gradients all_gradients(Factory& make, const Call& call);

/// Any of them, in any types and with any strides.
Gradients random_gradients(Factory& make, const Call& call);

/// The same request, with new poisoned arrays for what it wants.
Gradients renewed(Factory& make, Gradients gradients, std::optional<DType> dtype = {});

/// Runs the forward pass, into arrays with any strides.
Saved save(Factory& make, Call call, const std::string& backend);

/// The one-line call.
void differentiate_into(const Gradients& gradients, const Saved& saved, const Call& call,
                        const std::string& backend);

/// Both passes, into a renewed copy of `request`.
Gradients differentiate(Factory& make, const Call& call, const Gradients& request,
                        const std::string& backend);

/// Gives each phase's pieces to any workers in any order, with a dirty workspace of just the size
/// that the job asks for.
void run_shuffled(Factory& make, const Job& job);

/// A backward pass that is planned for some number of threads, and run on this one.
class BackwardPlan {
 public:
  BackwardPlan(const Gradients& gradients, const Saved& saved, const Call& call,
               const std::string& backend, int threads);
  BackwardPlan(const BackwardPlan&) = delete;
  BackwardPlan& operator=(const BackwardPlan&) = delete;

  const Job& job() const { return *job_; }

  void run_shuffled(Factory& make) const { test::run_shuffled(make, *job_); }

 private:
  Problem problem_;
  BackwardArrays arrays_;
  std::unique_ptr<Job> job_;
};

}  // namespace rapt::test
