#include "support/cache_writes.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/argument.hpp"
#include "support/formats.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

double stored_value(TensorView cache, const Dims& index) {
  if (cache.dtype != DType::f8_e4m3) return get(cache, index);
  cache.dtype = DType::u8;
  return float8_value(static_cast<int>(get(cache, index)));
}

/// For float8 it searches the patterns for the last whose lower tie `x` has passed.
double rounded_to(DType dtype, double x) {
  if (dtype == DType::i8) return std::clamp(std::nearbyint(x), -128.0, 127.0);
  if (dtype == DType::f16) return static_cast<float>(Float16::from(static_cast<float>(x)));
  if (dtype == DType::bf16) return static_cast<float>(BFloat16::from(static_cast<float>(x)));
  if (dtype != DType::f8_e4m3) return dtype == DType::f32 ? static_cast<float>(x) : x;
  int best = 0;
  for (int step = 64; step > 0; step /= 2) {
    const int next = best + step;
    if (next > 126) continue;
    const double tie = (float8_value(next - 1) + float8_value(next)) / 2;
    if (std::abs(x) > tie || (std::abs(x) == tie && next % 2 == 0)) best = next;
  }
  return std::copysign(float8_value(best), x);
}

/// The scale that a write should find for one head of a token, in the precision of that token.
float fitting_scale(const TensorView& tokens, Dims at, DType stored) {
  double largest = 0;
  for (at[3] = 0; at[3] < tokens.shape[3]; ++at[3])
    largest = std::max(largest, std::abs(get(tokens, at)));
  return static_cast<float>(std::max(largest / (stored == DType::i8 ? 127 : 448), 0x1p-126));
}

/// Whether each token is in its slot, and every other slot is untouched.
testing::AssertionResult holds(const TensorView& cache, const TensorView& tokens,
                               const TensorView& slots, const TensorView& scales) {
  const Index size = cache.shape[1];
  std::vector<bool> written(cache.shape[0] * size);
  testing::AssertionResult verdict = testing::AssertionSuccess();
  for_each_index(tokens.shape, [&](const Dims& at) {
    const auto slot = static_cast<Index>(get(slots, {at[0], at[1]}));
    if (slot < 0 || !verdict) return;
    written[slot] = true;
    const double scale = get(scales, {slot / size, slot % size, at[2]});
    if (scales.rank() == 3 && at[3] == 0 && scale != fitting_scale(tokens, at, cache.dtype)) {
      verdict = testing::AssertionFailure() << scale << " is not the scale that fits";
    }
    const double x = get(tokens, at) / scale;
    const bool is_exact = cache.dtype == DType::f64;
    const double wanted = rounded_to(cache.dtype, is_exact ? x : static_cast<float>(x));
    const double got = stored_value(cache, {slot / size, slot % size, at[2], at[3]});
    if (got != wanted) verdict = testing::AssertionFailure() << got << " is not " << wanted;
  });
  for (Index slot = 0; slot < std::ssize(written); ++slot) {
    const auto is_kept = [&](const TensorView& array) {
      const TensorView row = narrow(array, 0, {slot / size, slot / size + 1});
      return is_untouched(narrow(row, 1, {slot % size, slot % size + 1}));
    };
    if (written[slot] || (is_kept(cache) && (scales.rank() < 3 || is_kept(scales)))) continue;
    return testing::AssertionFailure() << "slot " << slot << " was written";
  }
  return verdict;
}

}  // namespace

testing::AssertionResult random_write_is_exact(Factory& make) {
  Random& random = make.random();
  const DType stored =
      random.pick({DType::i8, DType::f8_e4m3, float_type(random), float_type(random)});
  const Index size = random.pick({1, 3, 8});
  const Dims front{random.between(1, 2), random.between(0, 4)};
  const Index heads = random.between(1, 3);
  const std::vector<Index> order = random.permutation(8 * size);
  const auto slot = [&](const Dims& at) {
    return random.chance(0.2) ? -1 : order[at[0] * 4 + at[1]];
  };
  const TensorView slots =
      make.array(random.pick({DType::i8, DType::i64}), front, slot, Strides::tangled);

  const bool scaled = size_of(stored) == 1 || random.chance(0.2);
  const auto side = [&](Index channels) {
    const auto scale = [&](const Dims&) { return scaled ? random.pick({0.003, 0.25, 30.0}) : 1; };
    return std::tuple(
        make.poisoned(stored, {8, size, heads, channels}, Strides::tangled),
        make.normal(float_type(random), joined(front, {heads, channels}), Strides::broadcast),
        size_of(stored) == 1 && random.chance(0.5)
            ? make.poisoned(DType::f32, {8, size, heads}, Strides::tangled)
            : make.array(DType::f32, {heads}, scale));
  };
  const auto [k_cache, k, k_scale] = side(random.between(1, random.pick({20, 20, 140})));
  const auto [v_cache, v, v_scale] = side(random.between(1, random.pick({20, 20, 140})));
  const Layout layout = random.pick({Layout::bshd, Layout::bhsd});
  const auto given = [&](const MutableTensorView& scales) {
    return scales.rank() == 3 ? scales_in_layout(scales, layout) : scales;
  };
  write_cache(in_layout(k_cache, layout), in_layout(v_cache, layout), in_layout(k, layout),
              in_layout(v, layout), slots,
              scaled ? WriteOptions{layout, given(k_scale), given(v_scale)} : WriteOptions{layout});
  if (auto verdict = holds(k_cache, k, slots, k_scale); !verdict) return verdict << " in k";
  if (auto verdict = holds(v_cache, v, slots, v_scale); !verdict) return verdict << " in v";
  if (make.gaps_are_untouched(k_cache) && make.gaps_are_untouched(v_cache))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the gaps of a cache were written";
}

}  // namespace rapt::test
