#include "core/validate_cache.hpp"

#include <algorithm>

#include "base/faults.hpp"
#include "base/memory.hpp"
#include "core/argument.hpp"

namespace rapt {
namespace {

Operand describe_lengths(const TensorView& tensor, Device device, Index sequences) {
  check_memory("kv_lengths", tensor, device);
  check_integer("kv_lengths", tensor);
  if (tensor.shape != Dims{sequences}) {
    fail("kv_lengths has shape ", tensor.shape, "; expected (sequences,) = ", Dims{sequences});
  }
  return {"kv_lengths", tensor, {.column = 0}};
}

Operand describe_page_table(const TensorView& table, Device device, Index sequences) {
  check_memory("page_table", table, device);
  check_integer("page_table", table);
  if (table.rank() == 1) return {"page_table", table, {.column = 0}};
  if (table.rank() != 2 || table.shape[0] != sequences) {
    fail("page_table has shape ", table.shape, "; expected (sequences, pages for each), with ",
         sequences, " sequences, or all their pages on one axis");
  }
  return {"page_table", table, {.batch_rank = 1, .column = 1}};
}

/// The most keys that one sequence can have.
Index capacity_of(const Tokens& cache, const Operand& table) {
  const Index size = cache.count();
  if (!table) return size;
  return std::min(table.size(table.axes.column), max_position / std::max<Index>(size, 1)) * size;
}

void check_lengths(std::span<const Index> lengths, Index capacity, const auto& room) {
  for (Index b = 0; b < std::ssize(lengths); ++b) {
    const checks::Check check = checks::length(b, lengths[b], capacity);
    if (!check.holds) fail(words_for(check.otherwise), ": ", room());
  }
}

void read_pages(const Operand& table, const Tokens& cache, CachedKeys& keys) {
  const Index sequences = std::ssize(keys.lengths);
  const Index size = cache.count();
  Index total = 0;
  keys.first_pages.reserve(sequences + 1);
  keys.first_pages.push_back(0);
  for (const Index length : keys.lengths) {
    total = std::min(total + (length == 0 ? 0 : (length - 1) / size + 1), 2 * max_position);
    keys.first_pages.push_back(total);
  }
  const bool is_packed = table.tensor.rank() == 1;
  if (is_packed) require(checks::page_count(table.size(0), total));
  keys.pages.resize(total);
  const Dims batch{sequences};
  const Index pool = cache.size(0);
  for (Index b = 0; b < sequences; ++b) {
    const Slice row = table.slice(batch, b);
    const Index first = is_packed ? keys.first_pages[b] : 0;
    for (Index n = 0; n < keys.first_pages[b + 1] - keys.first_pages[b]; ++n) {
      const Index page = read_integer(row.at(0, 0, first + n), row.dtype);
      require(checks::page(b, n, page, keys.lengths[b], pool));
      keys.pages[keys.first_pages[b] + n] = page;
    }
  }
}

Operand over_heads(std::string_view name, const TensorView& array) noexcept {
  return {name, array, {.head = array.rank() == 0 ? Axes::none : 0}};
}

double scale_of(const CacheScale& scale, Index head) noexcept {
  const std::optional<TensorView> array = array_in(scale);
  if (!array) return *std::get_if<double>(&scale);
  if (!is_on_cpu(*array)) return 1;
  return read_float(over_heads("scale", *array).slice({}, 0).at(head), array->dtype);
}

}  // namespace

void describe_cached_keys(const Cached& cached, const Tokens& cache, Batch& batch,
                          DeviceMetadata* device_metadata) {
  const Index sequences = batch.entries();
  const Device device = cache.tensor.device;
  const Operand lengths = describe_lengths(cached.lengths, device, sequences);
  Operand table;
  if (cached.options.page_table) {
    table = describe_page_table(*cached.options.page_table, device, sequences);
  } else if (cache.size(0) < sequences) {
    fail(cache.name, " has ", cache.size(0), " rows; expected one for each of the ", sequences,
         " sequences, or a page_table");
  }
  CachedKeys& keys = batch.cached.emplace();
  if (device_metadata != nullptr) {
    device_metadata->lengths = lengths;
    device_metadata->page_table = table;
    batch.key_tokens = capacity_of(cache, table);
    return;
  }

  keys.lengths.reserve(sequences);
  for_each_integer(lengths.tensor, [&](Index length) { keys.lengths.push_back(length); });
  check_lengths(keys.lengths, capacity_of(cache, table), [&] {
    return table
               ? text("page_table has ", table.size(table.axes.column),
                      " pages for a sequence, of ", cache.count(), " slots")
               : text(cache.name, " is ", cache.tensor.shape, ", read as ", cache.reading.words());
  });
  if (table) read_pages(table, cache, keys);
  batch.key_tokens = sequences == 0 ? 0 : std::ranges::max(keys.lengths);
}

std::optional<TensorView> array_in(const CacheScale& scale) noexcept {
  if (const auto* array = std::get_if<TensorView>(&scale)) return *array;
  if (const auto* array = std::get_if<MutableTensorView>(&scale)) return *array;
  return std::nullopt;
}

std::optional<TensorView> token_scales_in(const CacheScale& scale) noexcept {
  const std::optional<TensorView> array = array_in(scale);
  return array && array->rank() == 3 ? array : std::nullopt;
}

Operand describe_token_scales(std::string_view name, const CacheScale& scale, const Tokens& cache) {
  const std::optional<TensorView> array = token_scales_in(scale);
  if (!array) return {};
  check_memory(name, *array, cache.tensor.device);
  if (const Dims shape = leading(cache.tensor.shape, 3); array->shape != shape) {
    fail(name, " has shape ", array->shape, "; expected that of ", cache.name,
         " without its channels, ", shape);
  }
  if (!is_quantised(cache.tensor.dtype)) {
    fail<ArgumentTypeError>(name, " has a scale for each token, but ", cache.name, " is ",
                            cache.tensor.dtype, "; expected int8 or float8_e4m3fn");
  }
  if (array->dtype != DType::f32) {
    fail<ArgumentTypeError>(name, " is ", array->dtype,
                            "; expected float32, since it has a scale for each token");
  }
  return {name, *array, {.batch_rank = 1, .head = cache.axes.head, .row = cache.axes.row}};
}

bool scales_heads(const CacheScale& scale) noexcept {
  return scale.index() != 0 && !token_scales_in(scale);
}

void check_scales(std::string_view name, const CacheScale& scale, Index heads, Device device) {
  if (!scales_heads(scale)) return;
  if (const std::optional<TensorView> array = array_in(scale)) {
    check_memory_or_number(name, *array, device);
    check_float(name, *array);
    if (array->rank() != 0 && array->shape != Dims{1} && array->shape != Dims{heads}) {
      fail(name, " has shape ", array->shape,
           "; expected one number, or (KV heads,) = ", Dims{heads},
           ", or the cache's shape without its channels");
    }
  }
  const Index side = name == "k_scale" ? 0 : 1;
  for (Index head = 0; head < heads; ++head)
    require(checks::scale(side, head, scale_of(scale, head)));
}

void copy_scales(const CacheScale& scale, std::span<double> of_heads) noexcept {
  if (!scales_heads(scale)) return;
  Index head = 0;
  for (double& each : of_heads) each = scale_of(scale, head++);
}

Operand device_scales(std::string_view name, const CacheScale& scale) noexcept {
  const std::optional<TensorView> array = array_in(scale);
  return array && !is_on_cpu(*array) && scales_heads(scale) ? over_heads(name, *array) : Operand{};
}

std::vector<double> describe_scales(std::string_view name, const CacheScale& scale,
                                    const Tokens& cache) {
  if (!scales_heads(scale)) {
    if (scale.index() != 0 || cache.tensor.dtype != DType::i8) return {};
    fail(cache.name, " is int8, but ", name,
         " is absent; expected the number that its entries are multiplied by, or an array for "
         "token scales");
  }
  check_scales(name, scale, cache.heads(), cache.tensor.device);
  std::vector<double> of_heads(cache.heads());
  copy_scales(scale, of_heads);
  return of_heads;
}

}  // namespace rapt
