#include "core/validate.hpp"

#include <algorithm>

#include "base/faults.hpp"
#include "base/float_mode.hpp"
#include "base/memory.hpp"
#include "core/argument.hpp"
#include "core/validate_cache.hpp"

namespace rapt {
namespace {

void check_types(const Tokens& q, const Tokens& k, const Tokens& v) {
  check_same_type(k, v);
  const DType of_q = q.tensor.dtype;
  const DType stored = k.tensor.dtype;
  if (of_q == stored || (of_q == DType::f32 && size_of(stored) == 2)) return;
  if (is_quantised(stored) && of_q != DType::f64) return;
  if (v.name == k.name) {
    fail<ArgumentTypeError>("q is ", of_q, ", but k is ", stored,
                            "; expected one type, or a float32 q over a 16-bit k");
  }
  fail<ArgumentTypeError>("q is ", of_q, ", but ", k.name, " and ", v.name, " are ", stored,
                          is_quantised(stored)
                              ? "; expected a float32, bfloat16 or float16 q over an 8-bit cache"
                              : "; expected one type, or a float32 q over 16-bit k and v");
}

void check_shapes(const Tokens& q, const Tokens& k, const Tokens& v) {
  for (const Tokens* other : {&k, &v}) {
    if (other->reading.front != Front::cache_rows && other->front() != q.front()) {
      fail(other->name, " has the batch shape ", other->front(), "; expected q's, ", q.front(),
           how_both_are_read(q, *other), "\n  A broadcast view shares keys at no cost.");
    }
  }
  check_same_channels(q, k);
  check_same_tokens(k, v);
  if (q.heads() != 0 && (k.heads() == 0 || q.heads() % k.heads() != 0)) {
    fail("q has ", q.heads(), " heads, which is not a multiple of the ", k.heads(), " heads of ",
         k.name, how_both_are_read(q, k),
         "\n  If heads and tokens lie the other way round, set layout.");
  }
}

Operand describe_offsets(std::string_view name, const TensorView& tensor, Device device) {
  check_memory(name, tensor, device);
  check_integer(name, tensor);
  if (tensor.rank() != 1 || tensor.empty()) {
    fail(name, " has shape ", tensor.shape, "; expected (sequences + 1,)");
  }
  return {name, tensor, {.column = 0}};
}

std::vector<Index> read_offsets(FaultKind kind, const Operand& array, const Operand& tokens) {
  const Index limit = tokens.size(tokens.axes.row);
  std::vector<Index> offsets;
  offsets.reserve(array.size(0));
  for_each_integer(array.tensor, [&](Index offset) {
    const Index before = offsets.empty() ? 0 : offsets.back();
    require(checks::offset(kind, std::ssize(offsets), offset, before, limit));
    offsets.push_back(offset);
  });
  return offsets;
}

const TensorView* query_offsets_of(const Inputs& inputs) {
  if (!inputs.cached) return inputs.offsets ? &inputs.offsets->queries : nullptr;
  const std::optional<TensorView>& offsets = inputs.cached->options.cu_seqlens_q;
  return offsets ? &*offsets : nullptr;
}

/// `device_metadata` is null on the CPU.
void describe_batch(const Tokens& q, const Tokens& k, const Inputs& inputs, Batch& batch,
                    DeviceMetadata* device_metadata) {
  batch.shape = q.front();
  batch.query_tokens = q.count();
  batch.key_tokens = k.count();
  if (const TensorView* tensor = query_offsets_of(inputs)) {
    const Operand offsets = describe_offsets("cu_seqlens_q", *tensor, q.tensor.device);
    batch.shape = {offsets.size(0) - 1};
    if (device_metadata != nullptr) {
      device_metadata->query_offsets = offsets;
      batch.has_device_offsets = true;
    } else {
      batch.query_offsets = read_offsets(FaultKind::query_offset, offsets, q);
    }
  }
  if (inputs.cached) {
    describe_cached_keys(*inputs.cached, k, batch, device_metadata);
  } else if (inputs.offsets) {
    const Operand offsets = describe_offsets("cu_seqlens_k", inputs.offsets->keys, q.tensor.device);
    if (device_metadata != nullptr) {
      device_metadata->key_offsets = offsets;
    } else {
      batch.key_offsets = read_offsets(FaultKind::key_offset, offsets, k);
    }
    if (offsets.size(0) != batch.entries() + 1) {
      fail("cu_seqlens_k has ", offsets.size(0), " offsets; expected the ", batch.entries() + 1,
           " of cu_seqlens_q");
    }
  }
}

void check_first_key(Index first_key, const Batch& batch) {
  if (batch.ragged()) fail("a stretch of keys is packed or cached; expected dense k and v");
  if (first_key < 0 || first_key > max_position - batch.key_tokens) {
    fail("a stretch of keys starts at ", first_key, "; expected numbers from 0 to 2^56");
  }
}

}  // namespace

Problem describe(const Inputs& inputs, const Options& options, Purpose purpose) {
  const FloatMode mode(Subnormals::keep);  // The default scale and dropout's are computed here.
  const Layout layout = options.layout;
  const Device device = inputs.q.device;
  const bool cached = inputs.cached.has_value();
  const Front unpacked = cached ? Front::one_batch : Front::any_batch;
  const Reading of_queries{layout, query_offsets_of(inputs) == nullptr ? unpacked : Front::nothing};
  const Reading of_keys{layout, cached ? Front::cache_rows : of_queries.front};
  const Tokens q = describe_tokens("q", inputs.q, device, of_queries);
  const Tokens k = describe_tokens(cached ? "k_cache" : "k", inputs.k, device, of_keys);
  const Tokens v = inputs.lacks_values
                       ? k
                       : describe_tokens(cached ? "v_cache" : "v", inputs.v, device, of_keys);
  check_types(q, k, v);
  check_shapes(q, k, v);

  Problem problem;
  if (!is_on_cpu(inputs.q)) problem.device_metadata = std::make_shared<DeviceMetadata>();
  DeviceMetadata* const device_metadata = problem.device_metadata.get();
  describe_batch(q, k, inputs, problem.batch, device_metadata);
  problem.heads = {.query = q.heads(), .kv = k.heads()};
  problem.sizes = {static_cast<int>(k.channels()), static_cast<int>(v.channels())};
  problem.q = q;
  problem.k = k;
  problem.v = v;
  problem.first_key = inputs.first_key;
  if (inputs.first_key) check_first_key(*inputs.first_key, problem.batch);
  if (inputs.cached) {
    const CacheOptions& cache = inputs.cached->options;
    problem.k_scales = describe_scales("k_scale", cache.k_scale, k);
    problem.v_scales = describe_scales("v_scale", cache.v_scale, v);
    problem.k_token_scales = describe_token_scales("k_scale", cache.k_scale, k);
    problem.v_token_scales = describe_token_scales("v_scale", cache.v_scale, v);
    if (device_metadata != nullptr) {
      device_metadata->k_scale = device_scales("k_scale", cache.k_scale);
      device_metadata->v_scale = device_scales("v_scale", cache.v_scale);
    }
  }
  describe_options(inputs, options, purpose, problem);
  return problem;
}

}  // namespace rapt
