// What keeps cuda-sm90 from doing harm: its record of hardware runs, its self-check and its
// fallback.
#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "base/text.hpp"
#include "base/warning.hpp"
#include "core/validate.hpp"
#include "cuda/backends.hpp"
#include "cuda/plan/named_variant.hpp"
#include "cuda/plan/proofs.hpp"
#include "dispatch/choose.hpp"
#include "dispatch/sample.hpp"
#include "process.hpp"

namespace rapt::test {
namespace {

constexpr Device first_gpu{DeviceKind::cuda, 0};

/// As ptxas words them.
constexpr std::string_view serialised =
    "ptxas info    : (C7512) Potential Performance Loss: wgmma.mma_async instructions are "
    "serialized due to insufficient register resources for the function 'rapt_forward'";
constexpr std::string_view injected =
    "ptxas info    : (C7519) warpgroup.arrive is injected in around line 63 by compiler to allow "
    "use of registers in GMMA in function 'rapt_forward'";

const Backend& hopper_backend() { return *cuda::backends().front(); }

/// A scripted H100, whose compiler says `log` of each kernel for sm_90a.
class ScriptedHopper {
 public:
  ScriptedHopper(Script& script, std::string_view log) : script_(script) {
    script.architectures = {90};
    // The forward kernel of head size 64 has 512 threads.
    set("SCRIPTED_LOG",
        text("ptxas info    : 0 bytes gmem\n", log, "\nptxas info    : Used 128 registers"));
    set_warning_handler([](const std::string& message) { warnings.push_back(message); });
  }

  Problem problem(Index channels = 64) {
    const TensorView array = sample_.array(DType::bf16, {300, 2, channels});
    return describe({array, array, array}, {});
  }

  /// Whether the last kernel of a forward pass has a producer, and so 384 threads or more.
  bool runs_own_kernel(const Backend& backend, Index channels = 64) {
    run_forward(backend, problem(channels), sample_, DType::bf16);
    EXPECT_GT(script_.last_launch.threads, 0);
    return script_.last_launch.threads >= 384;
  }

  auto own_kernels_loaded() const {
    return std::ranges::count_if(
        script_.images, [](const std::string& image) { return image.starts_with("sm_90a"); });
  }

  static inline std::vector<std::string> warnings;

 private:
  Script& script_;
  Sample sample_{first_gpu};
};

TEST(Hopper, IsNotCompiledUntilItIsNamedOrProved) {
  on_scripted_machine([](Script& script) {
    ScriptedHopper gpu(script, "");
    // Each back end that is tried then fails its self-check, once it has loaded one kernel.
    script.failures["cuLaunchKernel"] = CUDA_ERROR_INVALID_VALUE;
    const auto fails = [&](Family family, const Overrides& overrides) {
      return error_of([&] { explain_choice(registry(), gpu.problem(), family, overrides); });
    };
    cuda::use_proofs("");
    for (const Family family : {Family::forward, Family::backward}) {
      EXPECT_TRUE(says(fails(family, {}), {"cuda-sm80: its"}));
      EXPECT_TRUE(says(fails(family, {.argument = "cuda-sm80"}), {"These can run: cuda-sm90"}));
    }
    EXPECT_EQ(gpu.own_kernels_loaded(), 0);

    cuda::use_proofs(cuda::proof_row(Pass::forward));
    EXPECT_TRUE(fails(Family::backward, {}));
    EXPECT_EQ(gpu.own_kernels_loaded(), 0);
    EXPECT_TRUE(says(fails(Family::forward, {}), {"cuda-sm90: its"}));
    EXPECT_EQ(gpu.own_kernels_loaded(), 1);
    EXPECT_TRUE(says(fails(Family::backward, {.argument = "cuda-sm90"}), {"self-check"}));
  });
}

TEST(Hopper, ChecksItsOwnKernelsOnTwoBlocksWhateverTheCompilerSays) {
  on_scripted_machine([](Script& script) {
    ScriptedHopper gpu(script, serialised);
    const auto compiled_by = [&](Family family) {
      self_check_on_gpu(hopper_backend(), family, first_gpu, {});
      const std::vector<std::string> kernels = std::exchange(script.kernels, {});
      return std::multiset(kernels.begin(), kernels.end());
    };
    using Kernels = std::multiset<std::string>;
    EXPECT_EQ(compiled_by(Family::forward),
              (Kernels{"rapt_forward", "rapt_place", "rapt_schedule", "rapt_decode",
                       "rapt_decode_wide", "rapt_merge_splits"}));
    EXPECT_EQ(compiled_by(Family::backward),
              (Kernels{"rapt_prepare_rows", "rapt_all_gradients", "rapt_finish_query_sums"}));
    EXPECT_EQ(compiled_by(Family::tangent),
              (Kernels{"rapt_forward_tangent", "rapt_finish_tangent_rows",
                       "rapt_query_gradients_tangent", "rapt_key_gradients_tangent"}));
    EXPECT_TRUE(gpu.runs_own_kernel(*hopper_backend().on_two_blocks()));
    EXPECT_EQ(script.last_launch.blocks, 2);
    EXPECT_TRUE(ScriptedHopper::warnings.empty());
  });
}

TEST(Hopper, HasASelfCheckThatWrapsTheRingsAndOutnumbersTheBlocksOfAnyTiling) {
  on_scripted_machine([](Script& script) {
    const ScriptedHopper gpu(script, "");
    script.failures["cuLaunchKernel"] = CUDA_ERROR_INVALID_VALUE;
    self_check_on_gpu(hopper_backend(), Family::forward, first_gpu, {});
    // The first maps are those of q and k, whose axes are the channel, the head and the token.
    const std::vector q = script.mapped_sizes.at(0);
    const std::vector k = script.mapped_sizes.at(1);
    const auto rows = static_cast<int>(q[2] * q[1] / k[1]);
    const auto keys = static_cast<int>(k[2]);
    const auto channels = static_cast<int>(q[0]);
    for (const auto& [kernel, owned, visited] :
         {std::tuple{"forward", rows, keys}, std::tuple{"all_gradients", keys, rows}}) {
      const std::vector shapes = cuda::legal_shapes(
          {90, kernel, DType::bf16, DType::bf16, {channels, channels}, {}, "sm90"});
      EXPECT_FALSE(shapes.empty());
      for (const cuda::TileShape& shape : shapes) {
        EXPECT_GT(visited, shape.stages * shape.tile) << kernel;
        EXPECT_GT(owned, 2 * cuda::Tiling{shape}.block_rows()) << kernel;
      }
    }
  });
}

TEST(Hopper, GivesSerialisedKernelsCallsToAmperesWithOneWarning) {
  on_scripted_machine([](Script& script) {
    // The second process has a compiler that says nothing, and the first one's cache.
    for (const std::string_view log : {serialised, std::string_view()}) {
      in_child([&] {
        ScriptedHopper gpu(script, log);
        EXPECT_FALSE(gpu.runs_own_kernel(hopper_backend()));
        EXPECT_FALSE(gpu.runs_own_kernel(hopper_backend(), 128));
        script.images.clear();
        EXPECT_FALSE(gpu.runs_own_kernel(hopper_backend()));
        EXPECT_TRUE(script.images.empty());

        set("SCRIPTED_LOG", "");
        EXPECT_TRUE(gpu.runs_own_kernel(hopper_backend(), 192));
        ASSERT_EQ(ScriptedHopper::warnings.size(), 1U);
        EXPECT_TRUE(says(ScriptedHopper::warnings[0], {"cuda-sm90", "cuda-sm80"}));
        EXPECT_TRUE(ScriptedHopper::warnings[0].ends_with(text("It said: ", serialised)));
      });
    }
  });
}

TEST(Hopper, KeepsAKernelToWhichTheCompilerOnlyAddedAFence) {
  on_scripted_machine([](Script& script) {
    ScriptedHopper gpu(script, injected);
    EXPECT_TRUE(gpu.runs_own_kernel(hopper_backend()));
    EXPECT_TRUE(ScriptedHopper::warnings.empty());
  });
}

TEST(Hopper, HasAProofThatCoversItsOwnSourceAlone) {
  const std::string row = cuda::proof_row(Pass::backward);
  const auto row_after_changing = [](std::string_view name) {
    std::vector copy(cuda::embedded_headers().begin(), cuda::embedded_headers().end());
    const auto found = std::ranges::find(copy, name, &cuda::Header::name);
    copy.at(found - copy.begin()).text = "";
    return cuda::proof_row(Pass::backward, copy);
  };
  EXPECT_NE(row_after_changing("cuda/device/sm90/primitives.hpp"), row);
  EXPECT_NE(row_after_changing("portable/hopper.hpp"), row);
  EXPECT_EQ(row_after_changing("cuda/device/score/stage.hpp"), row);
}

}  // namespace
}  // namespace rapt::test
