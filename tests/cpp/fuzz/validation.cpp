// Calls to every entry point that are nearly right. Each must either be refused with nothing
// written, or run and write its outputs alone.
#include <functional>
#include <utility>

#include "core/argument.hpp"
#include "core/cache_write.hpp"
#include "core/merge.hpp"
#include "core/validate.hpp"
#include "core/weights.hpp"
#include "fuzz/hostile_arrays.hpp"
#include "fuzz/target.hpp"
#include "rapt/rapt.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;
using State = HostileArrays::State;

constexpr double most_pairs = 20'000;

Index wrapping_product(Index a, Index b) {
  return static_cast<Index>(static_cast<std::uint64_t>(a) * static_cast<std::uint64_t>(b));
}

class Trial {
 public:
  explicit Trial(Choices& choices) : choose_(choices), arrays_(choices) {
    options_.layout = choose_.pick({Layout::bshd, Layout::bhsd});
    options_.backend = choose_.one_in(8) ? "reference" : kernels_from(choose_);
    // Only the generic float64 kernels are built with the sanitizers.
    if (type_ == DType::f64 && options_.backend != "reference") options_.backend = "cpu-generic";
  }

  void dense() {
    const Inputs in = draw_inputs(false);
    const MutableTensorView out = draw_outputs();
    attempt([&] { describe_forward(in, out); },
            [&] { attention(in.q, in.k, in.v, out, options_); });
  }

  void packed() {
    const Inputs in = draw_inputs(true);
    const Offsets offsets = in.offsets.value_or(Offsets{});
    const MutableTensorView out = draw_outputs();
    attempt(
        [&] { describe_forward(in, out); },
        [&] { attention_packed(in.q, in.k, in.v, offsets.queries, offsets.keys, out, options_); });
  }

  void planned() {
    const Inputs in = draw_inputs(false);
    const MutableTensorView out = draw_outputs();
    const int threads = static_cast<int>(size(5));
    // The arrays that a binding replaces stay in use if it is refused, so it brings no output.
    const Arrays next{.k = arrays_.input(stored_, tokens(front_, keys_, kv_heads_, key_size_))};
    is_input_spared_ = false;
    attempt([&] { describe_forward(in, out); },
            [&] {
              Plan plan = plan_attention(in.q, in.k, in.v, out, options_, threads);
              plan.bind(next);
              Bytes workspace(plan.workspace_bytes());
              plan.run(workspace, [](int count, Task task) {
                for (int index = count - 1; index >= 0; --index) task(index);
              });
            });
  }

  void cached() {
    const bool is_packed = choose_.one_in(2);
    const bool is_paged = choose_.one_in(2);
    const Index slots = is_paged ? size(18) : keys_;
    const Index rows = is_paged ? size(9) : sequences_;
    stored_ = choose_.pick({stored_, DType::i8, DType::f8_e4m3});
    batch_ = {sequences_};
    front_ = is_packed ? Dims{} : batch_;
    Inputs in{arrays_.input(type_, tokens(front_, queries_, heads_, key_size_)),
              arrays_.input(stored_, tokens({rows}, slots, kv_heads_, key_size_)),
              arrays_.input(stored_, tokens({rows}, slots, kv_heads_, value_size_))};
    Cached cache{arrays_.numbers(integer_type(), batch_, [&](Index b) { return keys_ >> b % 3; })};
    if (is_paged) {
      cache.options.page_table = arrays_.numbers(
          integer_type(), {sequences_, keys_ / std::max<Index>(slots, 1) / 2 * 2 | 3},
          [&](Index n) { return n % std::max<Index>(rows, 1); });
    }
    if (is_packed) cache.options.cu_seqlens_q = offsets(queries_);
    cache.options.k_scale = cache_scale(in.k);
    cache.options.v_scale = cache_scale(in.v);
    if (choose_.one_in(4)) {
      cache.options.new_token_mask = arrays_.input(DType::boolean, {queries_, queries_});
    }
    in.cached = cache;
    draw_options();
    const MutableTensorView out = draw_outputs();
    if (has_vast_heads(in.k)) return;
    attempt(
        [&] { describe_forward(in, out); },
        [&] { attention_cached(in.q, in.k, in.v, cache.lengths, out, cache.options, options_); });
  }

  void backward() {
    const Inputs in = draw_inputs(choose_.one_in(3));
    const Dims out_shape = tokens(front_, queries_, heads_, value_size_);
    const Saved saved{arrays_.input(type_, out_shape),
                      arrays_.input(sum_type(), joined(lse_shape(), {2}))};
    Gradients gradients{arrays_.input(type_, out_shape)};
    const auto wanted = [&](const TensorView& input) -> std::optional<MutableTensorView> {
      if (choose_.one_in(4)) return {};
      return arrays_.output(choose_.pick({sum_type(), type_}), input.shape);
    };
    if (choose_.one_in(2)) gradients.lse = arrays_.input(sum_type(), lse_shape());
    gradients.q = wanted(in.q);
    gradients.k = wanted(in.k);
    gradients.v = wanted(in.v);
    for (const TensorView& bias : options_.bias) gradients.bias.push_back(wanted(bias));
    if (choose_.one_in(32)) gradients.bias.emplace_back();
    if (options_.sinks || choose_.one_in(32))
      gradients.sinks = wanted(options_.sinks.value_or(in.q));
    if (options_.score_mod) gradients.tables.push_back(wanted(options_.score_mod->tables()[0]));
    attempt([&] { describe_backward(describe(in, options_, Purpose::explain), saved, gradients); },
            [&] {
              if (in.offsets) {
                attention_packed_backward(in.q, in.k, in.v, in.offsets->queries, in.offsets->keys,
                                          saved, gradients, options_);
              } else {
                attention_backward(in.q, in.k, in.v, saved, gradients, options_);
              }
            });
  }

  void chosen_weights() {
    const Inputs in = draw_inputs(false);
    is_input_spared_ = false;  // v is no argument, so an output may lie over it.
    const auto list = [&]() -> std::optional<std::vector<Index>> {
      if (!choose_.one_in(2)) return {};
      std::vector<Index> numbers(choose_.below(6));
      for (Index& n : numbers) n = choose_.one_in(16) ? choose_.integer() : choose_.below(4) - 1;
      return numbers;
    };
    const Selection selection{list(), list()};
    const MutableTensorView out = arrays_.output(
        type_, joined(batch_, {selection.heads ? std::ssize(*selection.heads) : heads_,
                               selection.rows ? std::ssize(*selection.rows) : queries_, keys_}));
    attempt([&] { explain(in.q, in.k, in.k, options_); },
            [&] { weights(in.q, in.k, out, selection, options_); });
  }

  void weights_of_keys() {
    const Inputs in = draw_inputs(false);
    is_input_spared_ = false;
    const MutableTensorView out = arrays_.output(type_, joined(batch_, {kv_heads_, keys_}));
    attempt([&] { explain(in.q, in.k, in.k, options_); },
            [&] { key_weights(in.q, in.k, out, options_); });
  }

  void write() {
    const Index rows = size(9);
    const DType stored = choose_.pick({stored_, DType::i8, DType::f8_e4m3});
    const DType given = choose_.pick({type_, stored});
    const MutableTensorView k_cache =
        arrays_.output(stored, tokens({rows}, keys_, kv_heads_, key_size_));
    const MutableTensorView v_cache =
        arrays_.output(stored, tokens({rows}, keys_, kv_heads_, value_size_));
    const TensorView k = arrays_.input(given, tokens(batch_, queries_, kv_heads_, key_size_));
    const TensorView v = arrays_.input(given, tokens(batch_, queries_, kv_heads_, value_size_));
    const Index step = choose_.below(4) + 1;
    const TensorView slots = arrays_.numbers(
        integer_type(), joined(batch_, {queries_}),
        [&](Index n) { return n * step < wrapping_product(rows, keys_) ? n * step : -1; });
    stored_ = stored;
    const WriteOptions options{options_.layout, cache_scale(k_cache), cache_scale(v_cache)};
    if (has_vast_heads(k_cache) || (arrays_.state() != State::runnable && is_on_cpu(k))) return;
    attempt([&] { describe_write(k_cache, v_cache, k, v, slots, options); },
            [&] { write_cache(k_cache, v_cache, k, v, slots, options); });
  }

  void merged() {
    const Dims shape = tokens(front_ = batch_, queries_, heads_, value_size_);
    std::vector<TensorView> outputs;
    std::vector<TensorView> lses;
    for (int n = choose_.pick({2, 1, 3, 0}); n > 0; --n) {
      outputs.emplace_back(arrays_.input(float_type(), shape));
      lses.emplace_back(arrays_.input(sum_type(), lse_shape()));
    }
    if (choose_.one_in(32)) lses.emplace_back();
    const MutableTensorView out = arrays_.output(float_type(), shape);
    MergeOptions options{.layout = options_.layout, .backend = options_.backend};
    if (choose_.one_in(2)) options.lse = arrays_.output(sum_type(), lse_shape());
    is_input_spared_ = false;  // A merge may be in place.
    attempt([&] { describe_merge({outputs, lses, out}, options); },
            [&] { merge(outputs, lses, out, options); });
  }

 private:
  /// Runs the call if it is small and has memory behind it, and otherwise only has it checked.
  void attempt(FunctionRef<void()> check, FunctionRef<void()> run) {
    if (arrays_.state() == State::unusable) return;
    const double pairs =
        static_cast<double>(wrapping_product(queries_, heads_)) * static_cast<double>(keys_);
    arrays_.take_snapshot();
    try {
      (arrays_.state() == State::runnable && pairs <= most_pairs ? run : check)();
      require(!is_input_spared_ || !arrays_.some_input_changed(), "inputs stay as they are");
    } catch (const IndexError&) {  // NOLINT(bugprone-empty-catch): only a kernel can find this.
    } catch (const Error&) {
      require(arrays_.is_unchanged(), "an error comes before anything is written");
    }
    require(arrays_.only_outputs_changed(), "only the outputs' elements are written");
  }

  void describe_forward(const Inputs& in, const MutableTensorView& out) const {
    describe_outputs(describe(in, options_, Purpose::explain), out, options_.lse,
                     options_.statistics);
  }

  /// Checking a cache's scales takes a step for each head.
  bool has_vast_heads(const TensorView& cache) const {
    return cache.rank() == 4 && cache.shape[options_.layout == Layout::bshd ? 2 : 1] > 1 << 12;
  }

  Index size(int count) {
    return choose_.one_in(32) ? choose_.integer() : (choose_.below(count) + 1) % count;
  }
  DType float_type() { return choose_.pick({DType::f32, DType::bf16, DType::f16, DType::f64}); }
  DType integer_type() { return choose_.pick({DType::i32, DType::i64, DType::i16, DType::u64}); }
  DType sum_type() const { return type_ == DType::f64 ? DType::f64 : DType::f32; }

  Dims tokens(const Dims& front, Index count, Index heads, Index channels) const {
    return joined(front, options_.layout == Layout::bshd ? Dims{count, heads, channels}
                                                         : Dims{heads, count, channels});
  }
  Dims lse_shape() const { return joined(front_, {heads_, queries_}); }

  Dims draw_batch() {
    Dims batch;
    for (int rank = choose_.pick({1, 0, 2, 1, 7}); rank > 0; --rank) {
      batch.push_back(rank == 1 ? sequences_ : rank == 2 ? size(3) : 1);
    }
    return batch;
  }

  /// The last sequence has all the tokens that the others, of one each, leave.
  TensorView offsets(Index count) {
    const Index last = std::min(sequences_, max_position);
    return arrays_.numbers(integer_type(), {last + 1},
                           [=](Index b) { return b == last ? count : std::min(b, count); });
  }

  CacheScale cache_scale(const TensorView& cache) {
    const int kind = choose_.below(5);
    if (kind == 4)
      return arrays_.output(DType::f32, leading(cache.shape, std::min(cache.rank(), 3)));
    if (kind == 0) return stored_ == DType::i8 ? CacheScale(0.5) : CacheScale();
    if (kind == 1) return choose_.real();
    return arrays_.numbers(float_type(), kind == 2 ? Dims{kv_heads_} : Dims{},
                           [](Index n) { return n + 1; });
  }

  Inputs draw_inputs(bool is_packed) {
    if (is_packed) batch_ = {sequences_};
    front_ = is_packed ? Dims{} : batch_;
    Inputs in{arrays_.input(type_, tokens(front_, queries_, heads_, key_size_)),
              arrays_.input(stored_, tokens(front_, keys_, kv_heads_, key_size_)),
              arrays_.input(stored_, tokens(front_, keys_, kv_heads_, value_size_))};
    if (is_packed) in.offsets = {offsets(queries_), offsets(keys_)};
    draw_options();
    return in;
  }

  MutableTensorView draw_outputs() {
    if (choose_.one_in(2)) options_.lse = arrays_.output(sum_type(), lse_shape());
    if (choose_.one_in(4)) {
      options_.statistics = arrays_.output(sum_type(), joined(lse_shape(), {2}));
    }
    return arrays_.output(type_, tokens(front_, queries_, heads_, value_size_));
  }

  Dims pair_shape() {
    Dims shape = joined(choose_.one_in(2) ? joined(batch_, {heads_}) : Dims{}, {queries_, keys_});
    const int ones = choose_.byte();
    for (int axis = 0; axis < shape.size(); ++axis) {
      if ((ones >> axis & 1) != 0) shape[axis] = 1;
    }
    return shape;
  }

  void draw_options() {
    const auto wants = [&] { return choose_.one_in(4); };
    Options& o = options_;
    o.causal = wants();
    if (wants()) o.window.left = choose_.integer();
    if (wants()) o.window.right = choose_.integer();
    if (wants()) o.q_start = choose_.integer();
    if (wants()) o.q_start = arrays_.numbers(integer_type(), batch_, [](Index b) { return b; });
    if (wants()) {
      o.key_mask =
          arrays_.numbers(choose_.pick({DType::boolean, DType::u8, DType::i64}),
                          joined(batch_, {keys_}), [](Index n) { return Index{n % 3 > 0}; });
    }
    for (int n = wants() ? choose_.pick({1, 2, 1, 8, 9}) : 0; n > 0; --n) {
      const DType dtype = float_type();
      o.bias.emplace_back(arrays_.input(dtype, pair_shape()));
    }
    if (wants()) o.scale = choose_.real();
    if (wants()) o.softcap = choose_.real();
    if (wants()) o.alibi = arrays_.input(type_, joined(wants() ? batch_ : Dims{}, {heads_}));
    if (wants()) o.sinks = arrays_.input(float_type(), {heads_});
    if (wants()) o.dropout = choose_.real();
    if (!wants()) o.seed = choose_.byte();
    if (wants()) o.seed_array = arrays_.numbers(integer_type(), {}, [](Index) { return 7; });
    if (wants()) {
      const Table table(arrays_.input(float_type(), {size(80)}));
      o.score_mod = [&](Arg score, Arg, Arg, Arg p, Arg j) { return score + table[p - j]; };
    }
    draw_mask(choose_.below(8));
  }

  void draw_mask(int kind) {
    if (kind == 1) options_.mask = arrays_.input(DType::boolean, pair_shape());
    if (kind != 2 && kind != 3) return;
    // A block mask copies its table, and a call then neither reads nor spares the original.
    const Table table(arrays_.numbers(DType::i32, {size(200)}, [](Index n) { return n / 5; }));
    const Function function = [&](Arg b, Arg h, Arg p, Arg j) { return table[p] + b >= j / 8 - h; };
    options_.mask = function;
    if (kind == 2 || arrays_.state() != State::runnable) return;
    options_.mask = BlockMask(function, choose_.below(100), choose_.below(100),
                              {choose_.below(5), choose_.below(7)});
  }

  Choices& choose_;
  HostileArrays arrays_;
  DType type_ = float_type();
  DType stored_ = choose_.one_in(4) ? DType::bf16 : type_;
  Index sequences_ = size(4);
  Index queries_ = size(choose_.pick({4, 30}));
  Index keys_ = size(choose_.pick({10, 70}));
  Index kv_heads_ = size(3);
  Index heads_ = wrapping_product(kv_heads_, size(4));
  Index key_size_ = size(choose_.pick({4, 20}));
  Index value_size_ = size(choose_.pick({4, 20}));
  Dims batch_ = draw_batch();
  Dims front_;  ///< The batch axes of q.
  Options options_;
  bool is_input_spared_ = true;
};

}  // namespace

void try_input(Choices choices) {
  const auto entry = choices.pick({&Trial::dense, &Trial::packed, &Trial::planned, &Trial::cached,
                                   &Trial::backward, &Trial::chosen_weights,
                                   &Trial::weights_of_keys, &Trial::write, &Trial::merged});
  try {
    Trial trial(choices);
    (trial.*entry)();
  } catch (const Error& refusal) {  // Of a table or a block mask, before there was a call.
    require(*refusal.what() != 0, "an error says something");
  }
}

Bytes seed_input(Random& random) {
  Bytes bytes = random_bytes(random, 140, random.pick({0.3, 0.6, 0.9}));
  bytes[0] = static_cast<std::byte>(random.between(0, 255));
  return bytes;
}

}  // namespace rapt::test
