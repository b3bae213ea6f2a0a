// Bad indices on the GPU. On the stand-in, ASan also shows that nothing is touched out of bounds.
#include "on_gpu.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

MutableTensorView writable(const TensorView& array) {
  return {const_cast<void*>(array.data), array.dtype, array.shape, array.strides};
}

struct Faults : OnEachGpuBackend {
  /// The call is queued without an error, and check() then throws `words`, once. Just the rows
  /// `spoilt` are NaN.
  template <class Error = ArgumentError, class AnyCall>
  void expect_fault(const AnyCall& any, std::string_view words, Range spoilt) {
    OnGpu gpu;
    Result result;
    if constexpr (std::is_same_v<AnyCall, CachedCall>) {
      result = outputs_for(make, any.call);
      gpu(any).run_into(gpu(result), backend());
    } else {
      result = outputs_for(make, any);
      run_into(gpu(result), gpu(any), backend());
    }
    EXPECT_TRUE(throws<Error>(words, [&] { gpu.finish(); }));
    check();
    for (Index row = 0; row < result.out.shape[0]; ++row) {
      const TensorView own = narrow(result.out, 0, {row, row + 1});
      ASSERT_FALSE(is_untouched(own)) << row;
      EXPECT_EQ(std::isnan(values_of(own)[0]), row >= spoilt.begin && row < spoilt.end) << row;
    }
  }

  /// Its second sequence has the rows from 40 up to 42.
  Call three() { return ragged({{40, 50}, {2, 300}, {1, 20}}); }
  static constexpr Range second{40, 42};
  static constexpr Range all{0, 43};
};
INSTANTIATE_TEST_SUITE_P(, Faults, testing::Values<std::string>(sm90, sm80, generic),
                         name_of_backend);

TEST_P(Faults, OffsetsSpoilEveryRow) {
  const auto with = [&](bool of_keys, Index index, double offset) {
    const Call call = three();
    const Offsets offsets = present(call.offsets);
    set(writable(of_keys ? offsets.keys : offsets.queries), {index}, offset);
    return call;
  };
  expect_fault(with(false, 2, 7), "cu_seqlens_q[2] is 7, after 40; expected offsets that", all);
  expect_fault(with(false, 0, -1), "cu_seqlens_q[0] is -1; expected an offset from 0", all);
  expect_fault(with(true, 3, 2e9), "cu_seqlens_k[3] is 2000000000; expected an offset", all);
  expect_fault(with(true, 1, 371), "to attention_packed, whose affected rows are NaN", all);
}

TEST_P(Faults, OffsetsSpoilEveryGradient) {
  const Call call = three();
  set(writable(present(call.offsets).keys), {1}, 1e6);
  OnGpu gpu;
  const Gradients gradients = usual_gradients(make, call);
  const Saved saved{gpu.input(make.normal(dtype(), call.out_shape())),
                    gpu.input(make.filled(DType::f32, {2, 43, 2}, 1))};
  differentiate_into(gpu(gradients), saved, gpu(call), backend());
  EXPECT_TRUE(throws<ArgumentError>("attention_packed_backward", [&] { gpu.finish(); }));
  for (const auto& each : {gradients.q, gradients.k, gradients.v}) {
    EXPECT_TRUE(is_all(present(each), not_a_number));
  }
}

TEST_P(Faults, LengthsAndPagesSpoilTheirOwnSequence) {
  for (const Index page_size : {0, 16}) {
    for (const double length : {-1, 30'000}) {
      CachedCall cached(make, three(), {page_size});
      cached.lengths = make.of(DType::i64, {3}, {50, length, 20});
      expect_fault(cached, "kv_lengths[1] is ", second);
    }
  }
  for (const double page : {-1.0, 1e3, 0x1p32}) {
    CachedCall cached(make, three(), {16});
    const MutableTensorView table = make.copy(present(cached.cache.page_table), DType::i64);
    set(table, {1, 18}, page);
    cached.cache.page_table = table;
    expect_fault(cached, "page_table[1, 18] is ", second);
  }
}

TEST_P(Faults, OtherUnreadValuesAreNamed) {
  Call call = three();
  call.options.q_start = TensorView(make.of(DType::i64, {3}, {0, 0x1p60, 0}));
  expect_fault(call, "q_start is 1152921504606846976", second);

  CachedCall cached(make, three(), {});
  cached.cache.v_scale = make.filled(DType::f32, {1}, -2);
  expect_fault(cached, "v_scale is -2 for KV head 0", all);
}

TEST_P(Faults, MasksThatDoNotFitTheirSequenceAreNamed) {
  Call call = three();
  call.options.key_mask = make.filled(DType::i32, {3, 299}, 1);
  expect_fault(call, "key_mask has an axis of 299, but sequence 1 has 300 keys", second);
  const MutableTensorView mask = make.filled(DType::i32, {3, 300}, 1);
  set(mask, {1, 299}, 2);
  call.options.key_mask = mask;
  expect_fault(call, "key_mask holds 2", second);

  call = three();
  call.options.bias = {make.normal(DType::f32, {39, 300})};
  expect_fault(call, "bias has an axis of 39, but sequence 0 has 40 queries", {0, 40});

  call = three();
  call.options.mask = BlockMask([](Arg, Arg, Arg p, Arg j) { return j <= p; }, 299, 300);
  expect_fault(call, "mask does not cover sequence 1, which has positions [298, 300)", second);
}

TEST_P(Faults, TableReadsSpoilTheRowsThatNeedThem) {
  Call call = plain({.queries = 70, .keys = 70});
  const auto with_tables = [&](Index of_mask, Index of_score) {
    const Table seen(make.filled(DType::boolean, {of_mask}, 1));
    const Table bias(make.normal(DType::f32, {of_score}));
    call.options = {.causal = true,
                    .mask = [&](Arg, Arg, Arg, Arg j) { return seen[j]; },
                    .score_mod = [&](Arg s, Arg, Arg, Arg, Arg j) { return s + bias[j]; }};
    return call;
  };
  expect_fault<IndexError>(with_tables(69, 70), "mask read a table out of range", {69, 70});
  expect_fault<IndexError>(with_tables(70, 69), "(batch, head, query, key) = (0, 0, 69, 69)",
                           {69, 70});
  with_tables(70, 60);
  call.options.q_start = Index{-10};  // The reads that would fault are hidden.
  EXPECT_TRUE(is_all(narrow(run_on_gpu(make, call, backend()).out, 0, {0, 10}), 0));
}

TEST_P(Faults, ALaterCallThrowsAndTheNextOneWorks) {
  const Call good = three();
  const Call bad = three();
  set(writable(present(bad.offsets).queries), {1}, 99);
  OnGpu gpu;
  const Result result = outputs_for(make, good);
  const Result moved = gpu(result);
  run_into(moved, gpu(bad), backend());
  gpu.stream().wait();
  EXPECT_TRUE(throws<ArgumentError>("cu_seqlens_q[1] is 99",
                                    [&] { run_into(moved, gpu(good), backend()); }));
  run_into(moved, gpu(good), backend());
  gpu.finish();
  EXPECT_TRUE(Expectation(good).admits(result));
}

TEST_P(Faults, UnderRaptDebugTheCallItselfThrows) {
  const ScopedVariable debug("RAPT_DEBUG", "1");
  const Call bad = three();
  set(writable(present(bad.offsets).queries), {1}, 99);
  OnGpu gpu;
  EXPECT_TRUE(throws<ArgumentError>("cu_seqlens_q[1] is 99", [&] {
    run_into(gpu(outputs_for(make, bad)), gpu(bad), backend());
  }));
  gpu.finish();
}

TEST_P(Faults, DamageToABlockMasksCopyLeadsNowhere) {
  const Call call = plain({.queries = 130, .keys = 200});
  const BlockMask mask([](Arg, Arg, Arg p, Arg j) { return j <= p; }, 200, 200);
  const std::span bytes = mask.bytes();
  for (const Index most : {3, 255}) {
    OnGpu gpu;
    const auto noise = [&](const Dims& at) {
      return at[0] % 4 == 0 || most > 3 ? make.random().between(0, most) : 0;
    };
    const MutableTensorView words = make.poisoned(DType::i64, {std::ssize(bytes) / 8});
    const MutableTensorView damaged{words.data, DType::u8, {std::ssize(bytes)}, {1}};
    for_each_index(damaged.shape,
                   [&](const Dims& at) { set(damaged, at, static_cast<double>(noise(at))); });
    Call moved = gpu(call);
    moved.options.mask = mask.on_device(gpu.device(), gpu.input(words).data);
    const Result result = outputs_for(make, call);
    run_into(gpu(result), moved, backend());
    gpu.finish();
    for (const double x : values_of(result.out)) ASSERT_TRUE(std::isfinite(x));
  }
}

TEST(Devices, MustBeOneForAllArraysButSingleNumbers) {
  Factory make;
  Call call = plain_call(make, {.queries = 3, .keys = 5});
  OnGpu gpu;
  const Result result = gpu(outputs_for(make, call));
  const auto refuses = [&](std::string_view words, const Options& options) {
    Call moved = gpu(call);
    moved.options = options;
    return throws<ArgumentError>(words, [&] { run_into(result, moved, generic); });
  };
  const Table table(make.normal(DType::f32, {5}));
  EXPECT_TRUE(
      refuses("bias is on cpu, but q is on cuda:0", {.bias = {make.normal(DType::f32, {3, 5})}}));
  EXPECT_TRUE(refuses("table 0 of mask is on cpu",
                      {.mask = [&](Arg, Arg, Arg, Arg j) { return table[j] > 0; }}));
  EXPECT_TRUE(refuses("mask.on_device",
                      {.mask = BlockMask([](Arg, Arg, Arg p, Arg j) { return j <= p; }, 5, 5)}));
  const Table far(gpu.input(make.normal(DType::f32, {5})));
  EXPECT_TRUE(throws<ArgumentError>("block masks are built", [&] {
    BlockMask([&](Arg, Arg, Arg, Arg j) { return far[j] > 0; }, 5, 5);
  }));
}

}  // namespace
}  // namespace rapt::test
