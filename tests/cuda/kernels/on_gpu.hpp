// The calls of the CPU's tests, on a GPU.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>

#include "support/cached_call.hpp"
#include "support/device.hpp"
#include "support/gradients.hpp"
#include "support/tangents.hpp"

namespace rapt::test {

inline constexpr const char* sm90 = "cuda-sm90";
inline constexpr const char* sm80 = "cuda-sm80";
inline constexpr const char* generic = "cuda-generic";

/// The stand-in's GPUs. On a real machine each stands for the first.
enum class Card : std::uint8_t { h100, a100, consumer, turing };

/// Gives the same call, or results, with each array mirrored, and a stream of its own.
class OnGpu {
 public:
  explicit OnGpu(Card card = Card::h100);

  /// Not to be written. The type only suits the members of a Call.
  MutableTensorView input(const TensorView& array);
  MutableTensorView output(const MutableTensorView& array) { return mirror_(array); }

  Call operator()(Call call);
  CachedCall operator()(CachedCall cached);
  Result operator()(const Result& result) { return {output(result.out), output(result.lse)}; }
  Gradients operator()(Gradients gradients);
  Tangents operator()(Tangents tangents);
  Function operator()(const Function& function);

  const Stream& stream() const { return stream_; }
  Mirror& mirror() { return mirror_; }
  Device device() const { return {DeviceKind::cuda, stream_.gpu()}; }

  /// Waits, brings the results back, and throws any fault.
  void finish();

 private:
  Stream stream_;
  Mirror mirror_;
};

Result run_on_gpu(Factory& make, const Call& call, const std::string& backend, Card card = {});
Result run_on_gpu(Factory& make, const CachedCall& cached, const std::string& backend,
                  Card card = {});

struct Training {
  Result result;
  Gradients gradients;
};

/// Both passes, into a renewed copy of `request`.
Training train_on_gpu(Factory& make, const Call& call, const Gradients& request,
                      const std::string& backend, Card card = {});

/// The forward pass and both tangent passes, into renewed copies of the requests.
Moved move_on_gpu(Factory& make, const Call& call, const Tangents& direction,
                  const Gradients& request, const std::string& backend, Card card = {});

/// One sequence of a packed call, as a dense call.
Call alone(const Call& packed, const Member& member);
Result rows_of(const Result& result, Range queries);

/// As all_gradients, with those of out, q, k and v in the type of q.
Gradients usual_gradients(Factory& make, const Call& call);

/// The CPU's stable bound.
testing::AssertionResult is_accurate_on_gpu(Factory& make, const Call& call,
                                            const std::optional<Gradients>& asked,
                                            const std::string& backend, Card card = {});
testing::AssertionResult is_accurate_on_gpu(Factory& make, const CachedCall& cached,
                                            const std::string& backend, Card card = {});

/// Repeats a test on each back end. Those that keep to plain() share their few variants.
class OnEachGpuBackend : public testing::TestWithParam<std::string> {
 protected:
  static const std::string& backend() { return GetParam(); }
  static DType dtype() { return backend() == generic ? DType::f32 : DType::bf16; }

  Call plain(const Sizes& sizes) { return plain_call(make, sizes, dtype()); }
  Call ragged(const std::vector<Lengths>& sequences, Heads heads = {2, 1}) {
    return ragged_call(make, sequences, heads, {16, 16}, dtype());
  }

  Factory make;
};

#define RAPT_TEST_ON_EACH_GPU_BACKEND(Suite)                                           \
  struct Suite : OnEachGpuBackend {};                                                  \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values<std::string>(sm90, sm80, generic), \
                           [](const auto& each) { return each.param.substr(sizeof "cuda"); })

}  // namespace rapt::test
