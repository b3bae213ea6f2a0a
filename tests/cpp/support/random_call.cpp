#include "support/random_call.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/text.hpp"
#include "core/argument.hpp"
#include "support/slice.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

/// Multiply-adds in a call. The reference takes a few milliseconds over this many.
constexpr double most_work = 1'500'000;
constexpr double most_elements = 60'000;

DType signed_type(Random& random) { return random.pick({DType::i16, DType::i32, DType::i64}); }

Index length(Random& random) {
  if (random.chance(0.03)) return 0;
  if (random.chance(0.3)) return random.between(1, 80);
  const auto edge = random.pick<Index>({2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384});
  return edge + random.between(-1, 1);
}

int head_size(Random& random) {
  const auto most = random.pick<Index>({8, 40, 40, 140, max_head_size});
  if (random.chance(0.7)) return static_cast<int>(random.between(1, most));
  return random.pick({1, 16, 32, 64, 80, 128, 256, max_head_size});
}

/// Sizes that are not too costly. For packed sequences, the lengths are those of all together.
Sizes draw_sizes(Random& random, bool packed, double share) {
  while (true) {
    Sizes sizes;
    Index entries = 1;
    for (int rank = packed ? 0 : random.pick({0, 1, 1, 1, 2, 3}); rank > 0; --rank) {
      const Index size = random.chance(0.01) ? 0 : random.between(1, 3);
      sizes.batch.push_back(size);
      entries *= std::max<Index>(size, 1);
    }
    sizes.queries = length(random);
    sizes.keys = random.chance(0.3) ? sizes.queries : length(random);
    sizes.heads.kv = random.chance(0.005) ? 0 : random.between(1, 3);
    sizes.heads.query = sizes.heads.kv * random.pick({1, 1, 1, 2, 3, 4, 7});
    sizes.head.key = head_size(random);
    sizes.head.value = random.chance(0.5) ? sizes.head.key : head_size(random);

    const Index token = entries * (sizes.head.key + sizes.head.value + 32);
    const Index rows = sizes.queries * sizes.heads.query;
    if (static_cast<double>(token * rows * sizes.keys) <= share * most_work &&
        static_cast<double>(token * (rows + sizes.keys * sizes.heads.kv)) <=
            std::sqrt(share) * most_elements) {
      return sizes;
    }
  }
}

/// Some sequences are empty, and some tokens at either end may belong to none.
TensorView draw_offsets(Factory& make, Index sequences, Index tokens) {
  Random& random = make.random();
  std::vector<double> offsets(sequences + 1);
  for (double& offset : offsets) {
    offset = static_cast<double>(random.chance(0.1) ? tokens : random.between(0, tokens));
  }
  std::sort(offsets.begin(), offsets.end());
  if (random.chance(0.8)) offsets.front() = 0;
  if (random.chance(0.7)) offsets.back() = static_cast<double>(tokens);
  const DType dtype = random.chance(0.8) ? signed_type(random) : DType::u32;
  return make.of(dtype, {sequences + 1}, offsets, Strides::tangled);
}

/// Draws each option of one call.
class OptionDraws {
 public:
  OptionDraws(Factory& make, Call& call)
      : make_(make), random_(make.random()), call_(call), options_(call.options) {
    if (!call.offsets) {
      queries_ = call.query_tokens();
      keys_ = call.key_tokens();
      return;
    }
    // Over packed sequences an array may be longer than the longest.
    const auto spare = random_.pick<Index>({0, 0, 3});
    queries_ = keys_ = spare;
    for (const Member& member : members_of(call)) {
      queries_ = std::max(queries_, member.queries.size() + spare);
      keys_ = std::max(keys_, member.keys.size() + spare);
    }
  }

  void causal() { options_.causal = true; }
  void scale() { options_.scale = random_.pick({0.0, -0.2, 0.01, 0.3, 1.0}); }
  void softcap() { options_.softcap = random_.pick({0.5, 3.0, 50.0}); }

  void window() {
    if (random_.chance(0.8)) options_.window.left = length(random_);
    if (random_.chance(0.5)) options_.window.right = length(random_);
  }

  void q_start() {
    const auto start = [&](const Dims&) {
      return static_cast<double>(random_.between(-queries_ / 2 - 1, keys_ + 1));
    };
    if (random_.chance(0.4)) {
      options_.q_start = static_cast<Index>(start({}));
      return;
    }
    const Dims shape = random_.chance(0.2) ? Dims{} : call_.batch();
    options_.q_start = TensorView(make_.array(signed_type(random_), shape, start, any_strides));
  }

  void key_mask() {
    const DType dtype = random_.pick({DType::boolean, DType::boolean, DType::u8, DType::i64});
    const Dims shape = broadcast(joined(call_.batch(), {keys_}));
    options_.key_mask = make_.array(dtype, shape, pattern(), any_strides);
  }

  void mask() {
    const Dims shape = pair_shape();
    options_.mask = make_.array(DType::boolean, shape, pattern(), any_strides);
  }

  void biases() {
    for (int count = random_.pick({1, 1, 1, 1, 2, 2, 3, max_biases}); count > 0; --count) {
      const DType dtype = float_type(random_);
      const Dims shape = pair_shape();
      const bool hides = random_.chance(0.25);
      const auto shown = pattern();
      const auto value = [&](const Dims& index) {
        return hides && shown(index) == 0 ? -infinity : random_.normal();
      };
      options_.bias.emplace_back(make_.array(dtype, shape, value, any_strides));
    }
  }

  void alibi() {
    const DType dtype = float_type(random_);
    const Dims batch = random_.chance(0.5) ? Dims{} : broadcast(call_.batch());
    const auto slope = [&](const Dims&) { return random_.fraction() / 4; };
    options_.alibi = make_.array(dtype, joined(batch, {call_.heads()}), slope, any_strides);
  }

  void sinks() { options_.sinks = make_.normal(float_type(random_), {call_.heads()}, any_strides); }

 private:
  static constexpr Strides any_strides = Strides::broadcast;

  Dims broadcast(Dims shape) {
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (random_.chance(axis == shape.size() - 1 ? 0.1 : 0.3)) shape[axis] = 1;
    }
    return shape;
  }

  Dims pair_shape() {
    const Dims front = random_.chance(0.3) ? Dims{} : joined(call_.batch(), {call_.heads()});
    return broadcast(joined(front, {queries_, keys_}));
  }

  /// Zeros and ones in runs along the last axis, so that tiles come hidden, partial and full.
  std::function<double(const Dims&)> pattern() {
    const double density = random_.pick({0.1, 0.5, 0.9, 0.9});
    const auto run = random_.pick<Index>({1, 1, 10, 64, 100});
    const auto rows = random_.pick<Index>({1, 48});
    const Index salt = random_.between(0, 1 << 20);
    return [=](const Dims& index) {
      auto seed = static_cast<std::uint64_t>(salt);
      for (int axis = 0; axis < index.size(); ++axis) {
        const int from_end = index.size() - axis;
        seed = seed * 1009 + index[axis] / (from_end == 1 ? run : from_end == 2 ? rows : 1);
      }
      return Random(seed).chance(density) ? 1.0 : 0.0;
    };
  }

  Factory& make_;
  Random& random_;
  const Call& call_;
  Options& options_;
  Index queries_ = 0;
  Index keys_ = 0;
};

constexpr std::array every_option = {
    &OptionDraws::causal, &OptionDraws::window, &OptionDraws::q_start, &OptionDraws::key_mask,
    &OptionDraws::mask,   &OptionDraws::biases, &OptionDraws::scale,   &OptionDraws::softcap,
    &OptionDraws::alibi,  &OptionDraws::sinks};

}  // namespace

DType float_type(Random& random) {
  return random.pick({DType::f32, DType::f32, DType::bf16, DType::f16, DType::f64});
}

void add_random_options(Factory& make, Call& call, double chance) {
  OptionDraws draws(make, call);
  for (const auto draw : every_option) {
    if (make.random().chance(chance)) (draws.*draw)();
  }
}

void add_random_functions(Factory& make, Call& call, double chance) {
  Random& random = make.random();
  const auto kind = [&](int kinds) { return static_cast<int>(random.between(0, kinds - 1)); };
  const auto spare = random.pick<Index>({0, 0, 2});
  Reach reach = reach_of(call);
  reach = {reach.batch + spare, reach.heads + spare, reach.tokens + spare};
  if (random.chance(chance)) call.set_score_mod(score_twin(make, kind(score_kinds), reach));
  if (!random.chance(chance)) return;
  call.set_mask(mask_twin(make, kind(mask_kinds), reach));
  const bool may_build =
      reach.batch > 0 && reach.heads > 0 &&
      std::ranges::all_of(members_of(call), [](const Member& member) { return member.start >= 0; });
  if (may_build && random.chance(0.6)) build_block_mask(call, spare);
}

void add_random_dropout(Factory& make, Call& call, double chance) {
  Random& random = make.random();
  if (!random.chance(chance)) return;
  call.options.dropout = random.pick({0.01, 0.1, 0.1, 0.5, 0.5, 0.9, 1.0});
  call.options.seed = static_cast<std::uint64_t>(random.fraction() * 0x1p64);
}

Call random_call(Factory& make, double share) {
  const bool packed = make.random().chance(0.2);
  return random_call(make, draw_sizes(make.random(), packed, share), packed);
}

Call random_call(Factory& make, const Sizes& sizes, bool packed) {
  Random& random = make.random();
  const DType kv_type = float_type(random);
  const DType q_type = size_of(kv_type) == 2 && random.chance(0.3) ? DType::f32 : kv_type;
  const auto tokens = [&](DType dtype, Index count, Index heads, Index channels) {
    return make.normal(dtype, joined(sizes.batch, {count, heads, channels}), Strides::broadcast);
  };

  Call call{.q = tokens(q_type, sizes.queries, sizes.heads.query, sizes.head.key),
            .k = tokens(kv_type, sizes.keys, sizes.heads.kv, sizes.head.key),
            .v = tokens(kv_type, sizes.keys, sizes.heads.kv, sizes.head.value),
            .options = {.layout = random.pick({Layout::bshd, Layout::bhsd})}};
  if (random.chance(0.2)) call.out_type = float_type(random);
  if (packed) {
    const Index sequences = random.chance(0.02) ? 0 : random.between(1, 5);
    const TensorView queries = draw_offsets(make, sequences, sizes.queries);
    const bool shared = sizes.keys == sizes.queries;
    call.offsets = {queries, shared ? queries : draw_offsets(make, sequences, sizes.keys)};
  }
  add_random_options(make, call, random.pick({0.1, 0.3, 0.3, 0.7}));
  add_random_functions(make, call, 0.25);
  return call;
}

void for_random_calls(Range seeds, const std::function<void(Factory&, const Call&)>& test) {
  for (Index seed = seeds.begin; seed < seeds.end && !testing::Test::HasFailure(); ++seed) {
    if (!is_in_slice(seed)) continue;
    Factory make(seed);
    const Call call = random_call(make);
    SCOPED_TRACE(text("seed ", seed, ": ", summary_of(call)));
    test(make, call);
  }
}

}  // namespace rapt::test
