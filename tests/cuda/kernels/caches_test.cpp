// Cache writes, which must store the CPU's very bits, packed page tables, and merges.
#include <array>

#include "base/text.hpp"
#include "core/argument.hpp"
#include "on_gpu.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/formats.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

struct Write {
  MutableTensorView k_cache;
  MutableTensorView v_cache;
  MutableTensorView k;
  MutableTensorView v;
  MutableTensorView slots;
  WriteOptions options{};

  void on_cpu() const { write_cache(k_cache, v_cache, k, v, slots, options); }

  void on_gpu() const {
    OnGpu gpu;
    WriteOptions moved = options;
    moved.stream.handle = gpu.stream().handle();
    for (CacheScale* scale : {&moved.k_scale, &moved.v_scale}) {
      if (auto* array = std::get_if<MutableTensorView>(scale)) *array = gpu.output(*array);
    }
    const MutableTensorView keys = gpu.output(k_cache);
    const MutableTensorView tokens = gpu.input(k);
    write_cache(keys, gpu.output(v_cache), tokens, gpu.input(v), gpu.input(slots), moved);
    gpu.finish();
  }
};

/// 2 x 3 sequences of 4 tokens, for 5 pages of 6. The cache refuses none of their numbers.
Write random_write(Factory& make, DType stored, DType given, Strides strides) {
  const std::vector<Index> order = make.random().permutation(30);
  const auto slot = [&](const Dims& at) {
    return at[2] == 1 ? -1 : order[at[0] * 12 + at[1] * 4 + at[2]];
  };
  // Contiguous writes have no scale, but for int8's. In float16 a larger number is infinite.
  const bool is_unscaled_float8 = stored == DType::f8_e4m3 && strides == Strides::contiguous;
  const bool must_be_finite = stored == DType::i8 && given == DType::f16;
  const double most = is_unscaled_float8 ? 464 : must_be_finite ? 65504 : infinity;
  const auto number = [&](const Dims&) {
    if (make.random().chance(0.05)) {
      return stored == DType::i8 ? -0.0
                                 : make.random().pick({infinity, -infinity, not_a_number, -0.0});
    }
    // Few digits, so that many are ties.
    const double x = std::ldexp(static_cast<double>(make.random().between(-600, 600)),
                                static_cast<int>(make.random().between(-30, 8)));
    return std::clamp(x, -most, most);
  };
  return {make.poisoned(stored, {5, 6, 2, 48}, strides),
          make.poisoned(stored, {5, 6, 2, 16}, strides),
          make.array(given, {2, 3, 4, 2, 48}, number, strides),
          make.array(given, {2, 3, 4, 2, 16}, number, strides),
          make.array(DType::i32, {2, 3, 4}, slot, Strides::tangled)};
}

/// GPUs have one pattern for NaN.
testing::AssertionResult same_numbers(const TensorView& got, const TensorView& wanted) {
  const std::vector<double> a = values_of(got);
  const std::vector<double> b = values_of(wanted);
  for (std::size_t n = 0; n < a.size(); ++n) {
    if (std::isnan(b[n]) ? std::isnan(a[n])
                         : a[n] == b[n] && std::signbit(a[n]) == std::signbit(b[n]))
      continue;
    return testing::AssertionFailure() << "element " << n << " is " << a[n] << ", not " << b[n];
  }
  return testing::AssertionSuccess();
}

TEST(Writes, StoreWhatTheCpuStores) {
  using enum DType;
  Factory make;
  for (const DType stored : {f32, bf16, f16, f64, i8, f8_e4m3}) {
    for (const DType given : {f32, bf16, f16, f64}) {
      for (const Strides strides : {Strides::contiguous, Strides::tangled}) {
        SCOPED_TRACE(text(given, " into ", stored));
        Write write = random_write(make, stored, given, strides);
        if (stored == i8 || strides == Strides::tangled) {
          write.options = {.k_scale = make.of(f32, {2}, {1, 0.3}), .v_scale = 0.5};
        }
        Write expected = write;
        expected.k_cache = make.poisoned(stored, write.k_cache.shape);
        expected.v_cache = make.poisoned(stored, write.v_cache.shape);
        expected.on_cpu();
        write.on_gpu();
        const auto same = [&](const TensorView& a, const TensorView& b) {
          return size_of(stored) == 1 ? same_bits(a, b) : same_numbers(a, b);
        };
        ASSERT_TRUE(same(write.k_cache, expected.k_cache));
        ASSERT_TRUE(same(write.v_cache, expected.v_cache));
      }
    }
  }
}

TEST(Writes, FindTheTokenScalesThatTheCpuFinds) {
  using enum DType;
  Factory make;
  for (const DType stored : {i8, f8_e4m3}) {
    for (const DType given : {f32, bf16, f16, f64, stored}) {
      SCOPED_TRACE(text(given, " into ", stored));
      Write write = random_write(make, stored, given, Strides::tangled);
      fill(narrow(write.v, 2, {0, 1}), 0);
      const auto run = [&](void (Write::*on_device)() const) {
        const MutableTensorView scales = make.poisoned(f32, {10, 6, 2}, Strides::tangled);
        write.k_cache = make.poisoned(stored, write.k_cache.shape, Strides::tangled);
        write.v_cache = make.poisoned(stored, write.v_cache.shape);
        write.options = {.k_scale = narrow(scales, 0, {0, 5}),
                         .v_scale = narrow(scales, 0, {5, 10})};
        (write.*on_device)();
        return std::array{bytes_of(write.k_cache), bytes_of(write.v_cache), bytes_of(scales)};
      };
      ASSERT_TRUE(run(&Write::on_gpu) == run(&Write::on_cpu));
    }
  }
}

TEST(Writes, ThatAreFaultyStoreNothing) {
  Factory make;
  const auto refuses = [&](std::string_view words, const std::function<void(Write&)>& spoil) {
    Write write = random_write(make, DType::bf16, DType::bf16, Strides::contiguous);
    spoil(write);
    EXPECT_TRUE(throws<ArgumentError>(words, [&] { write.on_gpu(); }));
    EXPECT_TRUE(is_untouched(write.k_cache) && is_untouched(write.v_cache)) << words;
  };
  refuses("slots holds 30 for token 23", [](Write& w) { set(w.slots, {1, 2, 3}, 30); });
  refuses("slots holds -2 for token 0", [](Write& w) { set(w.slots, {0, 0, 0}, -2); });
  refuses("twice", [](Write& w) { set(w.slots, {1, 2, 3}, get(w.slots, {0, 0, 0})); });
  refuses("to write_cache, which wrote nothing",
          [&](Write& w) { w.options.k_scale = make.of(DType::f32, {2}, {1, 0}); });
  const auto share = [](Write& w) { w.v_cache = narrow(w.k_cache, 3, {8, 24}); };
  refuses("of v differs from k there", share);
  refuses("v_scale differs from k_scale", [&](Write& w) {
    share(w);
    w.v = narrow(w.k, 4, {8, 24});
    w.options.v_scale = make.of(DType::f32, {2}, {1, 2});
  });
}

TEST(Writes, OfANumberThatTheCacheRefusesStoreNothing) {
  Factory make;
  const auto refuses = [&](DType stored, double value, std::string_view words) {
    Write write = random_write(make, stored, DType::bf16, Strides::contiguous);
    if (stored == DType::i8) write.options = {.k_scale = 1.0, .v_scale = 1.0};
    set(write.k, {0, 0, 1, 0, 0}, value);  // This token is skipped.
    set(write.v, {1, 2, 3, 1, 15}, value);
    EXPECT_TRUE(throws<ArgumentError>(text(words, " at (token, head, channel) = (23, 1, 15)"),
                                      [&] { write.on_gpu(); }));
    EXPECT_TRUE(is_untouched(write.k_cache) && is_untouched(write.v_cache)) << words;
  };
  refuses(DType::i8, not_a_number, "v holds nan");
  refuses(DType::i8, -infinity, "v holds -inf");
  refuses(DType::f8_e4m3, 466, "v holds 466");
}

TEST(Writes, TakeValuesThatAreSomeChannelsOfTheKeys) {
  Factory make;
  Write write = random_write(make, DType::f32, DType::f32, Strides::contiguous);
  write.k = make.normal(DType::f32, write.k.shape);
  write.v = make.copy(narrow(write.k, 4, {8, 24}), DType::f32);
  write.v_cache = narrow(write.k_cache, 3, {8, 24});
  write.on_gpu();
  const std::vector<std::byte> written = bytes_of(write.k_cache);
  EXPECT_FALSE(is_untouched(write.v_cache));
  write.on_cpu();
  EXPECT_EQ(bytes_of(write.k_cache), written);
}

RAPT_TEST_ON_EACH_GPU_BACKEND(TokenScales);

/// Tensor cores take the weights as float16, whose range is far less than that of the scales.
TEST_P(TokenScales, MayHaveAnySizeAndHoldAnythingWhereTheyAreHidden) {
  const DType q_type = backend() == generic ? DType::f32 : DType::f16;
  Call call = ragged_call(make, {{1, 300}, {20, 300}}, {2, 1}, {16, 16}, q_type, DType::i8);
  call.options.key_mask =
      make.array(DType::boolean, {2, 300}, [](const Dims& at) { return at[1] != 70; });
  // The first keys have vast values, and weights that the later ones make negligible.
  call.options.bias = {
      make.array(DType::f32, {1, 300}, [](const Dims& at) { return at[1] < 64 ? -60 : 0; })};
  for (const double size : {1e-20, 1e10}) {
    CachedCall cached(make, call, {});
    const MutableTensorView k_scale = cached.token_scales(make);
    const MutableTensorView v_scale = cached.token_scales(make, size);
    fill(narrow(v_scale, 1, {0, 64}), size * 1e8);
    cached.cache.k_scale = k_scale;
    cached.cache.v_scale = v_scale;
    const auto run = [&](const std::string& name) {
      const Result result{make.poisoned(DType::f32, call.q.shape), outputs_for(make, call).lse};
      OnGpu gpu;
      if (name == "reference") {
        cached.run_into(result, name);
      } else {
        gpu(cached).run_into(gpu(result), name);
      }
      gpu.finish();
      return values_of(result.out);
    };
    const std::vector<double> got = run(backend());
    const std::vector<double> wanted = run("reference");
    for (std::size_t n = 0; n < got.size(); ++n) ASSERT_NEAR(got[n], wanted[n], size * 0x1p-11);
    fill(narrow(k_scale, 1, {70, 71}), not_a_number);
    fill(narrow(v_scale, 1, {70, 71}), size < 1 ? 1e30 : not_a_number);
    EXPECT_EQ(run(backend()), got);
  }
}

RAPT_TEST_ON_EACH_GPU_BACKEND(PackedPageTables);

TEST_P(PackedPageTables, GiveTheBitsOfPaddedOnesAndMustFitTheLengths) {
  // More sequences than a warp has lanes.
  std::vector<Lengths> sequences(34, {0, 3});
  sequences.insert(sequences.end(), {{2, 70}, {1, 0}, {1, 17}});
  CachedCall cached(make, ragged(sequences), {16});
  const Result padded = run_on_gpu(make, cached, backend());
  std::vector<double> pages;
  for (Index b = 0; b < std::ssize(sequences); ++b) {
    for (Index n = 0; n * 16 < sequences[b].keys; ++n) {
      pages.push_back(get(present(cached.cache.page_table), {b, n}));
    }
  }
  const TensorView table =
      make.of(present(cached.cache.page_table).dtype, {std::ssize(pages)}, pages, Strides::tangled);
  cached.cache.page_table = table;
  EXPECT_TRUE(same_bits(run_on_gpu(make, cached, backend()).out, padded.out));
  cached.cache.page_table = narrow(table, 0, {0, 40});
  EXPECT_TRUE(
      throws<ArgumentError>("reach 41 pages", [&] { run_on_gpu(make, cached, backend()); }));
}

TEST(Merges, OfDisjointKeysGiveTheWholeCallEvenInPlace) {
  for (const DType dtype : {DType::f32, DType::f64}) {
    Factory make;
    Call whole = plain_call(
        make, {.batch = {2, 2}, .queries = 5, .keys = 30, .heads = {2, 2}, .head = {4, 130}},
        dtype);
    whole.options = {.causal = true, .q_start = Index{-1}, .backend = {}};
    std::vector<Result> parts;
    for (const Range keys : {Range{0, 2}, Range{2, 3}, Range{3, 30}}) {
      Call part = whole;
      part.k = narrow(whole.k, 2, keys);
      part.v = narrow(whole.v, 2, keys);
      part.options.q_start = -1 - keys.begin;
      parts.push_back(outputs_for(make, part, Strides::tangled));
      run_into(parts.back(), part, "reference");
      // A row that saw nothing adds nothing, whatever it holds.
      fill(narrow(parts.back().out, 2, {0, keys.begin + 1}), not_a_number);
    }
    OnGpu gpu;
    std::vector<TensorView> outputs;
    std::vector<TensorView> lses;
    for (const Result& part : parts) {
      outputs.emplace_back(gpu(part).out);
      lses.emplace_back(gpu(part).lse);
    }
    const Result first = gpu(parts[0]);
    merge(outputs, lses, first.out, {.lse = first.lse, .stream = {gpu.stream().handle()}});
    gpu.finish();
    EXPECT_TRUE(Expectation(whole).admits(parts[0]));

    outputs.resize(300, outputs.back());
    lses.resize(300, lses.back());
    EXPECT_TRUE(
        throws<UnsupportedError>("merge in steps", [&] { merge(outputs, lses, first.out); }));
  }
}

}  // namespace
}  // namespace rapt::test
