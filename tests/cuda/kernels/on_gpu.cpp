#include "on_gpu.hpp"

#include "core/argument.hpp"
#include "core/validate_cache.hpp"
#include "support/accuracy.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

int index_of(Card card) { return is_stand_in() ? static_cast<int>(card) : 0; }

}  // namespace

OnGpu::OnGpu(Card card) : stream_(index_of(card)), mirror_(index_of(card)) {}

MutableTensorView OnGpu::input(const TensorView& array) {
  const TensorView copy = mirror_(array);
  return {const_cast<void*>(copy.data), copy.dtype, copy.shape, copy.strides, copy.device};
}

Function OnGpu::operator()(const Function& function) {
  std::vector<TensorView> tables;
  for (const TensorView& table : function.tables()) tables.emplace_back(input(table));
  return {function.text(), tables};
}

Call OnGpu::operator()(Call call) {
  for (MutableTensorView* array : {&call.q, &call.k, &call.v}) *array = input(*array);
  if (call.offsets) call.offsets = {input(call.offsets->queries), input(call.offsets->keys)};
  Options& options = call.options;
  for (auto* array : {&options.key_mask, &options.alibi, &options.sinks, &options.seed_array}) {
    if (*array) *array = input(**array);
  }
  for (TensorView* array :
       {std::get_if<TensorView>(&options.q_start), std::get_if<TensorView>(&options.mask)}) {
    if (array != nullptr) *array = input(*array);
  }
  for (TensorView& bias : options.bias) bias = input(bias);
  if (auto* function = std::get_if<Function>(&options.mask)) *function = (*this)(*function);
  if (auto* blocks = std::get_if<BlockMask>(&options.mask)) {
    const std::span bytes = blocks->bytes();
    *blocks = blocks->on_device(device(),
                                input({bytes.data(), DType::u8, {std::ssize(bytes)}, {1}}).data);
  }
  if (options.score_mod) options.score_mod = (*this)(*options.score_mod);
  options.stream.handle = stream_.handle();
  return call;
}

CachedCall OnGpu::operator()(CachedCall cached) {
  cached.call = (*this)(cached.call);
  for (MutableTensorView* array : {&cached.k_cache, &cached.v_cache, &cached.lengths}) {
    *array = input(*array);
  }
  CacheOptions& cache = cached.cache;
  for (auto* array : {&cache.page_table, &cache.cu_seqlens_q, &cache.new_token_mask}) {
    if (*array) *array = input(**array);
  }
  for (CacheScale* scale : {&cache.k_scale, &cache.v_scale}) {
    if (const auto array = array_in(*scale)) *scale = input(*array);
  }
  return cached;
}

Gradients OnGpu::operator()(Gradients gradients) {
  gradients.out = input(gradients.out);
  if (gradients.lse) gradients.lse = input(*gradients.lse);
  const auto move = [&](std::optional<MutableTensorView>& array) {
    if (array) array = output(*array);
  };
  for (auto* array : {&gradients.q, &gradients.k, &gradients.v, &gradients.sinks}) move(*array);
  for (auto& array : gradients.bias) move(array);
  for (auto& array : gradients.tables) move(array);
  return gradients;
}

Tangents OnGpu::operator()(Tangents tangents) {
  const auto move = [&](std::optional<TensorView>& array) {
    if (array) array = input(*array);
  };
  for (auto* array : {&tangents.q, &tangents.k, &tangents.v, &tangents.sinks}) move(*array);
  for (auto& array : tangents.bias) move(array);
  for (auto& array : tangents.tables) move(array);
  tangents.out = output(tangents.out);
  tangents.lse = output(tangents.lse);
  return tangents;
}

void OnGpu::finish() {
  mirror_.fetch();
  check();
}

namespace {

Result any_outputs(Factory& make, const Call& call) {
  return outputs_for(make, call, make.random().pick({Strides::contiguous, Strides::tangled}));
}

}  // namespace

Result run_on_gpu(Factory& make, const Call& call, const std::string& backend, Card card) {
  OnGpu gpu(card);
  const Result result = any_outputs(make, call);
  run_into(gpu(result), gpu(call), backend);
  gpu.finish();
  return result;
}

Result run_on_gpu(Factory& make, const CachedCall& cached, const std::string& backend, Card card) {
  OnGpu gpu(card);
  const Result result = any_outputs(make, cached.call);
  gpu(cached).run_into(gpu(result), backend);
  gpu.finish();
  return result;
}

Training train_on_gpu(Factory& make, const Call& call, const Gradients& request,
                      const std::string& backend, Card card) {
  OnGpu gpu(card);
  const Training training{any_outputs(make, call), renewed(make, request)};
  Call moved = gpu(call);
  const Result result = gpu(training.result);
  const MutableTensorView statistics =
      gpu.output(make.poisoned(call.sum_type(), joined(call.lse_shape(), {2}), Strides::tangled));
  moved.options.statistics = statistics;
  run_into(result, moved, backend);
  differentiate_into(gpu(training.gradients), {result.out, statistics}, moved, backend);
  gpu.finish();
  return training;
}

Moved move_on_gpu(Factory& make, const Call& call, const Tangents& direction,
                  const Gradients& request, const std::string& backend, Card card) {
  OnGpu gpu(card);
  const Result on_host = any_outputs(make, call);
  const MutableTensorView statistics =
      make.poisoned(call.sum_type(), joined(call.lse_shape(), {2}), Strides::tangled);
  Moved moved{{on_host.out, statistics}, renewed(make, direction), renewed(make, request)};
  Call there = gpu(call);
  const Result result = gpu(on_host);
  there.options.statistics = gpu.output(statistics);
  const Saved saved{result.out, *there.options.statistics};
  const Tangents tangents = gpu(moved.tangents);
  run_into(result, there, backend);
  push_forward_into(tangents, saved, there, backend);
  differentiate_into(gpu(present(moved.gradients)), tangents, saved, there, backend);
  gpu.finish();
  return moved;
}

Call alone(const Call& packed, const Member& member) {
  return {narrow(packed.q, 0, member.queries), narrow(packed.k, 0, member.keys),
          narrow(packed.v, 0, member.keys), packed.options};
}

Result rows_of(const Result& result, Range queries) {
  return {narrow(result.out, 0, queries), narrow(result.lse, 1, queries)};
}

Gradients usual_gradients(Factory& make, const Call& call) {
  Gradients gradients = all_gradients(make, call);
  gradients.out = make.copy(gradients.out, call.q.dtype);
  gradients.q = make.poisoned(call.q.dtype, call.q.shape);
  gradients.k = make.poisoned(call.q.dtype, call.k.shape);
  gradients.v = make.poisoned(call.q.dtype, call.v.shape);
  return gradients;
}

testing::AssertionResult is_accurate_on_gpu(Factory& make, const Call& call,
                                            const std::optional<Gradients>& asked,
                                            const std::string& backend, Card card) {
  const Expectation expected(call, asked);
  if (!asked) return expected.admits(run_on_gpu(make, call, backend, card));
  const Training training = train_on_gpu(make, call, *asked, backend, card);
  const testing::AssertionResult verdict = expected.admits(training.result);
  return verdict ? expected.admits_gradients(training.gradients) : verdict;
}

testing::AssertionResult is_accurate_on_gpu(Factory& make, const CachedCall& cached,
                                            const std::string& backend, Card card) {
  return Expectation(cached.plain(make)).admits(run_on_gpu(make, cached, backend, card));
}

}  // namespace rapt::test
