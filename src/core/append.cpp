#include "core/append.hpp"

#include <algorithm>

#include "base/memory.hpp"
#include "core/argument.hpp"
#include "core/backend.hpp"
#include "core/tokens.hpp"

namespace rapt {
namespace {

/// The members of `axes` number the axes of `tensor`, whose first runs over entries.
gpu::Array array_of(const TensorView& tensor, const Axes& axes) {
  if (tensor.empty()) return {};
  const Operand operand{"array", tensor, axes};
  return {.data = static_cast<char*>(const_cast<void*>(tensor.data)),
          .entry_stride = operand.stride(0),
          .head_stride = operand.stride(axes.head),
          .row_stride = operand.stride(axes.row),
          .column_stride = operand.stride(axes.column),
          .type = tensor.dtype,
          .batch_strides = 0};
}

void check_companions(const AppendOptions& given, bool has_k) {
  const auto check = [](std::string_view name, bool is_given, std::string_view needed,
                        bool is_there) {
    if (is_given && !is_there) fail(name, " is given without ", needed, "; expected both");
  };
  const bool has_cos = given.rotary_cos.has_value();
  const bool has_sin = given.rotary_sin.has_value();
  check("k", has_k, "cache_seqlens", given.cache_seqlens.index() != 0);
  check("rotary_cos", has_cos, "rotary_sin", has_sin);
  check("rotary_sin", has_sin, "rotary_cos", has_cos);
  check("rotary_cos", has_cos, "k", has_k);
}

gpu::Array per_sequence(std::string_view name, const TensorView& tensor, const Tokens& q) {
  check_memory(name, tensor, q.tensor.device);
  check_integer(name, tensor);
  if (tensor.shape != q.front()) fail(name, " has shape ", tensor.shape, "; expected ", q.front());
  return array_of(tensor, {});
}

void describe_pages(const AppendOptions& given, const Tokens& q, const Tokens& cache,
                    gpu::Append& call) {
  call.table_rows = call.pool = cache.size(0);
  call.table_columns = 1;
  call.page_size = cache.count();
  if (given.cache_batch_idx) call.rows = per_sequence("cache_batch_idx", *given.cache_batch_idx, q);
  if (given.block_table) {
    const TensorView& table = *given.block_table;
    check_memory("block_table", table, q.tensor.device);
    check_integer("block_table", table);
    if (table.rank() != 2 || (!given.cache_batch_idx && table.shape[0] != call.sequences)) {
      fail("block_table has shape ", table.shape, "; expected (",
           given.cache_batch_idx ? "rows" : text(call.sequences), ", pages)");
    }
    call.table = array_of(table, {.column = 1});
    call.table_rows = table.shape[0];
    call.table_columns = std::min(table.shape[1], max_position / std::max<Index>(cache.count(), 1));
  } else if (!given.cache_batch_idx && call.pool < call.sequences) {
    fail("k_cache has ", call.pool, " rows; expected at least q's ", call.sequences);
  }
}

void describe_angles(const TensorView& cos, const TensorView& sin, const Tokens& q,
                     gpu::Append& call) {
  const auto table = [&](std::string_view name, const TensorView& tensor) {
    check_memory(name, tensor, q.tensor.device);
    check_float(name, tensor);
    if (tensor.rank() != 2)
      fail(name, " has shape ", tensor.shape, "; expected (positions, pairs)");
    return array_of(tensor, {.column = 1});
  };
  call.cos = table("rotary_cos", cos);
  call.sin = table("rotary_sin", sin);
  if (sin.shape != cos.shape) fail("rotary_sin has shape ", sin.shape, "; expected ", cos.shape);
  if (cos.shape[1] > q.channels() / 2) {
    fail("rotary_cos has shape ", cos.shape, ", so it rotates ", cos.shape[1],
         " pairs of channels; expected at most the ", q.channels(), " channels of a head");
  }
  call.angles = cos.shape[0];
  call.pairs = static_cast<int>(cos.shape[1]);
  call.channels = static_cast<int>(q.channels());
}

/// Lays contiguous arrays out in one piece of memory.
class Intermediates {
 public:
  explicit Intermediates(Device device) : device_(device) {}

  void add(TensorView& view, DType dtype, const Dims& shape) {
    double bytes = size_of(dtype);
    for (const Index size : shape) bytes *= static_cast<double>(size);
    if (bytes > static_cast<double>(max_position)) throw std::bad_alloc();
    view = {nullptr, dtype, shape, contiguous_strides(shape), device_};
    views_.emplace_back(&view, bytes_);
    bytes_ += static_cast<Index>(aligned(static_cast<std::size_t>(bytes)));
  }

  void place(const Allocate& allocate) const {
    const auto* const memory = static_cast<const std::byte*>(allocate(bytes_));
    for (const auto& [view, offset] : views_) view->data = memory + offset;
  }

 private:
  Device device_;
  std::vector<std::pair<TensorView*, Index>> views_;
  Index bytes_ = 0;
};

/// `step` has the arrays that q and k are rotated into.
void describe_rotations(const Tokens& q, const Tokens& k, const Options& options, Append& step) {
  const auto rotation = [](const Tokens& from, const TensorView& to, Index by) {
    return gpu::Append::Rotation{array_of(from.tensor, from.axes), array_of(to, from.axes),
                                 from.heads() == 0 ? 0 : from.count(), from.heads(), by};
  };
  const bool is_ordered = options.causal || options.window.left || options.window.right;
  step.call.rotations[0] = rotation(q, step.attention.q, is_ordered ? 1 : 0);
  step.call.rotations[1] = rotation(k, step.k, 1);
  step.call.positions = std::max(is_ordered ? q.count() : std::min<Index>(q.count(), 1), k.count());
}

template <class T>
T* data_of(const TensorView& view) {
  return static_cast<T*>(const_cast<void*>(view.data));
}

}  // namespace

Append describe_append(const AppendInputs& inputs, const AppendOptions& given,
                       const Options& options, const Allocate& allocate) {
  const Device device = inputs.q.device;
  const auto read = [&](std::string_view name, const TensorView& tensor, Front front,
                        DType stored) {
    return describe_tokens(name, tensor, device, {Layout::bshd, front}, stored);
  };
  const Tokens q = read("q", inputs.q, Front::one_batch, DType::f32);
  const Tokens cache = read("k_cache", inputs.k_cache, Front::cache_rows, DType::f32);
  check_companions(given, inputs.k.has_value());

  Append step{.call = {},
              .stream = options.stream,
              .attention = {.q = inputs.q, .k = inputs.k_cache, .v = inputs.v_cache}};
  gpu::Append& call = step.call;
  const Index sequences = call.sequences = q.size(0);
  describe_pages(given, q, cache, call);
  const auto* const common = std::get_if<Index>(&given.cache_seqlens);
  call.common_filled = common != nullptr ? *common : call.capacity();
  if (const auto* each = std::get_if<TensorView>(&given.cache_seqlens)) {
    call.filled = per_sequence("cache_seqlens", *each, q);
  }

  Intermediates made(device);
  Cached& cached = step.attention.cached.emplace();
  made.add(cached.lengths, DType::i64, {sequences});
  cached.options.page_table = given.block_table;
  if (given.cache_batch_idx) {
    made.add(cached.options.page_table.emplace(), DType::i64, {sequences, call.table_columns});
  }
  if (given.cache_leftpad) {
    call.padding = per_sequence("cache_leftpad", *given.cache_leftpad, q);
    made.add(step.key_mask.emplace(), DType::boolean, {sequences, call.capacity()});
  }
  Tokens k{};
  if (inputs.k) {
    k = read("k", *inputs.k, Front::one_batch, inputs.k_cache.dtype);
    if (k.front() != q.front()) {
      fail("k has shape ", k.tensor.shape, "; expected q's batch of ", sequences);
    }
    check_same_channels(q, k);
    call.new_tokens = k.count();
    step.k = k.tensor;
    made.add(step.slots, DType::i64, {sequences, k.count()});
  }
  if (given.rotary_cos && given.rotary_sin) {
    describe_angles(*given.rotary_cos, *given.rotary_sin, q, call);
    call.is_interleaved = given.rotary_interleaved;
    // A rotation may leave an 8-bit type's range, which the write must get to see.
    made.add(step.k, is_quantised(k.tensor.dtype) ? DType::f32 : k.tensor.dtype, k.tensor.shape);
    made.add(step.attention.q, q.tensor.dtype, q.tensor.shape);
  }

  made.place(allocate);
  if (given.rotary_cos) describe_rotations(q, k, options, step);
  call.lengths = data_of<Index>(cached.lengths);
  call.slots = data_of<Index>(step.slots);
  if (given.cache_batch_idx && cached.options.page_table) {
    call.pages = data_of<Index>(*cached.options.page_table);
  }
  if (step.key_mask) call.key_mask = data_of<std::uint8_t>(*step.key_mask);
  return step;
}

}  // namespace rapt
