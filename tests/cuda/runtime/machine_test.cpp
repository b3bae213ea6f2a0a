// What is said of machines on which something is missing, old or broken.
#include <array>
#include <thread>

#include "cuda/runtime/library.hpp"
#include "cuda/runtime/report.hpp"
#include "process.hpp"

namespace rapt::test {
namespace {

using cuda::Gpu;
using cuda::machine_obstacle;

TEST(Machine, ReportsAllAndMakesNoContext) {
  on_scripted_machine([](Script& script) {
    script.version = 13020;
    script.architectures = {70, 86};
    const cuda::Report report = cuda::report();
    EXPECT_EQ(report.obstacle, std::nullopt);
    const cuda::LibraryReport driver = report.driver.value_or(cuda::LibraryReport{});
    const cuda::LibraryReport nvrtc = report.nvrtc.value_or(cuda::LibraryReport{});
    EXPECT_EQ(driver.path, scripted("driver/libscripted.so"));
    EXPECT_EQ(driver.version, "13.2");
    EXPECT_EQ(nvrtc.path, scripted("cu13/libnvrtc.so.13"));
    EXPECT_EQ(nvrtc.version, "13.1");
    EXPECT_EQ(report.cache_folder, cuda::setting("RAPT_CACHE_DIR"));
    ASSERT_EQ(report.gpus.size(), 2);
    EXPECT_TRUE(says(report.gpus[0].obstacle, {"cuda:0 (Card 0) is sm_70", "needs sm_75"}));
    const cuda::GpuReport& gpu = report.gpus[1];
    EXPECT_EQ(gpu.obstacle, std::nullopt);
    EXPECT_EQ(gpu.name, "Card 1");
    EXPECT_EQ(gpu.memory_bytes, std::size_t{12} << 30);
    EXPECT_EQ(gpu.multiprocessors, 28);
    EXPECT_EQ(gpu.limits.architecture, 86);
    EXPECT_EQ(gpu.limits.shared_per_block, 99 << 10);
    EXPECT_EQ(gpu.limits.shared_per_multiprocessor, 100 << 10);
    EXPECT_EQ(script.retains, 0);
  });
}

TEST(Machine, WithoutADriverBlamesTheVariableAndStillReportsNvrtc) {
  on_scripted_machine([](Script&) {
    set("RAPT_CUDA_DRIVER", scripted("absent"));
    const cuda::Report report = cuda::report();
    EXPECT_TRUE(says(report.obstacle, {"RAPT_CUDA_DRIVER names " + scripted("absent")}));
    EXPECT_FALSE(report.driver);
    EXPECT_TRUE(report.nvrtc);
    EXPECT_EQ(cuda::gpu_count(), 0);
    EXPECT_TRUE(says(error_of([] { Gpu::at(0); }), {"RAPT_CUDA_DRIVER"}));
  });
  on_scripted_machine([](Script&) {
    set("RAPT_CUDA_DRIVER", scripted("cu12/libnvrtc.so.12"));
    EXPECT_TRUE(says(machine_obstacle(), {"RAPT_CUDA_DRIVER", "no function cuInit"}));
  });
}

TEST(Machine, WithoutNvrtcStillReportsTheGpus) {
  on_scripted_machine([](Script&) {
    set("RAPT_NVRTC", scripted("absent"));
    const cuda::Report report = cuda::report();
    EXPECT_TRUE(says(report.obstacle, {"RAPT_NVRTC"}));
    EXPECT_FALSE(report.nvrtc);
    ASSERT_EQ(report.gpus.size(), 1);
    EXPECT_EQ(report.gpus[0].obstacle, report.obstacle);
    EXPECT_TRUE(says(error_of([] { Gpu::at(0).load({"kernel", ""}, 32, 0); }), {"RAPT_NVRTC"}));
    EXPECT_TRUE(says(error_of([] { cuda::compile({"kernel", ""}, 80); }), {"RAPT_NVRTC"}));
  });
}

TEST(Machine, ExplainsAnOldDriver) {
  on_scripted_machine([](Script& script) {
    script.version = 11080;
    EXPECT_TRUE(says(machine_obstacle(), {"serves CUDA 11.8", "release 525"}));
  });
  on_scripted_machine([](Script& script) {
    script.version = 12080;
    EXPECT_TRUE(says(machine_obstacle(), {"serves CUDA 12.8", "NVRTC 13.1", "nvrtc-cu12"}));
  });
}

TEST(Machine, ExplainsADriverThatDoesNotStart) {
  const auto expect_words = [](CUresult failure, std::string_view words) {
    on_scripted_machine([&](Script& script) {
      set("CUDA_VISIBLE_DEVICES", "7");
      script.failures["cuInit"] = failure;
      EXPECT_TRUE(says(machine_obstacle(), {words}));
      EXPECT_TRUE(cuda::report().driver);
      EXPECT_EQ(cuda::gpu_count(), 0);
    });
  };
  expect_words(CUDA_ERROR_NO_DEVICE, "no GPU, with CUDA_VISIBLE_DEVICES=7");
  expect_words(CUDA_ERROR_STUB_LIBRARY, "libscripted.so is a toolkit's stub");
  expect_words(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, "restart the machine");
  expect_words(CUDA_ERROR_NOT_INITIALIZED, "\"spawn\"");
  expect_words(CUDA_ERROR_UNKNOWN, "did not start: as scripted (CUDA_ERROR_SCRIPTED)");
}

TEST(Machine, ExplainsAGpuThatDoesNotAnswer) {
  on_scripted_machine([](Script& script) {
    script.failures["cuDeviceGetName"] = CUDA_ERROR_UNKNOWN;
    const cuda::Report report = cuda::report();
    EXPECT_TRUE(says(report.obstacle, {"cuDeviceGetName failed on cuda:0"}));
    EXPECT_TRUE(says(report.gpus.at(0).obstacle, {"cuDeviceGetName failed on cuda:0"}));
  });
}

TEST(Machine, ExplainsAGpuThatIsNewerThanNvrtc) {
  on_scripted_machine([](Script& script) {
    set("RAPT_NVRTC", scripted("cu12/libnvrtc.so.12"));
    script.architectures = {120};
    EXPECT_TRUE(says(machine_obstacle(), {"is sm_120", "NVRTC 12.1", "nvidia-cuda-nvrtc==13.*"}));
  });
}

TEST(Machine, NamesAGpuThatIsNotThere) {
  on_scripted_machine([](Script&) {
    EXPECT_TRUE(says(error_of([] { Gpu::at(1); }), {"no cuda:1", "shows 1 GPU."}));
    EXPECT_TRUE(says(error_of([] { Gpu::at(-1); }), {"no cuda:-1"}));
  });
}

TEST(Machine, ThreadsThatStartAtOnceShareOneGpu) {
  on_scripted_machine([](Script&) {
    std::array<const Gpu*, 8> found{};
    std::vector<std::thread> threads;
    threads.reserve(found.size());
    for (const Gpu*& gpu : found) threads.emplace_back([&gpu] { gpu = &Gpu::at(0); });
    for (std::thread& thread : threads) thread.join();
    for (const Gpu* gpu : found) EXPECT_EQ(gpu, &Gpu::at(0));
  });
}

TEST(Machine, IsNotTouchedUntilAGpuIsNeeded) {
  in_child([] {
    set("RAPT_CUDA_DRIVER", scripted("driver/libscripted.so"));
    cuda::set_nvrtc_folders({scripted("cu13")});
    EXPECT_TRUE(Gpu::in_use().empty());
    EXPECT_FALSE(cuda::Library::is_loaded("libscripted.so"));
    EXPECT_FALSE(cuda::Library::is_loaded("libnvrtc.so.13"));
    EXPECT_EQ(cuda::gpu_count(), 1);
    EXPECT_TRUE(cuda::Library::is_loaded("libscripted.so"));
  });
}

TEST(Machine, AForkedChildGetsErrorsAndLeavesTheDriverAlone) {
  on_scripted_machine([](Script& script) {
    Gpu& gpu = Gpu::at(0);
    auto mapped = gpu.mapped_memory(8);
    void* memory = gpu.allocate(8, nullptr);
    in_child([&] {
      EXPECT_TRUE(says(cuda::report().obstacle, {"forked", "\"spawn\""}));
      EXPECT_TRUE(says(error_of([] { Gpu::at(0); }), {"forked"}));
      EXPECT_TRUE(says(error_of([&] { gpu.wait_for_all(); }), {"forked"}));
      EXPECT_TRUE(says(error_of([] { cuda::compile({"kernel", ""}, 80); }), {"forked"}));
      EXPECT_TRUE(Gpu::in_use().empty());
      mapped.reset();
      gpu.release(memory, nullptr);
      EXPECT_EQ(script.allocations, 2);
    });
    gpu.release(memory, nullptr);
    EXPECT_EQ(script.allocations, 1);
  });
}

TEST(Machine, AChildKeepsTheObstacleOfADriverThatNeverStarted) {
  on_scripted_machine([](Script& script) {
    script.architectures.clear();
    EXPECT_TRUE(says(machine_obstacle(), {"shows no GPU"}));
    in_child([] { EXPECT_TRUE(says(machine_obstacle(), {"shows no GPU"})); });
  });
}

}  // namespace
}  // namespace rapt::test
