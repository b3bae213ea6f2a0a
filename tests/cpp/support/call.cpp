#include "support/call.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "core/argument.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

/// A call as the API takes it.
struct Arguments : Inputs {
  MutableTensorView out;
  Options options;

  Arguments(const Result& result, const Call& call, const std::string& backend)
      : Inputs(inputs_of(call)),
        out(in_layout(result.out, call.options.layout)),
        options(call.options) {
    options.lse = result.lse;
    options.backend = backend;
  }
};

Range range_in(const TensorView& offsets, Index b) {
  return {static_cast<Index>(get(offsets, {b})), static_cast<Index>(get(offsets, {b + 1}))};
}

}  // namespace

void Call::set_mask(MaskTwin twin) {
  mask_twin = std::move(twin);
  options.mask = [&](const Expr& b, const Expr& h, const Expr& p, const Expr& j) {
    return mask_twin.traced({b, h, p, j});
  };
}

void Call::set_score_mod(ScoreTwin twin) {
  score_twin = std::move(twin);
  options.score_mod = [&](const Expr& s, const Expr& b, const Expr& h, const Expr& p,
                          const Expr& j) { return score_twin.traced(s, {b, h, p, j}); };
}

std::optional<TensorView> Call::mask_array() const {
  const auto* array = std::get_if<TensorView>(&options.mask);
  return array == nullptr ? std::nullopt : std::optional(*array);
}

std::span<const TensorView> Call::tables() const {
  return options.score_mod ? options.score_mod->tables() : std::span<const TensorView>();
}

Dims Call::batch() const {
  return offsets ? Dims{offsets->queries.shape[0] - 1} : leading(q.shape, q.rank() - 3);
}

Dims Call::out_shape() const { return joined(leading(q.shape, q.rank() - 1), {value_size()}); }

Dims Call::lse_shape() const {
  return joined(leading(q.shape, q.rank() - 3), {heads(), query_tokens()});
}

Inputs inputs_of(const Call& call) {
  const Layout layout = call.options.layout;
  return {in_layout(call.q, layout), in_layout(call.k, layout), in_layout(call.v, layout),
          call.offsets};
}

Problem problem_of(const Call& call) { return describe(inputs_of(call), call.options); }

Call plain_call(Factory& make, const Sizes& sizes, DType dtype) {
  const auto tokens = [&](Index count, Index heads, Index channels) {
    return make.normal(dtype, joined(sizes.batch, {count, heads, channels}));
  };
  return {.q = tokens(sizes.queries, sizes.heads.query, sizes.head.key),
          .k = tokens(sizes.keys, sizes.heads.kv, sizes.head.key),
          .v = tokens(sizes.keys, sizes.heads.kv, sizes.head.value)};
}

Call widened(Factory& make, Call call) {
  for (MutableTensorView* array : {&call.q, &call.k, &call.v}) {
    *array = make.copy(*array, DType::f64);
  }
  call.out_type = DType::f64;
  return call;
}

std::vector<Member> members_of(const Call& call) {
  std::vector<Member> members;
  for_each_index(call.batch(), [&](const Dims& entry) {
    Member member{entry, {0, call.query_tokens()}, {0, call.key_tokens()}, 0, std::ssize(members)};
    if (call.offsets) {
      member.queries = range_in(call.offsets->queries, entry[0]);
      member.keys = range_in(call.offsets->keys, entry[0]);
    }
    member.start = member.keys.size() - member.queries.size();
    if (const auto* start = std::get_if<Index>(&call.options.q_start)) member.start = *start;
    if (const auto* starts = std::get_if<TensorView>(&call.options.q_start)) {
      member.start = static_cast<Index>(get(*starts, entry));
    }
    members.push_back(member);
  });
  return members;
}

Reach reach_of(const Call& call) {
  Reach reach{.batch = 0, .heads = call.heads(), .tokens = 1};
  for (const Member& member : members_of(call)) {
    ++reach.batch;
    reach.tokens = std::max(
        {reach.tokens, -member.start, member.start + member.queries.size(), member.keys.size()});
  }
  return reach;
}

void build_block_mask(Call& call, Index spare) {
  Index positions = 0;
  Index keys = 0;
  const std::vector<Member> members = members_of(call);
  for (const Member& member : members) {
    positions = std::max(positions, member.start + member.queries.size());
    keys = std::max(keys, member.keys.size());
  }
  call.options.mask = BlockMask(std::get<Function>(call.options.mask), positions + spare,
                                keys + spare, {std::ssize(members) + spare, call.heads() + spare});
}

std::vector<std::string> backends_for(const Call& call) {
  std::vector<std::string> names = kernels_for(call.q.dtype);
  names.emplace_back("reference");
  return names;
}

std::vector<std::string> cpu_backends() {
  std::vector<std::string> names = backends();
  std::erase_if(names, [](const std::string& name) { return name.starts_with("cuda"); });
  return names;
}

std::vector<std::string> kernels_for(DType dtype) {
  std::vector<std::string> names = cpu_backends();
  std::erase(names, "reference");
  if (dtype == DType::f64) {
    // These two share their float64 kernels with the next back end.
    std::erase(names, "cpu-amx");
    std::erase(names, "cpu-neon");
  }
  return names;
}

Result outputs_for(Factory& make, const Call& call, Strides strides) {
  return {make.poisoned(call.out_type.value_or(call.q.dtype), call.out_shape(), strides),
          make.poisoned(call.sum_type(), call.lse_shape(), strides)};
}

void run_into(const Result& result, const Call& call, const std::string& backend) {
  const Arguments a(result, call, backend);
  if (call.offsets) {
    attention_packed(a.q, a.k, a.v, call.offsets->queries, call.offsets->keys, a.out, a.options);
  } else {
    attention(a.q, a.k, a.v, a.out, a.options);
  }
}

Result run(Factory& make, const Call& call, const std::string& backend) {
  const Result result = outputs_for(make, call);
  run_into(result, call, backend);
  return result;
}

Plan plan_into(const Result& result, const Call& call, const std::string& backend, int threads) {
  const Arguments a(result, call, backend);
  if (!call.offsets) return plan_attention(a.q, a.k, a.v, a.out, a.options, threads);
  return plan_attention_packed(a.q, a.k, a.v, call.offsets->queries, call.offsets->keys, a.out,
                               a.options, threads);
}

Result run_planned(Factory& make, const Call& call, const std::string& backend, int threads) {
  const Result result = outputs_for(make, call);
  const Plan plan = plan_into(result, call, backend, threads);
  plan.run(make.poisoned_bytes(plan.workspace_bytes()));
  return result;
}

std::string summary_of(const Call& call) {
  const Options& options = call.options;
  std::string words = options.layout == Layout::bshd ? "bshd" : "bhsd";
  const auto add = [&](std::string_view name, const std::optional<TensorView>& array) {
    if (array) words += text(", ", name, " ", array->dtype, array->shape, " by ", array->strides);
  };
  add("q", call.q);
  add("k", call.k);
  add("v", call.v);
  add("key_mask", options.key_mask);
  add("mask", call.mask_array());
  if (call.has_mask_function()) words += text(", mask ", call.mask_twin.name);
  if (std::holds_alternative<BlockMask>(options.mask)) words += " in blocks";
  if (options.score_mod) words += text(", score_mod ", call.score_twin.name);
  for (const TensorView& table : call.tables()) add("table", table);
  for (const TensorView& bias : options.bias) add("bias", bias);
  add("alibi", options.alibi);
  add("sinks", options.sinks);
  if (call.offsets) words += text(", packed ", call.batch());
  if (options.causal) words += ", causal";
  if (options.window.left) words += text(", left ", *options.window.left);
  if (options.window.right) words += text(", right ", *options.window.right);
  if (options.q_start.index() != 0) words += ", q_start";
  if (options.scale) words += text(", scale ", *options.scale);
  if (options.softcap) words += text(", softcap ", *options.softcap);
  if (options.dropout != 0) words += text(", dropout ", options.dropout);
  return words;
}

}  // namespace rapt::test
