#include "support/entry_points.hpp"

#include <algorithm>
#include <memory>

#include "core/argument.hpp"
#include "mask/hash.hpp"
#include "support/cached_call.hpp"
#include "support/gradients.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

/// Large enough for two workers, and for blocks of every kind.
struct Shared {
  explicit Shared(Factory& make)
      : call(ragged_call(make, {{10, 70}, {30, 70}}, {2, 1}, {8, 8})),
        offsets(call.offsets.value_or(Offsets{})),
        cached(make, call, {.page_size = 16}),
        slopes(make.normal(DType::f32, {2})),
        limits(make.array(DType::i32, {140}, [](const Dims& p) { return p[0] % 7 + 70; })),
        mask([&](Arg, Arg h, Arg p, Arg j) { return j <= p && p - j < Table(limits)[p] + h; }),
        blocks(mask, 140, 140, {.heads = 2}),
        saved{make.normal(DType::f32, call.out_shape()),
              make.filled(DType::f32, joined(call.lse_shape(), {2}), 4)},
        lse(make.normal(DType::f32, call.lse_shape())),
        slots(make.array(DType::i32, {140}, [](const Dims& at) { return 139 - at[0]; })),
        tangents{.q = call.q,
                 .k = call.k,
                 .tables = {slopes},
                 .out = make.normal(DType::f32, call.out_shape()),
                 .lse = make.normal(DType::f32, call.lse_shape())} {
    options.score_mod = [&](Arg s, Arg, Arg h, Arg p, Arg j) {
      return s + Table(slopes)[h] * tanh((p - j) / 64);
    };
    options.bias = {make.normal(DType::f32, {40, 140})};
    options.dropout = 0.1;
    options.seed = 1;
    in_blocks = options;
    options.mask = mask;
    in_blocks.mask = blocks;
  }

  Call call;  ///< Without its offsets, it is dense.
  Offsets offsets;
  CachedCall cached;
  TensorView slopes;
  TensorView limits;
  Function mask;
  BlockMask blocks;
  Saved saved;
  TensorView lse;
  TensorView slots;
  Tangents tangents;
  Options options;
  Options in_blocks;
  std::vector<TensorView> parts{saved.out, call.q};
  std::vector<TensorView> lses{lse, lse};
  Selection selection{.rows = std::vector<Index>{39, 2, 5}};
  std::string words = mask.text();
};

using In = const Shared&;
using Out = const MutableTensorView&;

double digest_of(std::span<const std::byte> bytes) {
  return static_cast<double>(mask::hash(bytes) >> 12);
}

double digest_of(std::string_view words) { return digest_of(std::as_bytes(std::span(words))); }

void run_plan(Plan plan, const Arrays& arrays) {
  const Pages workspace(plan.workspace_bytes());
  plan.bind(arrays);
  plan.run(workspace.bytes());
}

class EntryList {
 public:
  explicit EntryList(Factory& make) : shared_(std::make_shared<const Shared>(make)) {}

  void add_forward() {
    const Dims shape = shared_->call.out_shape();
    add("attention", shape,
        [](In s, Out out) { attention(s.call.q, s.call.k, s.call.v, out, s.options); });
    add("attention with a block mask", shape,
        [](In s, Out out) { attention(s.call.q, s.call.k, s.call.v, out, s.in_blocks); });
    add("attention_packed", shape, [](In s, Out out) {
      attention_packed(s.call.q, s.call.k, s.call.v, s.offsets.queries, s.offsets.keys, out,
                       s.in_blocks);
    });
    add("attention_cached", shape, [](In s, Out out) {
      attention_cached(s.call.q, s.cached.k_cache, s.cached.v_cache, s.cached.lengths, out,
                       s.cached.cache, s.options);
    });
    add("plan_attention", shape, [](In s, Out out) {
      run_plan(plan_attention(s.call.q, s.call.k, s.call.v, out, s.in_blocks), {.k = s.call.v});
    });
    add("plan_attention_packed", shape, [](In s, Out out) {
      run_plan(plan_attention_packed(s.call.q, s.call.k, s.call.v, s.offsets.queries,
                                     s.offsets.keys, out, s.options, 3),
               {.seed = 2});
    });
    add("plan_attention_cached", shape, [](In s, Out out) {
      run_plan(plan_attention_cached(s.call.q, s.cached.k_cache, s.cached.v_cache, s.cached.lengths,
                                     out, s.cached.cache, s.in_blocks),
               {});
    });
    add("merge", shape, [](In s, Out out) { merge(s.parts, s.lses, out); });
    add("weights", {2, 3, 140},
        [](In s, Out out) { weights(s.call.q, s.call.k, out, s.selection, s.options); });
    add("key_weights", {1, 140},
        [](In s, Out out) { key_weights(s.call.q, s.call.k, out, s.in_blocks); });
    add("write_cache", {2, 140, 1, 8}, [](In s, Out out) {
      write_cache(narrow(out, 0, {0, 1}), narrow(out, 0, {1, 2}), s.call.k, s.call.v, s.slots);
    });
  }

  void add_backward(std::string name, bool is_packed) {
    all.push_back({std::move(name), [s = shared_, is_packed](Factory& make) {
                     Call call = s->call;
                     call.options = s->options;
                     Gradients gradients = all_gradients(make, call);
                     gradients.out = s->call.q;
                     gradients.lse = s->lse;
                     Use use{{}, [=] {
                               if (is_packed) {
                                 attention_packed_backward(call.q, call.k, call.v,
                                                           s->offsets.queries, s->offsets.keys,
                                                           s->saved, gradients, s->options);
                               } else {
                                 attention_backward(call.q, call.k, call.v, s->saved, gradients,
                                                    s->in_blocks);
                               }
                             }};
                     for (const Wanted& each : wanted_of(call, gradients))
                       use.outputs.push_back(present(each.gradient));
                     return use;
                   }});
  }

  void add_tangent() {
    all.push_back({"attention_packed_tangent", [s = shared_](Factory& make) {
                     Tangents tangents = s->tangents;
                     tangents.out = make.poisoned(DType::f32, tangents.out.shape);
                     tangents.lse = make.poisoned(DType::f32, tangents.lse.shape);
                     return Use{{tangents.out, tangents.lse}, [=] {
                                  attention_packed_tangent(s->call.q, s->call.k, s->call.v,
                                                           s->offsets.queries, s->offsets.keys,
                                                           s->saved, tangents, s->in_blocks);
                                }};
                   }});
    all.push_back({"attention_backward_tangent", [s = shared_](Factory& make) {
                     const MutableTensorView grad_k = make.poisoned(DType::f32, s->call.k.shape);
                     return Use{{grad_k}, [=] {
                                  attention_backward_tangent(
                                      s->call.q, s->call.k, s->call.v, s->saved, s->tangents,
                                      {.out = s->call.q, .k = grad_k}, s->in_blocks);
                                }};
                   }});
  }

  void add_values() {
    add_answer("explain", [](In s) {
      return digest_of(explain(s.call.q, s.call.k, s.call.v, s.options).reason);
    });
    add_answer("backends", [](In) { return backends().size(); });
    add_answer("UseBackend", [](In s) {
      const UseBackend scope("cpu-generic");
      return digest_of(explain(s.call.q, s.call.k, s.call.v).backend);
    });
    add_answer("get_num_threads", [](In) { return get_num_threads() > 0; });
    add_answer("check", [](In) {
      check();
      return 0;
    });
    add_answer("Function", [](In s) {
      const Table limits(s.limits);
      return digest_of(Function([&](Arg b, Arg, Arg p, Arg j) {
                         return where(b > 0, limits[p] / 2.5, abs(j)) < 3 || false;
                       }).text());
    });
    add_answer("Function from text",
               [](In s) { return digest_of(Function(s.words, s.mask.tables()).text()); });
    add_answer("BlockMask", [](In s) { return digest_of(BlockMask(s.mask, 130, 140).bytes()); });
    add_answer("BlockMask::load",
               [](In s) { return digest_of(BlockMask::load(s.blocks.bytes()).picture()); });
    add_answer("BlockMask::view", [](In s) {
      return std::ranges::count(BlockMask::view(s.blocks.bytes()).blocks(8, 8), BlockKind::full);
    });
  }

  std::vector<EntryPoint> all;

 private:
  void add(std::string name, const Dims& shape, const std::function<void(In, Out)>& call) {
    all.push_back({std::move(name), [s = shared_, shape, call](Factory& make) {
                     const MutableTensorView out =
                         make.poisoned(shape.size() == 0 ? DType::f64 : DType::f32, shape);
                     return Use{{out}, [=] { call(*s, out); }};
                   }});
  }

  void add_answer(std::string name, const std::function<double(In)>& answer) {
    add(std::move(name), {}, [answer](In s, Out out) { set(out, {}, answer(s)); });
  }

  std::shared_ptr<const Shared> shared_;
};

}  // namespace

std::vector<std::byte> Use::results() const {
  std::vector<std::byte> bytes;
  for (const TensorView output : outputs) {
    const std::vector<std::byte> more = bytes_of(output);
    bytes.insert(bytes.end(), more.begin(), more.end());
  }
  return bytes;
}

bool Use::has_written() const { return !std::ranges::all_of(outputs, is_untouched); }

std::vector<EntryPoint> entry_points(Factory& make) {
  EntryList list(make);
  list.add_forward();
  list.add_backward("attention_backward", false);
  list.add_backward("attention_packed_backward", true);
  list.add_tangent();
  list.add_values();
  return std::move(list.all);
}

}  // namespace rapt::test
