#include "support/cached_call.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <string>

#include "core/argument.hpp"
#include "core/validate_cache.hpp"
#include "support/accuracy.hpp"
#include "support/formats.hpp"
#include "support/formula.hpp"
#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

template <class Void>
BasicTensorView<Void> as_bytes(BasicTensorView<Void> array) {
  array.dtype = DType::u8;
  return array;
}

MutableTensorView random_tokens(Factory& make, DType dtype, const Dims& shape) {
  if (size_of(dtype) > 1) return make.normal(dtype, shape);
  const MutableTensorView tokens = make.poisoned(dtype, shape);
  for_each_index(shape, [&](const Dims& index) {
    const Index pattern = make.random().between(0, 255);
    const bool is_nan = dtype == DType::f8_e4m3 && pattern % 128 == 127;
    set(as_bytes(tokens), index, is_nan ? 0 : static_cast<double>(pattern));
  });
  return tokens;
}

/// `to` has the shape of `from`, or a leading axis of 1 more.
void copy_bits(const TensorView& from, const MutableTensorView& to) {
  for_each_index(to.shape, [&](const Dims& index) {
    std::memcpy(static_cast<std::byte*>(to.data) + offset_of(to, index),
                static_cast<const std::byte*>(from.data) + offset_of(from, index),
                size_of(from.dtype));
  });
}

MutableTensorView empty_cache(Factory& make, const TensorView& tokens, Index rows, Index slots,
                              Order order) {
  const Index heads = tokens.shape[1];
  const Index channels = tokens.shape[2];
  if (order == Order::head_major) {
    return in_layout(make.poisoned(tokens.dtype, {rows, heads, slots, channels}), Layout::bhsd);
  }
  return make.poisoned(tokens.dtype, {rows, slots, heads, channels},
                       order == Order::tangled ? Strides::tangled : Strides::contiguous);
}

/// The keys that fill each row of a cache, and the rows of each sequence.
struct Rows {
  std::vector<Range> keys;
  std::vector<std::vector<Index>> of_sequence;
};

Rows rows_of(const Call& call, Index page_size) {
  Rows rows;
  // By contents. GCC 12 wrongly warns of an overread where vectors of bytes are ordered.
  std::map<std::string, Index> known;
  for (const Member& member : members_of(call)) {
    std::vector<Index>& own = rows.of_sequence.emplace_back();
    if (page_size == 0) rows.keys.push_back(member.keys);
    for (Index j = member.keys.begin; page_size > 0 && j < member.keys.end; j += page_size) {
      const Range keys = Range{j, j + page_size}.within(member.keys);
      std::string contents;
      for (const std::byte x : bytes_of(narrow(call.k, 0, keys))) contents += static_cast<char>(x);
      for (const std::byte x : bytes_of(narrow(call.v, 0, keys))) contents += static_cast<char>(x);
      const auto [page, is_new] = known.try_emplace(contents, std::ssize(rows.keys));
      if (is_new) rows.keys.push_back(keys);
      own.push_back(page->second);
    }
  }
  return rows;
}

/// The row and the slot of each of the call's keys.
std::vector<Dims> slots_of(const CachedCall& cached) {
  std::vector<Dims> slots(cached.call.k.shape[0]);
  const std::optional<TensorView>& table = cached.cache.page_table;
  const Index size = cached.k_cache.shape[1];
  for (Index b = 0; const Member& member : members_of(cached.call)) {
    for (Index j = 0; j < member.keys.size(); ++j) {
      slots[member.keys.begin + j] = {table ? static_cast<Index>(get(*table, {b, j / size})) : b,
                                      j % size};
    }
    ++b;
  }
  return slots;
}

MutableTensorView restored(Factory& make, const CachedCall& cached, const TensorView& stored,
                           const CacheScale& scale) {
  const std::optional<TensorView> array = array_in(scale);
  const bool is_of_tokens = array && array->rank() == 3;
  const std::vector<Dims> slots = is_of_tokens ? slots_of(cached) : std::vector<Dims>{};
  return make.array(DType::f64, stored.shape, [&](const Dims& index) {
    const double x = stored.dtype == DType::f8_e4m3
                         ? float8_value(static_cast<int>(get(as_bytes(stored), index)))
                         : get(stored, index);
    if (array) return x * get(*array, joined(is_of_tokens ? slots[index[0]] : Dims{}, {index[1]}));
    return scale.index() == 0 ? x : x * std::get<double>(scale);
  });
}

/// Splits an axis of packed tokens into sequences, which become the first axis.
MutableTensorView unpacked(MutableTensorView array, int axis, Index sequences) {
  array.shape[axis] /= sequences;
  array.strides = joined({array.shape[axis] * array.strides[axis]}, array.strides);
  array.shape = joined({sequences}, array.shape);
  return array;
}

/// Calls `entry` with the arguments of attention_cached.
auto with_arguments(const CachedCall& cached, Result result, const std::string& backend,
                    const auto& entry) {
  MutableTensorView q = cached.call.q;
  CacheOptions cache = cached.cache;
  Options options = cached.call.options;
  if (cached.has_batch_axis) {
    const Index sequences = cached.lengths.shape[0];
    q = unpacked(q, 0, sequences);
    result = {unpacked(result.out, 0, sequences), unpacked(result.lse, 1, sequences)};
    cache.cu_seqlens_q.reset();
    const auto cut = [&](TensorView& pairs) {
      if (pairs.shape[pairs.rank() - 2] != 1) pairs = narrow(pairs, -2, {0, q.shape[1]});
    };
    if (auto* mask = std::get_if<TensorView>(&options.mask)) cut(*mask);
    for (TensorView& bias : options.bias) cut(bias);
  }
  options.lse = result.lse;
  options.backend = backend;
  const Layout layout = options.layout;
  for (CacheScale* scale : {&cache.k_scale, &cache.v_scale}) {
    if (const auto array = token_scales_in(*scale)) *scale = scales_in_layout(*array, layout);
  }
  return entry(in_layout(q, layout), in_layout(cached.k_cache, layout),
               in_layout(cached.v_cache, layout), cached.lengths, in_layout(result.out, layout),
               cache, options);
}

CacheScale random_scale(Factory& make, const CachedCall& cached) {
  const TensorView cache = cached.k_cache;
  if (size_of(cache.dtype) == 1 && make.random().chance(0.5)) return cached.token_scales(make);
  const double size = size_of(cache.dtype) == 1 ? 0.01 : 1;
  const auto draw = [&](const Dims&) { return size * (0.5 + make.random().fraction()); };
  if (make.random().chance(0.4)) return draw({});
  const Dims shape = make.random().chance(0.2) ? Dims{} : Dims{cache.shape[2]};
  return TensorView(make.array(float_type(make.random()), shape, draw, Strides::tangled));
}

}  // namespace

Call ragged_call(Factory& make, const std::vector<Lengths>& sequences, Heads heads, HeadSizes sizes,
                 DType q_type, std::optional<DType> stored) {
  std::vector<double> query_offsets{0};
  std::vector<double> key_offsets{0};
  Lengths total{0, 0};
  for (const Lengths& each : sequences) {
    query_offsets.push_back(static_cast<double>(total.queries += each.queries));
    key_offsets.push_back(static_cast<double>(total.keys += each.keys));
  }
  const Dims offsets{std::ssize(key_offsets)};
  return {.q = make.normal(q_type, {total.queries, heads.query, sizes.key}),
          .k = random_tokens(make, stored.value_or(q_type), {total.keys, heads.kv, sizes.key}),
          .v = random_tokens(make, stored.value_or(q_type), {total.keys, heads.kv, sizes.value}),
          .offsets = Offsets{make.of(DType::i32, offsets, query_offsets),
                             make.of(DType::i32, offsets, key_offsets)}};
}

CachedCall::CachedCall(Factory& make, Call packed, const Storage& storage)
    : call(std::move(packed)) {
  Random& random = make.random();
  const std::vector<Member> members = members_of(call);
  const auto length = [&](const Dims& at) { return members[at[0]].keys.size(); };
  lengths = make.array(random.pick({DType::i32, DType::i64, DType::u16}), {std::ssize(members)},
                       length, Strides::tangled);
  Index longest = 0;
  for (const Member& member : members) longest = std::max(longest, member.keys.size());

  const bool paged = storage.page_size > 0;
  const Rows rows = rows_of(call, storage.page_size);
  const Index count = std::ssize(rows.keys) + random.pick({0, 0, 2});
  const Index slots = paged ? storage.page_size : longest + random.pick({0, 0, 5});
  const std::vector<Index> shuffled = random.permutation(count);
  k_cache = empty_cache(make, call.k, count, slots, storage.order);
  v_cache = empty_cache(make, call.v, count, slots, storage.order);
  for (Index n = 0; n < std::ssize(rows.keys); ++n) {
    const Index row = paged ? shuffled[n] : n;
    for (const auto& [tokens, to] : {std::pair(call.k, k_cache), std::pair(call.v, v_cache)}) {
      copy_bits(narrow(tokens, 0, rows.keys[n]),
                narrow(narrow(to, 0, {row, row + 1}), 1, {0, rows.keys[n].size()}));
    }
  }
  if (paged) {
    const auto page = [&](const Dims& at) {
      const std::vector<Index>& own = rows.of_sequence[at[0]];
      return at[1] < std::ssize(own) ? shuffled[own[at[1]]] : random.pick<Index>({-1, count});
    };
    const Dims shape{std::ssize(members), (longest + slots - 1) / slots + random.pick({0, 1})};
    cache.page_table = make.array(random.pick({DType::i16, DType::i32, DType::i64, DType::u32}),
                                  shape, page, Strides::tangled);
  }
  if (call.offsets) cache.cu_seqlens_q = call.offsets->queries;
  if (size_of(call.k.dtype) == 1) cache.k_scale = cache.v_scale = 0.01;
}

MutableTensorView CachedCall::token_scales(Factory& make, double size) const {
  Random& random = make.random();
  const MutableTensorView scales = make.poisoned(
      DType::f32, leading(k_cache.shape, 3), random.pick({Strides::contiguous, Strides::tangled}));
  for (const Dims& slot : slots_of(*this)) {
    for (Index head = 0; head < scales.shape[2]; ++head) {
      set(scales, joined(slot, {head}), size * (0.001 + random.fraction() / 70));
    }
  }
  return scales;
}

void CachedCall::run_into(const Result& result, const std::string& backend) const {
  with_arguments(*this, result, backend, attention_cached);
}

Result CachedCall::run(Factory& make, const std::string& backend) const {
  const Result result = outputs_for(make, call);
  run_into(result, backend);
  return result;
}

Plan CachedCall::plan_into(const Result& result, const std::string& backend, int threads) const {
  return with_arguments(*this, result, backend, [&](const auto&... arguments) {
    return plan_attention_cached(arguments..., threads);
  });
}

Call CachedCall::plain(Factory& make) const {
  Call same = call;
  same.k = restored(make, *this, call.k, cache.k_scale);
  same.v = restored(make, *this, call.v, cache.v_scale);
  if (!cache.new_token_mask) return same;

  const TensorView among_new = *cache.new_token_mask;
  const std::vector<Member> members = members_of(call);
  Lengths longest{0, 0};
  for (const Member& member : members) {
    longest = {std::max(longest.queries, member.queries.size()),
               std::max(longest.keys, member.keys.size())};
  }
  Call masked = call;
  masked.options = {.mask = call.options.mask};
  const auto visible = [&](const Dims& at) {
    const Member& member = members[at[0]];
    if (at[2] >= member.queries.size() || at[3] >= member.keys.size()) return false;
    const Index column = at[3] - (member.keys.size() - member.queries.size());
    return sees(masked, member, at[1], at[2], at[3]) &&
           (column < 0 || get(among_new, {at[0], at[1], at[2], column}) != 0);
  };
  same.options.mask = make.array(
      DType::boolean, {std::ssize(members), call.heads(), longest.queries, longest.keys}, visible);
  return same;
}

MutableTensorView tree_mask(Factory& make, const Dims& shape) {
  const MutableTensorView mask = make.poisoned(DType::boolean, shape, Strides::tangled);
  const int row = shape.size() - 2;
  Index parent = 0;
  for_each_index(shape, [&](const Dims& at) {
    if (at[row + 1] == 0) parent = make.random().between(-1, at[row] - 1);
    Dims of_parent = at;
    of_parent[row] = parent;
    set(mask, at, at[row + 1] == at[row] ? 1 : parent < 0 ? 0 : get(mask, of_parent));
  });
  return mask;
}

CachedCall random_cached_call(Factory& make) {
  Random& random = make.random();
  const bool alike = random.chance(0.4);
  const auto queries = [&] { return random.pick<Index>({1, 1, 1, 1, 2, 3, 5, 9, 20, 0}); };
  std::vector<Lengths> sequences(random.between(1, 3), {queries(), 0});
  Index most_queries = 0;
  for (Lengths& each : sequences) {
    if (!alike) each.queries = queries();
    each.keys = random.pick<Index>({0, 1, 16, 62, 64, 64, 100, 127}) + random.pick({0, 0, 1, 2});
    most_queries = std::max(most_queries, each.queries);
  }
  const Index kv_heads = random.between(1, 2);
  const Heads heads{kv_heads * random.pick({1, 1, 2, 3, 4}), kv_heads};
  const auto size = [&] { return random.pick({1, 3, 8, 16, 17, 32, 40, 67}); };
  const DType stored =
      random.chance(0.4) ? random.pick({DType::i8, DType::f8_e4m3}) : float_type(random);
  const DType q_type = size_of(stored) == 1   ? random.pick({DType::f32, DType::bf16, DType::f16})
                       : size_of(stored) == 2 ? random.pick({DType::f32, stored})
                                              : stored;
  Call call = ragged_call(make, sequences, heads, {size(), size()}, q_type, stored);
  if (sequences.size() > 1 && random.chance(0.5)) {  // A common prefix.
    const Index prefix = std::min(sequences[0].keys, sequences[1].keys);
    for (const MutableTensorView& tokens : {call.k, call.v}) {
      copy_bits(narrow(tokens, 0, {0, prefix}),
                narrow(tokens, 0, {sequences[0].keys, sequences[0].keys + prefix}));
    }
  }
  if (!alike && random.chance(0.3)) {  // Queries that no sequence owns.
    call.q = make.normal(q_type, {call.query_tokens() + 2, heads.query, call.key_size()});
  }
  call.options.layout = random.pick({Layout::bshd, Layout::bhsd});
  add_random_options(make, call, random.pick({0.1, 0.3, 0.7}));
  add_random_functions(make, call, 0.25);
  add_random_dropout(make, call, 0.2);

  CachedCall cached(make, call,
                    {random.pick<Index>({0, 0, 0, 1, 2, 3, 7, 16, 64, 100}),
                     random.pick({Order::token_major, Order::head_major, Order::tangled})});
  cached.has_batch_axis = alike;
  if (size_of(stored) == 1 || random.chance(0.1)) {
    cached.cache.k_scale = random_scale(make, cached);
    cached.cache.v_scale = random_scale(make, cached);
  }
  if (random.chance(0.3)) {
    const Index side = most_queries + (alike ? 0 : random.pick({0, 2}));
    const Dims front = random.pick<Dims>({{}, {call.batch()[0], 1}, {1, heads.query}});
    cached.cache.new_token_mask = tree_mask(make, joined(front, {side, side}));
  }
  return cached;
}

testing::AssertionResult is_accurate_everywhere(Factory& make, const CachedCall& cached) {
  const Expectation expected(cached.plain(make));
  for (const std::string& backend : backends_for(cached.call)) {
    const Result result = outputs_for(make, cached.call, Strides::tangled);
    cached.run_into(result, backend);
    if (auto verdict = expected.admits(result); !verdict) return verdict << " on " << backend;
    if (!make.gaps_are_untouched(result.out) || !make.gaps_are_untouched(result.lse)) {
      return testing::AssertionFailure() << backend << " wrote between the elements of an output";
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace rapt::test
