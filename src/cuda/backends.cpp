#include "cuda/backends.hpp"

#include <atomic>

#include "base/text.hpp"
#include "base/warning.hpp"
#include "cuda/plan/attention_call.hpp"
#include "cuda/plan/launch_sequences.hpp"
#include "cuda/plan/proofs.hpp"

namespace rapt::cuda {
namespace {

using gpu::EntryPoint;

std::optional<std::string> absence_of(Device device) {
  if (device.index >= 0 && device.index < gpu_count()) return Gpu::at(device.index).obstacle();
  return text("there is no ", device, ", as the driver shows ", gpu_count(), " GPUs");
}

/// How a back end departs from running its family on the whole GPU.
struct Departures {
  /// The family that takes a call if the compiler has serialised one of its kernels.
  const KernelFamily* fallback = nullptr;
  std::optional<int> multiprocessors{};
};

/// The back end of one family of kernels.
class Kernels : public Backend {
 public:
  explicit Kernels(const KernelFamily& family, const Departures& departures = {})
      : name_(text("cuda-", family.name)), family_(family), departures_(departures) {}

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
    return job_for(problem, entry, [&](const Target& target) {
      return forward_launches(problem, outputs, target);
    });
  }

  std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                     int /*threads*/) const override {
    const EntryPoint entry = problem.batch.packed() ? EntryPoint::attention_packed_backward
                                                    : EntryPoint::attention_backward;
    return job_for(problem, entry, [&](const Target& target) {
      return backward_launches(problem, arrays, target);
    });
  }

  std::unique_ptr<Job> plan_tangent(const Problem& problem, const TangentArrays& arrays,
                                    int /*threads*/) const override {
    const EntryPoint entry = problem.batch.packed() ? EntryPoint::attention_packed_tangent
                                                    : EntryPoint::attention_tangent;
    return job_for(problem, entry,
                   [&](const Target& target) { return tangent_launches(problem, arrays, target); });
  }

  std::unique_ptr<Job> plan_backward_tangent(const Problem& problem,
                                             const BackwardTangentArrays& arrays,
                                             int /*threads*/) const override {
    const EntryPoint entry = problem.batch.packed() ? EntryPoint::attention_packed_backward_tangent
                                                    : EntryPoint::attention_backward_tangent;
    return job_for(problem, entry, [&](const Target& target) {
      return backward_tangent_launches(problem, arrays, target);
    });
  }

  std::unique_ptr<Job> plan_merge(const Merge& merge, int /*threads*/) const override {
    // A merge has no index, and so no fault to name its entry point.
    return make_job(merge_launches(merge), {}, merge.call.device(), merge.call.stream);
  }

  std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen,
                                    int /*threads*/) const override {
    return job_for(problem, EntryPoint::weights,
                   [&](const Target& target) { return weights_launches(problem, chosen, target); });
  }

  std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                        int /*threads*/) const override {
    return job_for(problem, EntryPoint::key_weights, [&](const Target& target) {
      return key_weights_launches(problem, totals, target);
    });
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

  template <class LaunchesFor>
  std::unique_ptr<Job> job_for(const Problem& problem, EntryPoint entry,
                               const LaunchesFor& launches_for) const {
    Limits limits = Gpu::at(problem.device().index).limits();
    limits.multiprocessors = departures_.multiprocessors.value_or(limits.multiprocessors);
    Fallback fallback;
    if (departures_.fallback != nullptr) {
      fallback = [&](const std::string& complaint) {
        warn_once(complaint);
        return launches_for({limits, departures_.fallback});
      };
    }
    return make_job(launches_for({limits, &family_}), entry, problem.device(), problem.stream,
                    fallback);
  }

  void warn_once(const std::string& complaint) const {
    if (has_warned_.exchange(true)) return;
    issue_warning(text("NVRTC has serialised a kernel of ", name_,
                       ", so calls that need such a kernel run on those of cuda-",
                       departures_.fallback->name,
                       ". Another release of NVRTC may not. It said: ", complaint));
  }

  std::string name_;
  const KernelFamily& family_;
  Departures departures_;
  mutable std::atomic<bool> has_warned_ = false;
};

/// A hang or a trap in these would destroy the context that the caller's other libraries share.
class HopperKernels final : public Kernels {
 public:
  HopperKernels() : Kernels(sm90_family, {.fallback = &sm80_family}) {}

  std::optional<std::string_view> reservation(Pass pass) const override {
    if (is_proved(pass)) return {};
    return "it has not yet passed on a real GPU, and so runs only when named";
  }

  const Backend* on_two_blocks() const override { return &on_two_blocks_; }

 private:
  /// This back end has no fallback, or a self-check could pass without running what it vouches for.
  Kernels on_two_blocks_{sm90_family, {.multiprocessors = 2}};
};

std::unique_ptr<Job> plan_on_cache(LaunchSequence launches, Device device, const Stream& stream) {
  std::optional<std::string> obstacle = machine_obstacle();
  if (!obstacle) obstacle = absence_of(device);
  if (obstacle) fail<BackendError>("k_cache is on ", device, ", but ", *obstacle);
  return make_job(std::move(launches), EntryPoint::write_cache, device, stream);
}

}  // namespace

std::vector<const Backend*> backends() {
  struct All {
    HopperKernels sm90;
    Kernels sm80{sm80_family};
    Kernels generic{generic_family};
  };
  // Never destroyed, since other threads may still be in a call while the process exits.
  static const auto* const all = new All();
  return {&all->sm90, &all->sm80, &all->generic};
}

std::unique_ptr<Job> plan_write(const CacheWrite& write) {
  return plan_on_cache(write_launches(write), write.sides[0].cache.tensor.device, write.stream);
}

std::unique_ptr<Job> plan_append(const Append& step) {
  return plan_on_cache(append_launches(step), step.device(), step.stream);
}

}  // namespace rapt::cuda
