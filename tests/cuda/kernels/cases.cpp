#include "cases.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/text.hpp"
#include "core/argument.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using enum Card;
using enum DType;

constexpr auto all_cases = std::to_array<Case>({
    {sm80, h100, bf16, {128, 128}, ""},
    {sm80, a100, f16, {64, 64}, "packed"},
    {sm80, consumer, bf16, {256, 256}, "key_mask moves"},
    {sm80, consumer, f16, {192, 128}, "packed function starts"},
    {sm80, h100, bf16, {96, 32}, "axes blocks mixed"},
    {sm80,
     h100,
     f16,
     {32, 64},
     "axes key_mask array softcap alibi bias score_mod dropout starts mixed moves"},
    {sm80,
     a100,
     bf16,
     {32, 32},
     "packed key_mask blocks softcap alibi bias score_mod dropout moves still_v"},
    {sm80, h100, bf16, {64, 64}, "function score_mod mixed"},
    {sm80, h100, bf16, {128, 128}, "paged"},
    {sm80,
     a100,
     f16,
     {64, 96},
     "paged chunks int8 scales tree key_mask array softcap bias dropout"},
    {sm80,
     consumer,
     bf16,
     {160, 64},
     "cache float8 scales tree function alibi score_mod starts mixed"},
    {sm80, h100, f16, {32, 32}, "paged chunks float8 blocks key_mask softcap bias dropout starts"},
    {sm80, h100, bf16, {32, 32}, "cache chunks int8 tree blocks alibi score_mod mixed"},
    {generic, turing, f16, {64, 64}, ""},
    {generic, h100, f32, {1024, 300}, "packed"},
    {generic,
     turing,
     f64,
     {130, 70},
     "axes function key_mask softcap alibi bias dropout moves still_q"},
    {generic,
     h100,
     f32,
     {32, 32},
     "packed array score_mod bias mixed key_mask dropout softcap moves"},
    {generic, a100, f64, {32, 32}, "blocks score_mod starts"},
    {generic, turing, bf16, {32, 32}, "function score_mod alibi mixed"},
    {generic,
     turing,
     f32,
     {64, 128},
     "paged chunks int8 scales function score_mod alibi starts mixed"},
    {generic, h100, f32, {32, 32}, "cache float8 array key_mask softcap bias dropout"},
    {generic, h100, f64, {32, 200}, "paged chunks tree array alibi score_mod"},
    {generic, turing, f16, {32, 32}, "cache tree function key_mask bias softcap dropout"},
    {generic, h100, f32, {32, 32}, "paged blocks alibi mixed"},
    {sm90, h100, bf16, {128, 128}, "packed"},
    {sm90, h100, f16, {256, 256}, "function mixed"},
    {sm90, h100, bf16, {192, 128}, "packed key_mask starts"},
    {sm90,
     h100,
     f16,
     {64, 64},
     "axes key_mask array softcap alibi bias score_mod dropout starts mixed"},
    {sm90, h100, bf16, {64, 192}, "blocks softcap bias dropout mixed"},
    {sm90, h100, f16, {128, 128}, "paged chunks tree"},
    {sm90, h100, bf16, {64, 64}, "paged chunks float8 blocks key_mask starts"},
    {sm90, h100, f16, {96, 64}, "cache int8 tree function alibi score_mod mixed"},
    {sm90, h100, bf16, {128, 128}, "paged chunks float8 scales blocks"},
});

/// Covers every sequence, head and position that is drawn.
constexpr Reach whole_reach{.batch = 6, .heads = 16, .tokens = 1500};

/// Multiply-adds in a call.
constexpr Index most_work = 2'000'000;

class Drawing {
 public:
  Drawing(const Case& each, int seed, Factory& make, Factory& tables)
      : case_(each),
        number_(static_cast<int>(&each - all_cases.data())),
        has_many_rows_(seed % 2 == 0),
        make_(make),
        tables_(tables),
        random_(make.random()) {}

  Drawn draw() {
    draw_sizes();
    Drawn drawn{case_.is_cached() || case_.has("packed") ? ragged() : dense()};
    add_options(drawn.call);
    if (case_.is_cached()) {
      drawn.cached = in_cache(drawn.call);
    } else {
      drawn.gradients = gradients_for(drawn.call);
    }
    return drawn;
  }

 private:
  bool uses_tensor_cores() const { return std::string_view(case_.backend) != generic; }

  Index length() {
    if (random_.chance(0.3)) return random_.between(1, 140);
    return random_.pick<Index>({16, 32, 64, 64, 128, 192}) + random_.between(-1, 1);
  }

  Lengths lengths(bool is_first) {
    const bool is_long = is_first ? has_many_rows_ : random_.chance(0.2);
    Lengths each{};
    each.queries = is_long ? length() : random_.pick<Index>({1, 1, 1, 2, 5, 9});
    each.keys = is_long || random_.chance(0.4) ? length() : random_.between(250, 700);
    if (!is_first && random_.chance(0.15)) (random_.chance(0.5) ? each.queries : each.keys) = 0;
    return each;
  }

  void draw_sizes() {
    const auto channels = [&](int most) {
      const Index less = uses_tensor_cores() ? 8 * random_.between(0, 3) : random_.between(0, 31);
      return random_.chance(0.4) ? most : most - static_cast<int>(less);
    };
    const bool are_alike = !case_.has("packed") && !case_.has("chunks");
    const bool is_ragged = case_.has("packed") || case_.is_cached();
    for (Index budget = most_work;; budget += budget / 100) {
      sizes_ = {channels(case_.sizes.key), channels(case_.sizes.value)};
      heads_.kv = random_.between(1, 2);
      heads_.query = heads_.kv * random_.pick({1, 1, 2, 3, 7});
      sequences_.resize(case_.has("axes") ? random_.pick({2, 4}) : random_.between(1, 3));
      Index work = 0;
      for (Lengths& each : sequences_) {
        each = lengths(&each == sequences_.data());
        if (are_alike) each.queries = sequences_[0].queries;
        if (!is_ragged) each = sequences_[0];
        work += (each.queries * heads_.query + 4 * heads_.kv) * each.keys *
                (sizes_.key + sizes_.value + 64);
      }
      const Index rows = sequences_[0].queries * heads_.group();
      if (work <= budget && (rows > 64 || !has_many_rows_)) return;
    }
  }

  DType stored_type() const {
    if (case_.has("int8") || case_.has("float8")) return case_.has("int8") ? i8 : f8_e4m3;
    return case_.has("mixed") && case_.dtype == f32 ? bf16 : case_.dtype;
  }

  /// Tensor cores take any order of the axes but the last, and gaps between rows.
  MutableTensorView tokens(DType dtype, const Dims& shape) {
    if (!uses_tensor_cores()) return make_.normal(dtype, shape, Strides::broadcast);
    const Layout order = random_.pick({Layout::bshd, Layout::bhsd});
    const int last = shape.size() - 1;
    TensorView wider = in_layout(TensorView(nullptr, dtype, shape, shape), order);
    wider.shape[last] += random_.pick({0, 8});
    return narrow(in_layout(make_.normal(dtype, wider.shape), order), last, {0, shape[last]});
  }

  Call dense() {
    const Index count = std::ssize(sequences_);
    const Dims batch = case_.has("axes") ? Dims{2, count / 2} : Dims{count};
    const auto [queries, keys] = sequences_[0];
    return {.q = tokens(case_.dtype, joined(batch, {queries, heads_.query, sizes_.key})),
            .k = tokens(stored_type(), joined(batch, {keys, heads_.kv, sizes_.key})),
            .v = tokens(stored_type(), joined(batch, {keys, heads_.kv, sizes_.value}))};
  }

  Call ragged() {
    Call call = ragged_call(make_, sequences_, heads_, sizes_, case_.dtype, stored_type());
    if (case_.is_cached() && !case_.has("chunks")) return call;
    // Tokens that no sequence owns.
    const auto spare = [&] { return random_.pick<Index>({0, 0, 3, 70}); };
    call.q = tokens(case_.dtype, {call.query_tokens() + spare(), heads_.query, sizes_.key});
    if (case_.is_cached()) return call;
    const Index keys = call.key_tokens() + spare();
    call.k = tokens(stored_type(), {keys, heads_.kv, sizes_.key});
    call.v = tokens(stored_type(), {keys, heads_.kv, sizes_.value});
    return call;
  }

  void add_options(Call& call) {
    Call full = call;
    add_random_options(make_, full, 1);
    const Options& all = full.options;
    Options& options = call.options;
    options.layout = random_.pick({Layout::bshd, Layout::bhsd});
    options.causal = random_.chance(0.5);
    if (random_.chance(0.3)) options.window = all.window;
    if (random_.chance(0.3)) options.scale = all.scale;
    if (random_.chance(0.3)) options.sinks = all.sinks;
    if (case_.has("softcap")) options.softcap = all.softcap;
    if (case_.has("alibi")) options.alibi = all.alibi;
    if (case_.has("array")) options.mask = all.mask;
    if (case_.has("key_mask") && all.key_mask) {
      options.key_mask =
          make_.copy(*all.key_mask, number_ % 2 == 0 ? boolean : i64, Strides::tangled);
    }
    for (int n = 0; case_.has("bias") && n < 1 + number_ % 2; ++n) {
      const TensorView& bias = all.bias[n % all.bias.size()];
      options.bias.emplace_back(make_.copy(bias, n == 0 ? case_.dtype : f32, Strides::tangled));
    }
    if (case_.has("dropout")) add_random_dropout(make_, call, 1);
    if (case_.has("mixed")) call.out_type = case_.dtype == f32 ? f16 : f32;
    add_starts(call);
    add_functions(call);
  }

  void add_starts(Call& call) {
    // A block mask has no negative positions.
    const auto start = [&](const Dims&) {
      return random_.between(case_.has("blocks") ? 0 : -20, 140);
    };
    const auto is_early = [](const Lengths& each) { return each.keys < each.queries; };
    if (case_.has("starts")) {
      call.options.q_start = TensorView(make_.array(i32, call.batch(), start, Strides::broadcast));
    } else if (random_.chance(0.2) ||
               (case_.has("blocks") && std::ranges::any_of(sequences_, is_early))) {
      call.options.q_start = start({});
    }
  }

  /// The cases take the kinds of function in turn.
  void add_functions(Call& call) {
    const auto earlier = [&](std::string_view option) {
      const auto has = [&](const Case& each) { return each.has(option); };
      return static_cast<int>(std::count_if(all_cases.data(), &case_, has));
    };
    if (case_.has("score_mod")) {
      call.set_score_mod(score_twin(tables_, earlier("score_mod") % score_kinds, whole_reach));
    }
    for (const std::string_view kind : {"function", "blocks"}) {
      if (case_.has(kind))
        call.set_mask(mask_twin(tables_, earlier(kind) % mask_kinds, whole_reach));
    }
    if (case_.has("blocks")) build_block_mask(call, random_.pick({0, 1}));
  }

  CachedCall in_cache(const Call& call) {
    // TMA copies pages that hold whole tiles.
    const Index large = std::string_view(case_.backend) == sm90 ? 128 : 100;
    const Index page_size = case_.has("paged") ? random_.pick<Index>({1, 3, 16, 16, large}) : 0;
    const Order order = random_.pick({Order::token_major, Order::head_major,
                                      uses_tensor_cores() ? Order::token_major : Order::tangled});
    CachedCall cached(make_, call, {page_size, order});
    cached.has_batch_axis = !case_.has("chunks");
    if (case_.has("scales")) {
      cached.cache.k_scale = cached.token_scales(make_);
      cached.cache.v_scale = cached.token_scales(make_);
    } else if (size_of(stored_type()) == 1 && random_.chance(0.7)) {
      const auto scale = [&](const Dims&) { return 0.005 + random_.fraction() / 100; };
      cached.cache.k_scale = make_.array(f32, {heads_.kv}, scale, Strides::tangled);
      cached.cache.v_scale = make_.array(bf16, {}, scale);
    }
    if (case_.has("tree")) {
      const Index side = std::ranges::max(sequences_, {}, &Lengths::queries).queries;
      const Dims front = random_.pick<Dims>({{}, {call.batch()[0], 1}, {1, heads_.query}});
      cached.cache.new_token_mask = tree_mask(make_, joined(front, {side, side}));
    }
    return cached;
  }

  Gradients gradients_for(const Call& call) {
    Gradients gradients =
        case_.has("mixed") ? all_gradients(make_, call) : usual_gradients(make_, call);
    if (random_.chance(0.5)) {
      gradients.out = make_.normal(gradients.out.dtype, call.out_shape(), Strides::broadcast);
    }
    if (random_.chance(0.5)) gradients.lse.reset();
    if (random_.chance(0.15)) gradients.q.reset();
    if (random_.chance(0.15)) gradients.k.reset();
    if (random_.chance(0.15) && !case_.has("mixed")) gradients.v.reset();
    return gradients;
  }

  const Case& case_;
  int number_;
  bool has_many_rows_;
  Factory& make_;
  Factory& tables_;
  Random& random_;
  HeadSizes sizes_{};
  Heads heads_{};
  std::vector<Lengths> sequences_;
};

}  // namespace

bool Case::has(std::string_view option) const {
  return text(" ", options, " ").find(text(" ", option, " ")) != std::string::npos;
}

std::span<const Case> cases() { return all_cases; }

std::string name_of(const Case& each) {
  std::string name =
      text(each.backend + sizeof "cuda", " ", each.dtype, " ", each.sizes.key, " ", each.options);
  std::ranges::replace(name, ' ', '_');
  return name;
}

int seeds() {
  const char* const asked = std::getenv("RAPT_TEST_SEEDS");
  return asked == nullptr ? 4 : std::stoi(asked);
}

bool is_whole_matrix() { return std::getenv("RAPT_TEST_MATRIX") != nullptr; }

std::vector<std::size_t> cases_of_weights() {
  std::vector<std::size_t> numbers;
  for (std::size_t n = 0; n < all_cases.size(); ++n) {
    const Case& each = all_cases[n];
    // The weights of cuda-sm90 are the kernels of cuda-sm80.
    if (each.is_cached() || each.has("packed") || std::string_view(each.backend) == sm90) continue;
    // These few have every option between them.
    if (is_whole_matrix() || each.has("axes") || each.has("blocks")) numbers.push_back(n);
  }
  return numbers;
}

std::vector<std::size_t> cases_of_tangents() {
  std::vector<std::size_t> numbers;
  for (std::size_t n = 0; n < all_cases.size(); ++n) {
    const Case& each = all_cases[n];
    if (each.has("moves") || (is_whole_matrix() && !each.is_cached())) numbers.push_back(n);
  }
  return numbers;
}

Draw::Draw(const Case& each, int seed)
    : make(Index{1000} * seed + (&each - all_cases.data())),
      case_(each),
      is_first_(seed == 0),
      tables_(&each - all_cases.data()) {
  drawn = Drawing(each, seed, make, tables_).draw();
}

Tangents Draw::direction() {
  const Call& call = drawn.call;
  if (is_whole_matrix() && !is_first_) return random_tangents(make, call);
  Tangents tangents = all_tangents(make, call);
  for (auto* array : {&tangents.q, &tangents.k, &tangents.v}) {
    const Strides strides = make.random().pick({Strides::contiguous, Strides::broadcast});
    *array = make.normal(present(*array).dtype, present(*array).shape, strides);
  }
  if (case_.has("still_q")) tangents.q.reset();
  if (case_.has("still_v")) tangents.v.reset();
  if (tangents.bias.size() > 1) tangents.bias[0].reset();
  if (!case_.has("mixed")) tangents.out = make.poisoned(call.q.dtype, call.out_shape());
  return tangents;
}

}  // namespace rapt::test
