#include "core/validate_cache.hpp"

#include <algorithm>
#include <limits>

#include "base/memory.hpp"
#include "core/argument.hpp"

namespace rapt {
namespace {

std::vector<Index> read_lengths(const TensorView& tensor, Device device, Index sequences) {
  check_memory("kv_lengths", tensor, device);
  check_integer("kv_lengths", tensor);
  if (tensor.shape != Dims{sequences}) {
    fail("kv_lengths has shape ", tensor.shape, "; expected (sequences,) = ", Dims{sequences});
  }
  std::vector<Index> lengths;
  lengths.reserve(sequences);
  for_each_integer(tensor, [&](Index length) { lengths.push_back(length); });
  return lengths;
}

void check_lengths(std::span<const Index> lengths, Index capacity, const auto& room) {
  for (std::size_t b = 0; b < lengths.size(); ++b) {
    if (lengths[b] < 0 || lengths[b] > capacity) {
      fail("kv_lengths[", b, "] is ", lengths[b], "; expected a length from 0 to the capacity, ",
           capacity, ": ", room());
    }
  }
}

void read_pages(const TensorView& table, const Tokens& cache, CachedKeys& keys) {
  check_memory("page_table", table, cache.tensor.device);
  check_integer("page_table", table);
  const Index sequences = std::ssize(keys.lengths);
  if (table.rank() != 2 || table.shape[0] != sequences) {
    fail("page_table has shape ", table.shape, "; expected (sequences, pages for each), with ",
         sequences, " sequences");
  }
  const Index size = cache.count();
  const Index capacity = std::min(table.shape[1], max_position / std::max<Index>(size, 1)) * size;
  check_lengths(keys.lengths, capacity, [&] {
    return text("page_table has ", table.shape[1], " pages for each sequence, of ", size, " slots");
  });

  Index total = 0;
  keys.first_pages.reserve(sequences + 1);
  keys.first_pages.push_back(0);
  for (const Index length : keys.lengths) {
    keys.first_pages.push_back(total += length == 0 ? 0 : (length - 1) / size + 1);
  }
  keys.pages.resize(total);
  const Operand entries{"page_table", table, {.batch_rank = 1, .column = 1}};
  const Dims batch{sequences};
  const Index pool = cache.size(0);
  for (Index b = 0; b < sequences; ++b) {
    const Slice row = entries.slice(batch, b);
    for (Index n = 0; n < keys.first_pages[b + 1] - keys.first_pages[b]; ++n) {
      const Index page = read_integer(row.at(0, 0, n), row.dtype);
      if (page < 0 || page >= pool) {
        fail("page_table[", b, ", ", n, "] is ", page, ", and a length of ", keys.lengths[b],
             " reaches it; expected the number of one of the ", pool, " pages of ", cache.name);
      }
      keys.pages[keys.first_pages[b] + n] = page;
    }
  }
}

double scale_of(const CacheScale& scale, Index head) noexcept {
  const auto* array = std::get_if<TensorView>(&scale);
  if (array == nullptr) return *std::get_if<double>(&scale);
  const Operand of_heads{"scale", *array, {.head = array->rank() == 0 ? Axes::none : 0}};
  return read_float(of_heads.slice({}, 0).at(head), array->dtype);
}

}  // namespace

CachedKeys describe_cached_keys(const Cached& cached, const Tokens& cache, Index sequences) {
  CachedKeys keys{.lengths = read_lengths(cached.lengths, cache.tensor.device, sequences)};
  if (cached.options.page_table) {
    read_pages(*cached.options.page_table, cache, keys);
    return keys;
  }
  if (cache.size(0) < sequences) {
    fail(cache.name, " has ", cache.size(0), " rows; expected one for each of the ", sequences,
         " sequences, or a page_table");
  }
  check_lengths(keys.lengths, cache.count(), [&] {
    return text(cache.name, " is ", cache.tensor.shape, ", read as ", cache.reading.words());
  });
  return keys;
}

void check_scales(std::string_view name, const CacheScale& scale, Index heads, Device device) {
  if (scale.index() == 0) return;
  if (const auto* array = std::get_if<TensorView>(&scale)) {
    check_memory(name, *array, device);
    check_float(name, *array);
    if (array->rank() != 0 && array->shape != Dims{1} && array->shape != Dims{heads}) {
      fail(name, " has shape ", array->shape,
           "; expected one number, or (KV heads,) = ", Dims{heads});
    }
  }
  using Limits = std::numeric_limits<float>;
  for (Index head = 0; head < heads; ++head) {
    const double x = scale_of(scale, head);
    if (x >= Limits::min() && x <= Limits::max()) continue;
    fail(name, " is ", x, " for KV head ", head,
         "; expected a positive number in float32's normal range");
  }
}

void copy_scales(const CacheScale& scale, std::span<double> of_heads) noexcept {
  if (scale.index() == 0) return;
  Index head = 0;
  for (double& each : of_heads) each = scale_of(scale, head++);
}

std::vector<double> describe_scales(std::string_view name, const CacheScale& scale,
                                    const Tokens& cache) {
  if (scale.index() == 0) {
    if (cache.tensor.dtype != DType::i8) return {};
    fail(cache.name, " is int8, but ", name,
         " is absent; expected the number that its entries are multiplied by");
  }
  check_scales(name, scale, cache.heads(), cache.tensor.device);
  std::vector<double> of_heads(cache.heads());
  copy_scales(scale, of_heads);
  return of_heads;
}

}  // namespace rapt
