#include "reference/reference.hpp"

#include "reference/jobs.hpp"

namespace rapt::reference {
namespace {

class Reference final : public Backend {
 public:
  std::string_view name() const override { return "reference"; }
  DeviceKind device_kind() const override { return DeviceKind::cpu; }
  std::optional<std::string> obstacle() const override { return {}; }
  std::optional<std::string> refusal(const Problem& /*problem*/) const override { return {}; }
  std::optional<std::string_view> reservation(Pass /*pass*/) const override {
    return "it is never chosen automatically";
  }

  std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs,
                                    int threads) const override {
    return reference::plan_forward(problem, outputs, threads);
  }

  std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                     int /*threads*/) const override {
    return reference::plan_backward(problem, arrays);
  }

  std::unique_ptr<Job> plan_tangent(const Problem& problem, const TangentArrays& arrays,
                                    int threads) const override {
    return reference::plan_tangent(problem, arrays, threads);
  }

  std::unique_ptr<Job> plan_backward_tangent(const Problem& problem,
                                             const BackwardTangentArrays& arrays,
                                             int /*threads*/) const override {
    return reference::plan_backward(problem, arrays.backward, &arrays.tangents);
  }

  std::unique_ptr<Job> plan_merge(const Merge& merge, int /*threads*/) const override {
    return reference::plan_merge(merge);
  }

  std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen,
                                    int threads) const override {
    return reference::plan_weights(problem, chosen, threads);
  }

  std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                        int threads) const override {
    return reference::plan_key_weights(problem, totals, threads);
  }
};

}  // namespace

const Backend& backend() {
  static const Reference reference;
  return reference;
}

}  // namespace rapt::reference
