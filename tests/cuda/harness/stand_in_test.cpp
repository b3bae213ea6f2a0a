// The stand-in refuses what a real driver refuses, and is as late as one may be.
#include <gmock/gmock.h>

#include <array>
#include <bit>
#include <thread>
#include <utility>

#include "cuda/jit/compiler.hpp"
#include "harness/subjects.hpp"
#include "support/fixtures.hpp"

namespace rapt::test {
namespace {

using subject::Small;

CUstream handle_of(const Stream& stream) { return static_cast<CUstream>(stream.handle()); }

/// It has a word of mapped memory, to which a launch appends a digit.
class StandIn : public testing::Test {
 protected:
  void SetUp() override {
    RAPT_CALL_DRIVER(cuMemHostAlloc, reinterpret_cast<void**>(&word), 4, CU_MEMHOSTALLOC_DEVICEMAP);
    *word = 0;
  }
  void TearDown() override { RAPT_CALL_DRIVER(cuMemFreeHost, word); }

  CUresult append(int digit, void* to_stream, const Shape& shape = {}) const {
    return launch(function, shape, Small{word, digit}, to_stream);
  }

  InContext context{hopper};
  CUfunction function = subject_named("append");
  Stream stream{hopper};
  std::uint32_t* word = nullptr;
};

using StandInDeathTest = StandIn;

TEST_F(StandIn, ShowsFourKindsOfGpu) {
  const auto attribute = [](CUdevice_attribute which, int gpu) {
    int value = 0;
    RAPT_CALL_DRIVER(cuDeviceGetAttribute, &value, which, gpu);
    return value;
  };
  std::vector<std::array<int, 2>> shown;
  for (const int gpu : {hopper, ampere, consumer_ampere, turing}) {
    shown.push_back({10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, gpu) +
                         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, gpu),
                     attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu) >> 10});
  }
  EXPECT_EQ(shown, (decltype(shown){{90, 227}, {80, 163}, {86, 99}, {75, 64}}));
  EXPECT_TRUE(faults("no GPU 4", [] { InContext(4); }));
}

TEST_F(StandIn, NeedsTheRightContextOnEachThread) {
  std::thread([&] { EXPECT_EQ(append(1, nullptr), CUDA_ERROR_INVALID_CONTEXT); }).join();
  const Stream foreign(ampere);
  EXPECT_EQ(append(1, foreign.handle()), CUDA_ERROR_INVALID_HANDLE);
  const InContext other(ampere);
  EXPECT_EQ(append(1, nullptr), CUDA_ERROR_INVALID_HANDLE);
}

TEST_F(StandIn, RefusesLaunchesThatDoNotFit) {
  for (const Shape& shape : {Shape{0}, {1U << 31}, {1, 0}, {1, 96}, {1, 2048}, {1, 32, 49153}}) {
    EXPECT_EQ(append(1, nullptr, shape), CUDA_ERROR_INVALID_VALUE);
  }
  EXPECT_EQ(append(1, nullptr, {1, 64, 49152}), CUDA_SUCCESS);
  EXPECT_TRUE(faults("4097 bytes", [] { subject_named("take_too_much"); }));
  EXPECT_TRUE(faults("no kernel absent", [] { subject_named("absent"); }));
}

TEST_F(StandIn, GivesMoreSharedMemoryUpToTheGpusLimit) {
  const InContext small(consumer_ampere);
  function = subject_named("append", consumer_ampere);
  const auto opt_in = [&](int bytes) {
    return RAPT_DRIVER(cuFuncSetAttribute)(function,
                                           CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes);
  };
  EXPECT_EQ(opt_in((99 << 10) + 1), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(opt_in(99 << 10), CUDA_SUCCESS);
  EXPECT_EQ(append(1, nullptr, {1, 32, (99 << 10) + 1}), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(append(1, nullptr, {1, 32, 99 << 10}), CUDA_SUCCESS);
  RAPT_CALL_DRIVER(cuCtxSynchronize);
}

TEST_F(StandIn, LoadsOnlyItsOwnImagesForThisGpu) {
  const auto load = [](const std::string& image) {
    CUmodule loaded = nullptr;
    return RAPT_DRIVER(cuModuleLoadData)(&loaded, image.data());
  };
  std::string stale = subjects_for(90);
  stale[24] ^= 1;  // The fingerprint.
  EXPECT_EQ(load(stale), CUDA_ERROR_INVALID_IMAGE);
  EXPECT_EQ(load("text"), CUDA_ERROR_INVALID_IMAGE);
  EXPECT_EQ(load(subjects_for(80)), CUDA_ERROR_NO_BINARY_FOR_GPU);
}

TEST_F(StandIn, BuildsTheHeadersThatItIsHandedAndTellsTheLog) {
  const cuda::Source source{"wrong",
                            "#include \"cuda/device/utility/primitives.hpp\"\n"
                            "static_assert(rapt::gpu::whole_warp == 0, \"as planted\");\n"};
  const std::int64_t before = counts().compilations;
  EXPECT_TRUE(throws<BackendError>("as planted", [&] { cuda::compile(source, 80); }));
  EXPECT_EQ(counts().compilations, before + 1);
  EXPECT_TRUE(throws<BackendError>("INVALID_OPTION", [&] { cuda::compile(source, 70); }));
}

TEST_F(StandIn, RunsAStreamOnlyWhenItIsWaitedFor) {
  const Stream other(hopper);
  append(1, stream.handle());
  append(2, stream.handle());
  append(3, other.handle());
  append(4, nullptr);
  EXPECT_EQ(*word, 0U);
  other.wait();
  EXPECT_EQ(*word, 3U);
  RAPT_CALL_DRIVER(cuCtxSynchronize);
  EXPECT_EQ(*word, 3412U);
}

TEST_F(StandIn, TiesBlockingStreamsToTheNullStream) {
  CUstream blocking = nullptr;
  RAPT_CALL_DRIVER(cuStreamCreate, &blocking, CU_STREAM_DEFAULT);
  append(1, blocking);
  append(2, nullptr);
  append(3, blocking);
  append(4, nullptr);
  RAPT_CALL_DRIVER(cuStreamSynchronize, blocking);
  EXPECT_EQ(*word, 123U);

  RAPT_CALL_DRIVER(cuStreamBeginCapture, blocking, CU_STREAM_CAPTURE_MODE_RELAXED);
  EXPECT_EQ(append(5, nullptr), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  CUgraph graph = nullptr;
  EXPECT_EQ(RAPT_DRIVER(cuStreamEndCapture)(blocking, &graph),
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  RAPT_CALL_DRIVER(cuStreamDestroy, blocking);
}

TEST_F(StandIn, ReplaysAGraphWithItsOwnMemory) {
  const Graph graph(stream, [&] {
    CUdeviceptr scratch = 0;
    RAPT_CALL_DRIVER(cuMemAllocAsync, &scratch, 4, handle_of(stream));
    RAPT_CALL_DRIVER(cuMemcpyHtoDAsync, scratch, word, 4, handle_of(stream));
    launch(function, {}, Small{std::bit_cast<std::uint32_t*>(scratch), 7}, stream.handle());
    RAPT_CALL_DRIVER(cuMemcpyDtoHAsync, word, scratch, 4, handle_of(stream));
    RAPT_CALL_DRIVER(cuMemFreeAsync, scratch, handle_of(stream));
  });
  stream.wait();
  EXPECT_EQ(*word, 0U);
  graph.replay();
  graph.replay();
  stream.wait();
  EXPECT_EQ(*word, 77U);
}

TEST_F(StandIn, RefusesWhatAGraphCouldNotRepeat) {
  const Stream other(hopper);
  CUdeviceptr memory = 0;
  void* host = nullptr;
  const auto spoils = [&](FunctionRef<void()> body) {
    return faults("cuStreamEndCapture: an earlier error spoiled", [&] {
      Graph(stream, [&] { EXPECT_TRUE(faults("CAPTURE_UNSUPPORTED", body)); });
    });
  };
  EXPECT_TRUE(spoils([&] { stream.wait(); }));
  EXPECT_TRUE(spoils([&] { other.wait(); }));
  EXPECT_TRUE(spoils([&] { RAPT_CALL_DRIVER(cuCtxSynchronize); }));
  EXPECT_TRUE(spoils([&] { RAPT_CALL_DRIVER(cuMemAlloc, &memory, 4); }));
  EXPECT_TRUE(spoils([&] { RAPT_CALL_DRIVER(cuMemHostAlloc, &host, 4, 0); }));
  EXPECT_TRUE(spoils([&] { subject_named("append"); }));

  EXPECT_NO_THROW(Graph(stream, [&] {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    RAPT_CALL_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
    other.wait();
    RAPT_CALL_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  }));
}

TEST_F(StandIn, ChecksAllocations) {
  CUdeviceptr memory = 0;
  EXPECT_EQ(RAPT_DRIVER(cuMemAlloc)(&memory, SIZE_MAX), CUDA_ERROR_OUT_OF_MEMORY);
  RAPT_CALL_DRIVER(cuMemAlloc, &memory, 4);
  RAPT_CALL_DRIVER(cuMemcpyDtoH, word, memory, 4);
  EXPECT_EQ(*word, 0xffffffff);
  EXPECT_EQ(RAPT_DRIVER(cuMemsetD8Async)(memory + 1, 0, 4, nullptr), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(RAPT_DRIVER(cuMemFree)(memory + 1), CUDA_ERROR_INVALID_VALUE);
  RAPT_CALL_DRIVER(cuMemFree, memory);
  EXPECT_EQ(RAPT_DRIVER(cuMemFree)(memory), CUDA_ERROR_INVALID_VALUE);
}

TEST_F(StandIn, ReusesAddressesButNotLiveOnes) {
  CUdeviceptr kept = 0;
  RAPT_CALL_DRIVER(cuMemAlloc, &kept, 4);
  RAPT_CALL_DRIVER(cuMemcpyHtoD, kept, word, 4);
  bool went_back = false;
  CUdeviceptr last = 0;
  for (int n = 0; n < 1000; ++n) {
    CUdeviceptr passing = 0;
    RAPT_CALL_DRIVER(cuMemAlloc, &passing, 4);
    RAPT_CALL_DRIVER(cuMemFree, passing);
    went_back |= passing < std::exchange(last, passing);
  }
  EXPECT_TRUE(went_back);
  RAPT_CALL_DRIVER(cuMemcpyDtoH, word, kept, 4);
  EXPECT_EQ(*word, 0U);
  RAPT_CALL_DRIVER(cuMemFree, kept);
}

TEST_F(StandIn, CountsWhatItIsAskedToDo) {
  const Counts before = counts();
  subject_named("append");
  append(1, nullptr);
  append(2, nullptr);
  CUdeviceptr memory = 0;
  RAPT_CALL_DRIVER(cuMemAlloc, &memory, 4);
  RAPT_CALL_DRIVER(cuMemFree, memory);
  Mirror mirror;
  mirror(MutableTensorView(word, DType::u32, {1}, {1}));
  stream.wait();
  EXPECT_THAT(counts(),
              testing::FieldsAre(before.compilations, before.module_loads + 1, before.launches + 2,
                                 before.synchronisations + 1, before.allocations + 1));
}

TEST_F(StandInDeathTest, KeepsDeviceMemoryFromTheHostAndFromOtherGpus) {
  Mirror mirror(ampere);
  auto* far =
      static_cast<std::uint32_t*>(mirror(MutableTensorView(word, DType::u32, {1}, {1})).data);
  const char* report = is_sanitized ? "SEGV" : "";
  EXPECT_DEATH(*word = *static_cast<volatile std::uint32_t*>(far), report);
  EXPECT_DEATH((launch(function, {}, Small{far}, stream.handle()), stream.wait()), report);
}

TEST_F(StandInDeathTest, KeepsAnAllocationAliveOnlyInItsStreamsOrder) {
  if (!is_sanitized) GTEST_SKIP() << "this build has no sanitizers";
  CUdeviceptr memory = 0;
  const auto use = [&](CUdeviceptr offset, const Stream& on) {
    launch(function, {}, Small{std::bit_cast<std::uint32_t*>(memory + offset)}, on.handle());
    on.wait();
  };
  RAPT_CALL_DRIVER(cuMemAllocAsync, &memory, 4, handle_of(stream));
  EXPECT_DEATH(use(0, Stream(hopper)), "AddressSanitizer");
  use(0, stream);
  EXPECT_DEATH(use(4, stream), "AddressSanitizer");
  RAPT_CALL_DRIVER(cuMemFreeAsync, memory, handle_of(stream));
  EXPECT_DEATH(use(0, stream), "AddressSanitizer");
}

}  // namespace
}  // namespace rapt::test
