#include "cuda/backends.hpp"

#include "base/text.hpp"
#include "cuda/plan/attention_call.hpp"
#include "cuda/plan/launch_sequences.hpp"

namespace rapt::cuda {
namespace {

using gpu::EntryPoint;

std::optional<std::string> absence_of(Device device) {
  if (device.index >= 0 && device.index < gpu_count()) return Gpu::at(device.index).obstacle();
  return text("there is no ", device, ", as the driver shows ", gpu_count(), " GPUs");
}

/// The back end of one family of kernels.
class Kernels final : public Backend {
 public:
  explicit Kernels(const KernelFamily& family)
      : name_(text("cuda-", family.name)), family_(family) {}

  std::string_view name() const override { return name_; }
  DeviceKind device_kind() const override { return DeviceKind::cuda; }

  std::optional<std::string> obstacle() const override {
    std::optional<std::string> found = machine_obstacle();
    if (found) return found;
    for (int index = gpu_count() - 1; index >= 0; --index) {
      found = obstacle_on({DeviceKind::cuda, index});
      if (!found) break;
    }
    return found;
  }

  std::optional<std::string> refusal(const Problem& problem) const override {
    if (auto found = obstacle_on(problem.device())) return found;
    if (auto found = size_refusal(problem)) return found;
    // A merge has no q.
    return problem.q ? family_.refusal(problem) : std::nullopt;
  }

  std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs,
                                    int /*threads*/) const override {
    const EntryPoint entry = problem.batch.cached     ? EntryPoint::attention_cached
                             : problem.batch.packed() ? EntryPoint::attention_packed
                                                      : EntryPoint::attention;
    return make_job(forward_launches(problem, outputs, target_of(problem)), entry, problem.device(),
                    problem.stream);
  }

  std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                     int /*threads*/) const override {
    const EntryPoint entry = problem.batch.packed() ? EntryPoint::attention_packed_backward
                                                    : EntryPoint::attention_backward;
    return make_job(backward_launches(problem, arrays, target_of(problem)), entry, problem.device(),
                    problem.stream);
  }

  std::unique_ptr<Job> plan_merge(const Merge& merge, int /*threads*/) const override {
    // It has no index, and so no fault to name its entry point.
    return make_job(merge_launches(merge), {}, merge.call.device(), merge.call.stream);
  }

  std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen,
                                    int /*threads*/) const override {
    return make_job(weights_launches(problem, chosen, target_of(problem)), EntryPoint::weights,
                    problem.device(), problem.stream);
  }

  std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                        int /*threads*/) const override {
    return make_job(key_weights_launches(problem, totals, target_of(problem)),
                    EntryPoint::key_weights, problem.device(), problem.stream);
  }

 private:
  std::optional<std::string> obstacle_on(Device device) const {
    if (auto found = absence_of(device)) return found;
    const Gpu& gpu = Gpu::at(device.index);
    const int newer = gpu.limits().architecture - family_.oldest_architecture;
    if (newer == 0 || (newer > 0 && !family_.is_specific)) return {};
    return text("it needs sm_", family_.oldest_architecture,
                family_.is_specific ? ", and " : " or later, and ", device, ", ", gpu.name(),
                ", is sm_", gpu.limits().architecture);
  }

  Target target_of(const Problem& problem) const {
    return {Gpu::at(problem.device().index).limits(), &family_};
  }

  std::string name_;
  const KernelFamily& family_;
};

}  // namespace

std::vector<const Backend*> backends() {
  // Never destroyed, since other threads may still be in a call while the process exits.
  static const auto* const all =
      new std::array{Kernels(sm80_family), Kernels(generic_family), Kernels(sm90_family)};
  return {&all->at(0), &all->at(1), &all->at(2)};
}

std::unique_ptr<Job> plan_write(const CacheWrite& write) {
  const Device device = write.sides[0].cache.tensor.device;
  std::optional<std::string> obstacle = machine_obstacle();
  if (!obstacle) obstacle = absence_of(device);
  if (obstacle) fail<BackendError>("k_cache is on ", device, ", but ", *obstacle);
  return make_job(write_launches(write), EntryPoint::write_cache, device, write.stream);
}

}  // namespace rapt::cuda
