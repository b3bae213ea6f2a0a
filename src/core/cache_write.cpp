#include "core/cache_write.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <optional>

#include "base/faults.hpp"
#include "base/float_mode.hpp"
#include "base/memory.hpp"
#include "core/argument.hpp"
#include "core/validate_cache.hpp"

namespace rapt {
namespace {

using checks::no_slot;

/// Sorting scattered slots would take as long as writing small tokens to them, so they are hashed.
void check_distinct(const std::vector<Index>& slots) {
  if (std::ranges::adjacent_find(slots, std::greater_equal{}) == slots.end()) return;
  constexpr Index nobody = -1;
  const auto bits = 1 + std::bit_width(slots.size());
  std::vector<Index> tokens(std::size_t{1} << bits, nobody);
  for (Index n = 0; n < std::ssize(slots); ++n) {
    if (slots[n] == no_slot) continue;
    std::size_t place = static_cast<std::uint64_t>(slots[n]) * 0x9e3779b97f4a7c15 >> (64 - bits);
    for (; tokens[place] != nobody; place = (place + 1) & (tokens.size() - 1)) {
      const Index earlier = tokens[place];
      if (slots[earlier] == slots[n])
        fail(words_for({FaultKind::slot_twice, {earlier, slots[n], n}}));
    }
    tokens[place] = n;
  }
}

void check_device(std::string_view name, const TensorView& tensor, Device device) {
  if (tensor.device == device) return;
  fail(name, " is on ", tensor.device, ", but k_cache is on ", device, "; expected one device");
}

Operand describe_slots(const TensorView& tensor, const Tokens& k) {
  check_device("slots", tensor, k.tensor.device);
  check_memory("slots", tensor, tensor.device);
  check_integer("slots", tensor);
  const Dims shape = joined(k.front(), {k.count()});
  if (tensor.shape != shape) {
    fail("slots has shape ", tensor.shape, "; expected one for each token, ", shape, ".\n  k is ",
         k.tensor.shape, ", read as ", k.reading.words(), ".");
  }
  return {"slots", tensor, {.batch_rank = k.axes.batch_rank, .row = k.axes.batch_rank}};
}

std::vector<Index> read_slots(const TensorView& tensor, const Tokens& cache) {
  const Index rows = cache.size(0);
  const Index size = cache.count();
  std::vector<Index> slots;
  for_each_integer(tensor, [&](Index slot) {
    require(checks::slot(std::ssize(slots), slot, rows * size), ", which has ", rows, " rows of ",
            size);
    slots.push_back(slot);
  });
  check_distinct(slots);
  return slots;
}

MutableOperand describe_found_scales(std::string_view name, const CacheScale& scale,
                                     const Tokens& cache) {
  const Operand scales = describe_token_scales(name, scale, cache);
  if (!scales) return {};
  const auto* writable = std::get_if<MutableTensorView>(&scale);
  if (writable == nullptr) {
    fail(name, " is read-only; expected a MutableTensorView, since token scales are written");
  }
  check_has_own_elements(name, scales.tensor);
  return {name, *writable, scales.axes};
}

CacheWrite::Side describe_side(const MutableTensorView& writable, const Tokens& cache,
                               const Tokens& tokens, std::string_view scale_name,
                               const CacheScale& scale) {
  check_same_heads(cache, tokens);
  check_same_channels(cache, tokens);
  check_has_own_elements(cache.name, cache.tensor);
  CacheWrite::Side side{{cache.name, writable, cache.axes}, tokens, {}};
  side.token_scales = describe_found_scales(scale_name, scale, cache);
  if (is_quantised(tokens.tensor.dtype)) {
    check_scales(scale_name, scale, cache.heads(), cache.tensor.device);
  } else {
    side.scales = describe_scales(scale_name, scale, cache);
    side.device_scales = device_scales(scale_name, scale);
    if (cache.tensor.dtype == DType::i8) side.refused = checks::Refused::not_finite;
    if (cache.tensor.dtype == DType::f8_e4m3 && scale.index() == 0) {
      side.refused = checks::Refused::too_large;
    }
  }
  return side;
}

/// The channel of `whole` at which `part` begins, if it is a run of its channels.
std::optional<Index> channel_in(const Tokens& whole, const Tokens& part) {
  const int column = whole.axes.column;
  for (int axis = 0; axis <= column; ++axis) {
    if (part.size(axis) > 1 && part.stride(axis) != whole.stride(axis)) return {};
  }
  const auto bytes = static_cast<Index>(reinterpret_cast<std::uintptr_t>(part.tensor.data) -
                                        reinterpret_cast<std::uintptr_t>(whole.tensor.data));
  const Index step = whole.stride(column);
  const Index first = step == 0 ? 0 : bytes / step;
  if (first * step != bytes || first < 0 || first + part.channels() > whole.channels()) return {};
  return first;
}

bool are_same(const MutableOperand& a, const MutableOperand& b) {
  if (!a || !b) return !a && !b;
  for (int axis = 0; axis < a.tensor.rank(); ++axis) {
    if (a.stride(axis) != b.stride(axis)) return false;
  }
  return a.tensor.data == b.tensor.data;
}

/// Token scales are written as a cache is, so they share no memory with anything else.
void check_scales_apart(const CacheWrite& write, const CacheWrite::Side& side,
                        const Operand& slots) {
  const MutableOperand& scales = side.token_scales;
  if (!scales) return;
  const auto check = [&](const auto& other) {
    if (!other || !may_overlap(scales.tensor, other.tensor)) return;
    fail(scales.name, " overlaps ", other.name, " in memory; expected an array of its own");
  };
  check(slots);
  for (const CacheWrite::Side& each : write.sides) {
    check(each.cache);
    check(each.tokens);
    check(each.device_scales);
  }
  const CacheWrite::Side& keys = write.sides.front();
  if (&side != &keys && !may_overlap(keys.cache.tensor, side.cache.tensor))
    check(keys.token_scales);
}

/// Where the caches share channels, writing K also writes V. So V must have nothing else to say.
void check_v_is_in_k(CacheWrite& write, const Tokens& k, const Tokens& v, Index first) {
  const bool has_device_scales = write.sides[0].device_scales || write.sides[1].device_scales;
  if (!are_same(write.sides[0].token_scales, write.sides[1].token_scales) ||
      (!has_device_scales && write.sides[0].scales != write.sides[1].scales)) {
    fail(words_for({FaultKind::scales_differ}));
  }
  check_same_type(k, v);
  if (!has_device_scales && channel_in(k, v) == first) return;
  if (write.device_metadata) {
    write.device_metadata->v_in_k = write.sides[1];
    write.device_metadata->first_channel = first;
    return;
  }
  const std::size_t bytes = size_of(k.tensor.dtype);
  for (Index n = 0; n < std::ssize(write.slots); ++n) {
    if (write.slots[n] == no_slot) continue;
    const Slice key = write.token(k, n);
    const Slice value = write.token(v, n);
    for (Index head = 0; head < v.heads(); ++head) {
      for (Index c = 0; c < v.channels(); ++c) {
        if (std::memcmp(value.at(head, 0, c), key.at(head, 0, first + c), bytes) == 0) continue;
        fail(words_for({FaultKind::v_differs, {n, first, v.channels()}}));
      }
    }
  }
}

}  // namespace

MutableSlice CacheWrite::slot(const MutableOperand& cache, Index n) const {
  const Index size = cache.size(cache.axes.row);
  return cache.slice(cache.tensor.shape, slots[n] / size, slots[n] % size);
}

CacheWrite describe_write(const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                          const TensorView& k, const TensorView& v, const TensorView& slots,
                          const WriteOptions& options) {
  const FloatMode mode(Subnormals::keep);
  const auto read = [&](std::string_view name, const TensorView& tensor, Front front) {
    check_device(name, tensor, k_cache.device);
    return describe_tokens(name, tensor, tensor.device, {options.layout, front}, k_cache.dtype);
  };
  const Tokens key_cache = read("k_cache", k_cache, Front::cache_rows);
  const Tokens value_cache = read("v_cache", v_cache, Front::cache_rows);
  check_same_type(key_cache, value_cache);
  check_same_tokens(key_cache, value_cache);
  const Tokens keys = read("k", k, Front::any_batch);
  const Tokens values = read("v", v, Front::any_batch);
  check_same_tokens(keys, values);

  CacheWrite write{
      .sides = {describe_side(k_cache, key_cache, keys, "k_scale", options.k_scale),
                describe_side(v_cache, value_cache, values, "v_scale", options.v_scale)},
      .batch = keys.front(),
      .tokens = keys.count(),
      .slots = {},
      .stream = options.stream};
  const Operand targets = describe_slots(slots, keys);
  if (is_on_cpu(slots)) {
    write.slots = read_slots(slots, key_cache);
  } else {
    write.device_metadata = {targets};
    for (const Operand& input :
         {targets, write.sides[0].device_scales, write.sides[1].device_scales}) {
      if (input && (may_overlap(k_cache, input.tensor) || may_overlap(v_cache, input.tensor))) {
        fail(input.name, " overlaps a cache in memory; expected a copy");
      }
    }
  }
  for (const Tokens* cache : {&key_cache, &value_cache}) {
    for (const Tokens* tokens : {&keys, &values}) {
      if (!may_overlap(cache->tensor, tokens->tensor)) continue;
      fail(tokens->name, " overlaps ", cache->name, " in memory; expected a copy");
    }
  }
  for (const CacheWrite::Side& side : write.sides) check_scales_apart(write, side, targets);
  if (may_overlap(k_cache, v_cache)) {
    const std::optional<Index> first = channel_in(key_cache, value_cache);
    if (!first) {
      fail(
          "v_cache overlaps k_cache in memory; expected an array of its own, or a run of "
          "k_cache's channels");
    }
    check_v_is_in_k(write, keys, values, *first);
    write.sides.pop_back();
  }
  return write;
}

}  // namespace rapt
