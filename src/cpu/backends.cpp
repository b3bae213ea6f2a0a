#include "cpu/backends.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "cpu/backward_job.hpp"
#include "cpu/features.hpp"
#include "cpu/forward_job.hpp"
#include "cpu/merge_job.hpp"

namespace rapt::cpu {
namespace {

/// A CPU back end is the kernels of one instruction set, and the features that those use.
class InstructionSet final : public Backend {
 public:
  /// `single` is null if this build is for another kind of processor than `architecture`.
  InstructionSet(std::string_view name, std::string_view architecture,
                 std::initializer_list<std::string_view> needs, const Kernels* single,
                 const Kernels* twice = nullptr)
      : name_(name), single_(single), double_(twice) {
    std::string lacks;
    for (const std::string_view feature : needs) {
      if (std::find(features().begin(), features().end(), feature) != features().end()) continue;
      lacks += text(lacks.empty() ? "" : ", ", feature);
    }
    if (single == nullptr) {
      obstacle_ = text("it needs an ", architecture, " processor");
    } else if (!lacks.empty()) {
      obstacle_ = text("this processor or its operating system lacks ", lacks);
    }
  }

  std::string_view name() const override { return name_; }
  DeviceKind device_kind() const override { return DeviceKind::cpu; }
  std::optional<std::string> obstacle() const override { return obstacle_; }

  std::optional<std::string> refusal(const Problem& problem) const override {
    if (problem.sum_type() == DType::f64 && double_ == nullptr) return "it has no float64 kernels";
    return {};
  }

  std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs,
                                    int threads) const override {
    return std::make_unique<ForwardJob>(kernels(problem.sum_type()), problem, outputs, threads);
  }

  std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                     int threads) const override {
    return std::make_unique<BackwardJob>(kernels(problem.sum_type()), problem, arrays, threads);
  }

  std::unique_ptr<Job> plan_merge(const Merge& merge, int threads) const override {
    return cpu::plan_merge(kernels(merge.call.sum_type()), merge, threads);
  }

  const Kernels& kernels(DType sum_type) const {
    return sum_type == DType::f64 ? *double_ : *single_;
  }

 private:
  std::string_view name_;
  const Kernels* single_;
  const Kernels* double_;
  std::optional<std::string> obstacle_;
};

#if defined(__x86_64__)
constexpr const Kernels* avx512_kernels = &avx512::kernels;
constexpr const Kernels* avx2_kernels = &avx2::kernels;
#else
constexpr const Kernels* avx512_kernels = nullptr;
constexpr const Kernels* avx2_kernels = nullptr;
#endif

#if defined(__aarch64__)
constexpr const Kernels* neon_kernels = &neon::kernels;
#else
constexpr const Kernels* neon_kernels = nullptr;
#endif

/// Never destroyed, since other threads may still be in a call while the process exits.
const auto& instruction_sets() {
  static const auto* const sets = new std::array{
      InstructionSet("cpu-avx512", "x86-64",
                     {"avx512f", "avx512dq", "avx512bw", "avx512vl", "avx2", "fma", "f16c"},
                     avx512_kernels),
      InstructionSet("cpu-avx2", "x86-64", {"avx2", "fma", "f16c"}, avx2_kernels),
      InstructionSet("cpu-neon", "AArch64", {"neon"}, neon_kernels),
      InstructionSet("cpu-generic", "", {}, &generic::kernels, &generic64::kernels),
  };
  return *sets;
}

}  // namespace

std::vector<const Backend*> backends() {
  std::vector<const Backend*> all;
  for (const InstructionSet& set : instruction_sets()) all.push_back(&set);
  return all;
}

const Kernels& widest_kernels() {
  const auto& sets = instruction_sets();
  return std::find_if(sets.begin(), sets.end(), [](const auto& set) { return !set.obstacle(); })
      ->kernels(DType::f32);
}

}  // namespace rapt::cpu
