#include "cpu/backends.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "cpu/features.hpp"
#include "cpu/jobs/backward.hpp"
#include "cpu/jobs/jobs.hpp"

namespace rapt::cpu {
namespace {

/// The kernels for each type of work. `single` is null in a build for another kind of processor.
struct Offer {
  const Kernels* single = nullptr;
  const Kernels* twice = nullptr;
  const Kernels* bfloat16 = single;
};

using Needs = std::vector<std::string_view>;

std::optional<std::string> lack_of(std::string_view architecture, const Needs& needs,
                                   const Offer& offer) {
  if (offer.single == nullptr) return text("it needs an ", architecture, " processor");
  std::string lacks;
  for (const std::string_view feature : needs) {
    if (has_feature(feature)) continue;
    lacks += text(lacks.empty() ? "" : ", ", feature);
  }
  if (lacks.empty()) return {};
  return text("this processor or its operating system lacks ", lacks);
}

/// A CPU back end is the kernels of one instruction set, and the features that those use.
class InstructionSet final : public Backend {
 public:
  InstructionSet(std::string_view name, std::string_view architecture, const Needs& needs,
                 const Offer& offer)
      : name_(name),
        offer_(offer),
        lack_(lack_of(architecture, needs, offer)),
        uses_amx_(std::ranges::count(needs, "amx_tile") > 0) {}

  std::string_view name() const override { return name_; }
  DeviceKind device_kind() const override { return DeviceKind::cpu; }

  bool has_its_features() const { return !lack_; }

  /// The request changes the whole process, so one that names another back end never makes it.
  std::optional<std::string> obstacle() const override {
    if (lack_ || !uses_amx_) return lack_;
    static const auto* const refusal = new auto(ask_for_amx());
    return *refusal;
  }

  std::optional<std::string> refusal(const Problem& /*problem*/) const override { return {}; }

  std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs,
                                    int threads) const override {
    return cpu::plan_forward(kernels(problem, outputs.out.tensor.dtype), problem, outputs, threads);
  }

  std::unique_ptr<Job> plan_backward(const Problem& problem, const BackwardArrays& arrays,
                                     int threads) const override {
    return std::make_unique<BackwardJob>(kernels(problem, arrays.out.tensor.dtype), problem, arrays,
                                         threads);
  }

  std::unique_ptr<Job> plan_tangent(const Problem& problem, const TangentArrays& arrays,
                                    int threads) const override {
    return cpu::plan_tangent(kernels(problem, arrays.out.tensor.dtype), problem, arrays, threads);
  }

  std::unique_ptr<Job> plan_backward_tangent(const Problem& problem,
                                             const BackwardTangentArrays& arrays,
                                             int threads) const override {
    return std::make_unique<BackwardJob>(kernels(problem, arrays.backward.out.tensor.dtype),
                                         problem, arrays.backward, threads, &arrays.tangents);
  }

  std::unique_ptr<Job> plan_merge(const Merge& merge, int threads) const override {
    return cpu::plan_merge(kernels(merge.call.sum_type()), merge, threads);
  }

  // The weights need no product but Q Kᵀ, which rounds nothing to bfloat16, so `out` has no say.
  std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen,
                                    int threads) const override {
    return cpu::plan_weights(kernels(problem, problem.q.tensor.dtype), problem, chosen, threads);
  }

  std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                        int threads) const override {
    return cpu::plan_key_weights(kernels(problem, problem.q.tensor.dtype), problem, totals,
                                 threads);
  }

  const Kernels& kernels(DType operands) const {
    return operands == DType::f64    ? *offer_.twice
           : operands == DType::bf16 ? *offer_.bfloat16
                                     : *offer_.single;
  }

 private:
  /// The kernels for bfloat16 round the weights to it, which a finer result would show.
  const Kernels& kernels(const Problem& problem, DType out) const {
    const DType result = problem.first_key ? problem.q.tensor.dtype : out;
    const bool is_one_type = problem.q.tensor.dtype == result && problem.k.tensor.dtype == result;
    return kernels(is_one_type ? result : problem.sum_type());
  }

  std::string_view name_;
  Offer offer_;
  std::optional<std::string> lack_;
  bool uses_amx_;
};

/// Fastest first.
auto list_instruction_sets() {
  // NOLINTBEGIN(misc-const-correctness)
  Offer with_amx;
  Offer with_avx512;
  Offer with_avx2;
  Offer with_neon;
  // NOLINTEND(misc-const-correctness)
#if defined(__x86_64__)
  with_amx = {&avx512::kernels, &avx512_64::kernels, &avx512::amx_kernels};
  with_avx512 = {&avx512::kernels, &avx512_64::kernels,
                 multiplies_pairs_faster() ? &avx512::paired_kernels : &avx512::kernels};
  with_avx2 = {&avx2::kernels, &avx2_64::kernels};
#elif defined(__aarch64__)
  with_neon = {&neon::kernels, &generic64::kernels};
#endif
  const Needs of_avx512 = {"avx512f", "avx512dq", "avx512bw", "avx512vl"};  // These imply AVX2.
  Needs of_amx = of_avx512;
  of_amx.insert(of_amx.end(), {"avx512_bf16", "amx_bf16", "amx_tile"});
  return std::array{
      InstructionSet("cpu-amx", "x86-64", of_amx, with_amx),
      InstructionSet("cpu-avx512", "x86-64", of_avx512, with_avx512),
      InstructionSet("cpu-avx2", "x86-64", {"avx2", "fma", "f16c"}, with_avx2),
      InstructionSet("cpu-neon", "AArch64", {"neon"}, with_neon),
      InstructionSet("cpu-generic", "", {},
                     {.single = &generic::kernels, .twice = &generic64::kernels}),
  };
}

/// Never destroyed, since other threads may still be in a call while the process exits.
const auto& instruction_sets() {
  static const auto* const sets = new auto(list_instruction_sets());
  return *sets;
}

}  // namespace

std::vector<const Backend*> backends() {
  std::vector<const Backend*> all;
  for (const InstructionSet& set : instruction_sets()) all.push_back(&set);
  return all;
}

const Kernels& fastest_kernels(DType operands) {
  const auto& sets = instruction_sets();
  return std::find_if(sets.begin(), sets.end(), [](const auto& set) { return !set.obstacle(); })
      ->kernels(operands);
}

const Kernels& widest_kernels(DType real) {
  return std::ranges::find_if(instruction_sets(), &InstructionSet::has_its_features)->kernels(real);
}

}  // namespace rapt::cpu
