// How calls reach a GPU: the choice of back end, streams, workspace, plans and graphs.
#include <set>

#include "core/argument.hpp"
#include "cuda/backends.hpp"
#include "dispatch/choose.hpp"
#include "on_gpu.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

Explanation explained(const Call& call, Card card = {}) {
  OnGpu gpu(card);
  const Call moved = gpu(call);
  return explain(moved.q, moved.k, moved.v, moved.options);
}

TEST(Choice, IsTensorCoresWhereTheyCanReadTheArrays) {
  Factory make;
  const auto why_not = [&](const Call& call, Card card = {}) {
    const Explanation why = explained(call, card);
    EXPECT_EQ(why.backend, generic);
    return why.passed_over.at(1).reason;
  };
  const auto of_size = [&](int size) {
    return plain_call(make, {.keys = 2, .head = {size, 8}}, DType::f16);
  };
  EXPECT_TRUE(explained(of_size(256)).backend.starts_with("cuda-sm"));
  EXPECT_EQ(why_not(plain_call(make, {})), "it takes float16 and bfloat16, and q is float32");
  EXPECT_TRUE(why_not(of_size(264)).ends_with("multiples of 8 up to 256, not 264"));
  EXPECT_TRUE(why_not(of_size(12)).ends_with("not 12"));
  Call shifted = of_size(16);
  shifted.k = narrow(of_size(24).k, 2, {1, 17});
  EXPECT_TRUE(
      why_not(shifted).ends_with("k has strides (24, 24, 1) from an address that leaves 2 over"));
  if (is_stand_in()) {
    EXPECT_TRUE(why_not(of_size(16), Card::turing).ends_with("is sm_75"));
  }
}

TEST(Choice, KeepsEachBackEndToItsOwnDevice) {
  Factory make;
  const Call call = plain_call(make, {});
  EXPECT_TRUE(throws<BackendError>("another device", [&] { run_on_gpu(make, call, "reference"); }));
  EXPECT_TRUE(throws<BackendError>("another device", [&] { run(make, call, generic); }));
  const UseBackend scope("cpu-generic");
  EXPECT_EQ(explained(call).backend, generic);
  EXPECT_TRUE(backends().front().starts_with("cuda-sm"));
}

/// As a compiler or a GPU that gets the scores wrong would leave it.
class Miscompiled final : public Backend {
 public:
  std::string_view name() const override { return real_.name(); }
  DeviceKind device_kind() const override { return real_.device_kind(); }
  std::optional<std::string> obstacle() const override { return real_.obstacle(); }
  std::optional<std::string> refusal(const Problem& problem) const override {
    return real_.refusal(problem);
  }
  std::unique_ptr<Job> plan_forward(const Problem& problem, const Outputs& outputs,
                                    int threads) const override {
    wrong_ = problem;
    if (problem.batch.cached || !only_in_decoding) wrong_.scoring.scale *= 1.1;
    return real_.plan_forward(wrong_, outputs, threads);
  }
  std::unique_ptr<Job> plan_backward(const Problem& /*problem*/, const BackwardArrays& /*arrays*/,
                                     int /*threads*/) const override {
    throw BackendError("NVRTC has failed");
  }
  std::unique_ptr<Job> plan_tangent(const Problem& problem, const TangentArrays& arrays,
                                    int threads) const override {
    return real_.plan_tangent(problem, arrays, threads);
  }

  std::unique_ptr<Job> plan_backward_tangent(const Problem& problem,
                                             const BackwardTangentArrays& arrays,
                                             int threads) const override {
    wrong_ = problem;
    wrong_.scoring.scale *= 1.1;
    return real_.plan_backward_tangent(wrong_, arrays, threads);
  }

  std::unique_ptr<Job> plan_merge(const Merge& merge, int threads) const override {
    return real_.plan_merge(merge, threads);
  }

  std::unique_ptr<Job> plan_weights(const Problem& problem, const ChosenWeights& chosen,
                                    int threads) const override {
    return real_.plan_weights(problem, chosen, threads);
  }

  std::unique_ptr<Job> plan_key_weights(const Problem& problem, const KeyWeights& totals,
                                        int threads) const override {
    return real_.plan_key_weights(problem, totals, threads);
  }

  bool only_in_decoding = false;

 private:
  const Backend& real_ = *cuda::backends().at(1);  // cuda-sm80
  mutable Problem wrong_;
};

TEST(Choice, FallsBackOnTheGenericKernelsWhenASelfCheckFails) {
  static std::vector<std::string> warnings;
  warnings.clear();
  const auto warn = [](const std::string& message) { warnings.push_back(message); };
  const Miscompiled broken;
  Registry candidates;
  candidates.emplace_back(broken, warn);
  candidates.emplace_back(*cuda::backends().back(), warn);
  Factory make;
  OnGpu gpu;
  const Problem problem = problem_of(gpu(plain_call(make, {}, DType::bf16)));
  for (const Family family :
       {Family::forward, Family::forward, Family::backward, Family::tangent}) {
    EXPECT_EQ(choose(candidates, problem, family, {}).name(), generic);
  }
  ASSERT_EQ(warnings.size(), 3U);
  EXPECT_NE(warnings[0].find("where the reference has"), std::string::npos) << warnings[0];
  EXPECT_TRUE(warnings[1].ends_with("NVRTC has failed")) << warnings[1];
  EXPECT_NE(warnings[2].find("its tangent kernels failed"), std::string::npos) << warnings[2];
}

TEST(Choice, DropsKernelsThatAreWrongOnlyInDecoding) {
  Miscompiled broken;
  broken.only_in_decoding = true;
  const CheckResult result = self_check_on_gpu(broken, Family::forward, OnGpu().device(), {});
  EXPECT_NE(result.failure.value_or("").find("where the reference has"), std::string::npos);
}

/// Lends one array that was made beforehand, as an engine's pool would.
class Pool final : public Allocator {
 public:
  explicit Pool(const MutableTensorView& memory) : memory_(memory) {}

  void* allocate(std::size_t bytes, Device device, void* stream) override {
    EXPECT_EQ(device, memory_.device);
    streams.insert(stream);
    if (static_cast<Index>(bytes) > memory_.shape[0]) return nullptr;
    ++lent;
    return memory_.data;
  }
  void release(void* memory, Device /*device*/, void* stream) noexcept override {
    streams.insert(stream);
    if (memory == memory_.data) ++returned;
  }

  int lent = 0;
  int returned = 0;
  std::set<void*> streams;

 private:
  MutableTensorView memory_;
};

RAPT_TEST_ON_EACH_GPU_BACKEND(Launches);

TEST_P(Launches, TakeTheirWorkspaceFromTheCallersAllocator) {
  const Call call = plain({.keys = 1000});
  run_on_gpu(make, call, backend());
  OnGpu gpu;
  const Result result = outputs_for(make, call);
  Call moved = gpu(call);
  Pool small(gpu.output(make.poisoned(DType::u8, {64})));
  moved.options.stream.allocator = &small;
  EXPECT_TRUE(
      throws<OutOfMemoryError>("workspace", [&] { run_into(gpu(result), moved, backend()); }));
  Pool pool(gpu.output(make.poisoned(DType::u8, {1001})));
  moved.options.stream.allocator = &pool;
  run_into(gpu(result), moved, backend());
  gpu.finish();
  EXPECT_TRUE(Expectation(call).admits(result));
  EXPECT_EQ(std::pair(pool.lent, pool.returned), std::pair(1, 1));
  EXPECT_EQ(pool.streams, std::set{gpu.stream().handle()});
}

TEST_P(Launches, OfAPlanReadTheirArraysAndLengthsAtEachRun) {
  const Call call = ragged({{1, 600}, {2, 40}});
  const CachedCall cached(make, call, {16});
  OnGpu gpu;
  const Result result = outputs_for(make, call);
  Plan plan = gpu(cached).plan_into(gpu(result), backend(), 4);
  EXPECT_EQ(plan.backend(), backend());
  const auto bytes = static_cast<Index>(plan.workspace_bytes());
  const std::span workspace(
      static_cast<std::byte*>(gpu.output(make.poisoned(DType::u8, {bytes})).data), bytes);

  CachedCall next = cached;
  next.call.q = make.normal(dtype(), call.q.shape);
  plan.bind({.q = gpu.input(next.call.q)});
  set(cached.lengths, {0}, 333);
  gpu.mirror().send();
  plan.run(workspace);
  gpu.finish();
  EXPECT_TRUE(same_bits(result, run_on_gpu(make, next, backend())));
}

TEST(Plans, RefuseArraysThatTheirKernelsCannotRead) {
  Factory make;
  const Call call = plain_call(make, {}, DType::bf16);
  OnGpu gpu;
  Plan plan = plan_into(gpu(outputs_for(make, call)), gpu(call), sm80, 1);
  TensorView odd = gpu.input(narrow(make.normal(DType::bf16, {24}), 0, {1, 17}));
  odd.shape = call.q.shape;
  odd.strides = call.q.strides;
  plan.bind({.q = odd});
  const auto bytes = static_cast<Index>(plan.workspace_bytes());
  const std::span workspace(
      static_cast<std::byte*>(gpu.output(make.poisoned(DType::u8, {bytes})).data), bytes);
  EXPECT_TRUE(throws<BackendError>("aligned to 16 bytes", [&] { plan.run(workspace); }));
}

TEST_P(Launches, CanBeCapturedAndReplayedWithNewLengthsAndSeeds) {
  Call call = ragged({{1, 600}, {40, 100}});
  const MutableTensorView seed = make.filled(DType::i64, {}, 1);
  call.options = {.causal = true, .dropout = 0.3, .seed_array = seed};
  const CachedCall cached(make, call, {16});
  run_on_gpu(make, cached, backend());

  OnGpu gpu;
  const Result result = outputs_for(make, call);
  const Result moved_result = gpu(result);
  const CachedCall moved = gpu(cached);
  const Graph graph(gpu.stream(), [&] { moved.run_into(moved_result, backend()); });
  for (const double step : {2, 3}) {
    set(seed, {}, -step);
    set(cached.lengths, {0}, 150 * step);
    gpu.mirror().send();
    graph.replay();
    gpu.finish();
    CachedCall plain_seed = cached;
    plain_seed.call.options.seed_array.reset();
    plain_seed.call.options.seed = static_cast<std::uint64_t>(static_cast<Index>(-step));
    EXPECT_TRUE(same_bits(result, run_on_gpu(make, plain_seed, backend())));
  }
}

TEST(Graphs, TakeABackwardPassButNoFirstUse) {
  Factory make;
  const Call call = plain_call(make, {.queries = 70, .keys = 70}, DType::bf16);
  const Gradients asked = usual_gradients(make, call);
  const Training expected = train_on_gpu(make, call, asked, sm80);

  OnGpu gpu;
  Call moved = gpu(call);
  const Result result = gpu(outputs_for(make, call));
  const MutableTensorView statistics = gpu.output(make.poisoned(DType::f32, {1, 70, 2}));
  moved.options.statistics = statistics;
  const Gradients gradients = gpu(asked);
  const Graph graph(gpu.stream(), [&] {
    run_into(result, moved, sm80);
    differentiate_into(gradients, {result.out, statistics}, moved, sm80);
    Call unheard_of = moved;
    unheard_of.options.score_mod = [](const auto& s, const auto&, const auto&, const auto&,
                                      const auto& j) { return s + j % 12'345; };
    EXPECT_TRUE(throws<BackendError>("warm-up", [&] { run_into(result, unheard_of, sm80); }));
  });
  graph.replay();
  gpu.finish();
  EXPECT_TRUE(same_bits(call, asked, expected.gradients));
}

}  // namespace
}  // namespace rapt::test
