// What a Gpu asks of the driver.
#include "cuda/runtime/gpu.hpp"

#include <algorithm>

#include "cuda/jit/kernel_cache.hpp"
#include "process.hpp"
#include "rapt/error.hpp"
#include "support/allocations.hpp"

namespace rapt::test {
namespace {

using cuda::Gpu;
using Images = std::vector<std::string>;

cuda::Source source() { return {"kernel", "text"}; }

void launch(Gpu& gpu, const cuda::Kernel& kernel, void* stream = nullptr) {
  const int argument = 42;
  gpu.launch(kernel, 7, std::as_bytes(std::span(&argument, 1)), stream);
}

TEST(GpuCalls, LaunchOnTheGivenGpuAndStreamAndRestoreTheContext) {
  on_scripted_machine([](Script& script) {
    script.architectures = {80, 80};
    script.contexts = {0};
    Gpu& gpu = Gpu::at(1);
    int stream = 0;
    launch(gpu, gpu.load(source(), 128, 99 << 10), &stream);
    EXPECT_EQ(script.last.gpu, 1);
    EXPECT_EQ(script.last.stream, &stream);
    EXPECT_EQ(script.last.blocks, 7);
    EXPECT_EQ(script.last.threads, 128);
    EXPECT_EQ(script.last.shared_bytes, 99 << 10);
    EXPECT_EQ(script.last.argument, 42);
    EXPECT_EQ(script.contexts, std::vector{0});
    EXPECT_EQ(script.retains, 1);
    EXPECT_EQ(Gpu::in_use(), std::vector{&gpu});
  });
}

TEST(GpuCalls, LaunchWithoutAllocatingOrPushingACurrentContext) {
  on_scripted_machine([](Script& script) {
    script.contexts = {0};
    const cuda::Kernel kernel = Gpu::at(0).load(source(), 32, 0);
    EXPECT_EQ(allocations_in([&] { launch(Gpu::at(0), kernel); }), 0);
    EXPECT_EQ(script.pushes, 0);
  });
}

TEST(GpuCalls, NameWhatFailedAndCleanUp) {
  on_scripted_machine([](Script& script) {
    script.failures["cuModuleGetFunction"] = CUDA_ERROR_NOT_FOUND;
    EXPECT_EQ(error_of([] { Gpu::at(0).load(source(), 32, 0); }),
              "cuModuleGetFunction failed on cuda:0: as scripted (CUDA_ERROR_SCRIPTED).");
    EXPECT_EQ(script.modules, 0);
    EXPECT_TRUE(script.contexts.empty());
    EXPECT_EQ(script.capture_mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
    EXPECT_EQ(cuda::CacheEntry(cuda::recipe_for(source(), 80)).read(), std::nullopt);
    EXPECT_TRUE(says(error_of([] { Gpu::at(0).load(source(), 32, 100 << 10); }),
                     {"needs 102400 bytes of shared memory", "at most 101376"}));
  });
}

TEST(GpuCalls, CompileForTheGpuOrTheFirstOfItsFamily) {
  on_scripted_machine([](Script& script) {
    script.architectures = {75, 89, 103, 121};
    for (int index = 0; index < cuda::gpu_count(); ++index) Gpu::at(index).load(source(), 32, 0);
    EXPECT_EQ(script.images, (Images{"sm_75 #1", "sm_89 #2", "sm_100 #3", "sm_120 #4"}));
  });
}

TEST(GpuCalls, CompileOnlyWhatTheCacheCannotSupply) {
  on_scripted_machine([](Script& script) {
    const auto offered = [&] {
      script.images.clear();
      Gpu::at(0).load(source(), 32, 0);
      return script.images;
    };
    EXPECT_EQ(offered(), Images{"sm_80 #1"});
    EXPECT_EQ(offered(), Images{"sm_80 #1"});

    write_file(cuda::CacheEntry(cuda::recipe_for(source(), 80)).path(), std::string(100, 'x'));
    EXPECT_EQ(offered(), Images{"sm_80 #2"});
    EXPECT_EQ(offered(), Images{"sm_80 #2"});

    script.refused_image = "sm_80 #2";
    EXPECT_EQ(offered(), (Images{"sm_80 #2", "sm_80 #3"}));
    EXPECT_EQ(offered(), Images{"sm_80 #3"});
  });
}

TEST(GpuCalls, EncodeATensorMapInTheGpusContext) {
  on_scripted_machine([](Script& script) {
    cuda::TensorLayout layout{&script, true, {64, 2, 70, 3}, {128, 256, 17920}, {64, 2, 32, 1}};
    const auto encoded = [&] {
      const gpu::TensorMap map = Gpu::at(0).map(layout);
      EXPECT_EQ(map.opaque[0], reinterpret_cast<std::uintptr_t>(&script));
      return std::vector(map.opaque + 1, map.opaque + 13);
    };
    EXPECT_EQ(encoded(), (std::vector<std::uint64_t>{CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 64, 2, 70, 3,
                                                     128, 256, 17920, 64, 2, 32, 1}));
    layout.is_bfloat16 = false;
    EXPECT_EQ(encoded().front(), CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
    EXPECT_TRUE(script.contexts.empty());
    script.failures["cuTensorMapEncodeTiled"] = CUDA_ERROR_INVALID_VALUE;
    EXPECT_TRUE(says(error_of([&] { encoded(); }), {"cuTensorMapEncodeTiled failed on cuda:0"}));
  });
}

TEST(GpuCalls, AllocateAndFillInAStreamsOrder) {
  on_scripted_machine([](Script& script) {
    Gpu& gpu = Gpu::at(0);
    int stream = 0;
    const auto was_on_stream = [&] { return std::exchange(script.last, {}).stream == &stream; };
    auto* memory = static_cast<char*>(gpu.allocate(3, &stream));
    EXPECT_TRUE(was_on_stream());
    gpu.fill_with_zeros(memory, 2, &stream);
    EXPECT_TRUE(was_on_stream());
    gpu.upload(memory, "ab", 1, &stream);
    EXPECT_TRUE(was_on_stream());
    EXPECT_EQ(std::string(memory, 3), std::string("a\0\xff", 3));
    gpu.release(memory, &stream);
    EXPECT_TRUE(was_on_stream());
    gpu.wait_for(&stream);
    EXPECT_TRUE(was_on_stream());
    EXPECT_EQ(script.allocations, 0);
  });
}

/// A BackendError in a self-check would drop the back end for good.
TEST(GpuCalls, BlameNoBackEndForWantOfMemory) {
  on_scripted_machine([](Script& script) {
    script.failures["cuMemHostAlloc"] = CUDA_ERROR_OUT_OF_MEMORY;
    EXPECT_THROW(Gpu::at(0).mapped_memory(8), OutOfMemoryError);
  });
}

TEST(GpuCalls, AllocateNullOnlyForWantOfMemory) {
  on_scripted_machine([](Script& script) {
    EXPECT_NE(Gpu::at(0).allocate(0, nullptr), nullptr);
    script.failures["cuMemAllocAsync"] = CUDA_ERROR_OUT_OF_MEMORY;
    EXPECT_EQ(Gpu::at(0).allocate(8, nullptr), nullptr);
    script.failures["cuMemAllocAsync"] = CUDA_ERROR_ILLEGAL_ADDRESS;
    EXPECT_TRUE(says(error_of([] { Gpu::at(0).allocate(8, nullptr); }), {"cuMemAllocAsync"}));
  });
  on_scripted_machine([](Script& script) {
    script.has_pools = false;
    EXPECT_TRUE(says(error_of([] { Gpu::at(0).allocate(8, nullptr); }), {"an allocator"}));
  });
}

TEST(GpuCalls, SpoilNoOtherThreadsCapture) {
  on_scripted_machine([](Script& script) {
    script.is_capturing = true;
    Gpu& gpu = Gpu::at(0);
    launch(gpu, gpu.load(source(), 32, 0));
    gpu.release(gpu.allocate(8, nullptr), nullptr);
    gpu.wait_for(nullptr);
    auto mapped = gpu.mapped_memory(64);
    EXPECT_EQ(std::count(mapped.get(), mapped.get() + 64, std::byte{0}), 64);
    mapped.reset();
    EXPECT_EQ(script.allocations, 0);
    EXPECT_EQ(script.capture_mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
  });
}

TEST(GpuCalls, RefuseToCaptureAnUpload) {
  on_scripted_machine([](Script& script) {
    script.is_capturing = true;
    char byte = 0;
    EXPECT_TRUE(says(error_of([&] { Gpu::at(0).upload(&byte, "a", 1, nullptr); }), {"captured"}));
  });
}

TEST(GpuCalls, TellWhetherAStreamIsCapturing) {
  on_scripted_machine([](Script& script) {
    EXPECT_FALSE(Gpu::at(0).is_capturing(nullptr));
    script.is_capturing = true;
    EXPECT_TRUE(Gpu::at(0).is_capturing(nullptr));
    script.failures["cuStreamIsCapturing"] = CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    EXPECT_TRUE(Gpu::at(0).is_capturing(nullptr));
  });
}

}  // namespace
}  // namespace rapt::test
