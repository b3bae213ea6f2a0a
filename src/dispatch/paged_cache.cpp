// rapt::PagedCache: a PageManager, and the memory of its pages.
#include "rapt/paged_cache.hpp"

#include <cstring>
#include <utility>

#include "base/allocation.hpp"
#include "base/memory.hpp"
#include "core/argument.hpp"
#include "core/backend.hpp"
#include "core/page_manager.hpp"
#include "core/validate_cache.hpp"

namespace rapt {
namespace {

constexpr const char* for_the_cache = "for the paged cache";

void check_geometry(const PagedCacheOptions& options) {
  const Index value_size = options.value_size.value_or(options.head_size);
  for (const auto& [name, size] : {std::pair{"layers", options.layers},
                                   {"pages", options.pages},
                                   {"kv_heads", options.kv_heads},
                                   {"page_size", options.page_size},
                                   {"head_size", options.head_size},
                                   {"value_size", value_size}}) {
    if (size < 1) fail(name, " is ", size, "; expected 1 or more");
  }
  if (options.value_in_key && value_size > options.head_size) {
    fail("value_size is ", value_size, "; with value_in_key, expected at most head_size, ",
         options.head_size);
  }
}

TensorView list_of(const std::vector<Index>& numbers) {
  return {numbers.data(), {std::ssize(numbers)}};
}

/// The keys, the values or the token scales of every layer. Pages are head-major, so that one
/// head's keys stream from one stretch of each.
class PageStorage {
 public:
  PageStorage(const PagedCacheOptions& options, DType dtype, Index channels) {
    const Dims shape{options.layers, options.pages, options.kv_heads, options.page_size, channels};
    double bytes = size_of(dtype);
    for (const Index size : shape) bytes *= static_cast<double>(size);
    // The system provides the memory only as it is written.
    if (bytes <= 0x1p53) {
      const std::size_t padded = static_cast<std::size_t>(bytes) + workspace_alignment;
      memory_.reset(new (std::nothrow) std::byte[padded]);
    }
    if (!memory_) {
      fail<OutOfMemoryError>("there is not enough memory for ", bytes,
                             " bytes of cache; expected fewer pages");
    }
    all_ = {aligned(memory_.get()), dtype, shape, contiguous_strides(shape)};
  }

  /// The first `channels` channels of one layer, as write_cache and attention_cached take them.
  MutableTensorView of_layer(Index layer, Index channels, Layout layout) const {
    const int second = layout == Layout::bhsd ? 2 : 3;
    const int third = 5 - second;
    const Dims& shape = all_.shape;
    const Dims& strides = all_.strides;
    return {at(layer, 0, 0),
            all_.dtype,
            {shape[1], shape[second], shape[third], channels},
            {strides[1], strides[second], strides[third], 1}};
  }

  void copy(const PageManager::PageCopy& copy) const {
    const Index bytes = copy.slots * all_.strides[3] * size_of(all_.dtype);
    for (Index layer = 0; layer < all_.shape[0]; ++layer) {
      for (Index head = 0; head < all_.shape[2]; ++head) {
        std::memcpy(at(layer, copy.to, head), at(layer, copy.from, head), bytes);
      }
    }
  }

 private:
  std::byte* at(Index layer, Index page, Index head) const {
    const Index offset = layer * all_.strides[0] + page * all_.strides[1] + head * all_.strides[2];
    return static_cast<std::byte*>(all_.data) + offset * size_of(all_.dtype);
  }

  std::unique_ptr<std::byte[]> memory_;
  MutableTensorView all_;
};

/// A copy of the scales that were given, since the meaning of what is stored must not change. An
/// 8-bit cache that was given none keeps token scales.
class LayerScales {
 public:
  LayerScales(std::string_view name, const CacheScale& scale, const PagedCacheOptions& options)
      : heads_(options.kv_heads) {
    if (const auto* number = std::get_if<double>(&scale)) {
      scales_.assign(options.layers * heads_, *number);
    } else if (const std::optional<TensorView> array = array_in(scale)) {
      if (!is_on_cpu(*array)) fail(name, " is on ", array->device, "; expected cpu");
      check_memory(name, *array, array->device);
      check_float(name, *array);
      const int rank = array->rank();
      const Axes axes{.head = std::max(rank - 1, Axes::none),
                      .row = std::max(rank - 2, Axes::none)};
      const Operand given{name, *array, axes};
      const auto fits = [&](int axis, Index size) {
        return given.size(axis) == 1 || given.size(axis) == size;
      };
      if (rank > 2 || !fits(axes.row, options.layers) || !fits(axes.head, heads_)) {
        fail(name, " has shape ", array->shape, "; expected one that broadcasts to ",
             "(layers, kv_heads), ", Dims{options.layers, heads_});
      }
      const Slice all = given.slice({}, 0);
      for (Index n = 0; n < options.layers * heads_; ++n) {
        scales_.push_back(read_float(all.at(n % heads_, n / heads_), all.dtype));
      }
    } else if (is_quantised(options.dtype)) {
      of_tokens_.emplace(options, DType::f32, 1);
    }
  }

  void copy(const PageManager::PageCopy& copy) const {
    if (of_tokens_) of_tokens_->copy(copy);
  }

  CacheScale of_layer(Index layer, Layout layout) const {
    if (of_tokens_) {
      const MutableTensorView pages = of_tokens_->of_layer(layer, 1, layout);
      return MutableTensorView(pages.data, pages.dtype, leading(pages.shape, 3),
                               leading(pages.strides, 3));
    }
    if (scales_.empty()) return {};
    return TensorView(scales_.data() + layer * heads_, {heads_});
  }

 private:
  Index heads_;
  std::vector<double> scales_;  ///< Empty if none was given.
  std::optional<PageStorage> of_tokens_;
};

}  // namespace

struct PagedCache::Impl {
  explicit Impl(const PagedCacheOptions& options)
      : key_size(options.head_size),
        value_size(options.value_size.value_or(key_size)),
        keys(options, options.dtype, key_size),
        values(options.value_in_key
                   ? std::nullopt
                   : std::optional<PageStorage>(std::in_place, options, options.dtype, value_size)),
        k_scales("k_scale", options.k_scale, options),
        v_scales(
            options.value_in_key && options.v_scale.index() == 0
                ? std::nullopt
                : std::optional<LayerScales>(std::in_place, "v_scale", options.v_scale, options)),
        manager(options.layers, options.pages, options.page_size, {}) {
    // Calls that have no tokens judge the type, the sizes and the scales now.
    const DType given = options.dtype == DType::f64 ? DType::f64 : DType::f32;
    const auto nothing = [&](Index channels) {
      return MutableTensorView(nullptr, given, {0, options.kv_heads, channels}, {0, 0, 0});
    };
    for (Index layer = 0; layer < options.layers; ++layer) {
      write(layer, nothing(key_size), nothing(value_size), list_of({}), Layout::bshd);
    }
  }

  MutableTensorView k_cache(Index layer, Layout layout) const {
    return keys.of_layer(layer, key_size, layout);
  }
  MutableTensorView v_cache(Index layer, Layout layout) const {
    return (values ? *values : keys).of_layer(layer, value_size, layout);
  }

  CacheScale k_scale(Index layer, Layout layout) const { return k_scales.of_layer(layer, layout); }
  CacheScale v_scale(Index layer, Layout layout) const {
    return (v_scales ? *v_scales : k_scales).of_layer(layer, layout);
  }

  void copy(const PageManager::PageCopy& copy) const {
    keys.copy(copy);
    k_scales.copy(copy);
    if (values) values->copy(copy);
    if (v_scales) v_scales->copy(copy);
  }

  void write(Index layer, const TensorView& k, const TensorView& v, const TensorView& slots,
             Layout layout) const {
    write_cache(k_cache(layer, layout), v_cache(layer, layout), k, v, slots,
                {layout, k_scale(layer, layout), v_scale(layer, layout)});
  }

  Index key_size;
  Index value_size;
  PageStorage keys;
  std::optional<PageStorage> values;  ///< Absent if they are a part of the keys.
  LayerScales k_scales;
  std::optional<LayerScales> v_scales;  ///< Absent if they are those of the keys.
  PageManager manager;
};

struct CacheStep::Impl {
  std::shared_ptr<PagedCache::Impl> cache;
  std::shared_ptr<PageManager::Step> step;
};

std::span<const std::int64_t> CacheStep::positions() const noexcept {
  return impl_->step->positions;
}

std::span<const std::int64_t> CacheStep::offsets() const noexcept { return impl_->step->offsets; }

void CacheStep::write(std::int64_t layer, const TensorView& k, const TensorView& v,
                      Layout layout) const {
  PagedCache::Impl& cache = *impl_->cache;
  PageManager::Step& step = *impl_->step;
  reporting_allocation([&] {
    cache.manager.write(step, layer, [&] {
      cache.write(layer, k, v, {step.slots.data(), step.token_axes("k", k.shape, layout)}, layout);
    });
  });
}

void CacheStep::attend(std::int64_t layer, const TensorView& q, const MutableTensorView& out,
                       const Options& options,
                       const std::optional<TensorView>& new_token_mask) const {
  PagedCache::Impl& cache = *impl_->cache;
  PageManager::Step& step = *impl_->step;
  reporting_allocation([&] {
    cache.manager.read(step, layer, [&] {
      const bool is_packed = step.token_axes("q", q.shape, options.layout).size() == 1;
      attention_cached(
          q, cache.k_cache(layer, options.layout), cache.v_cache(layer, options.layout),
          list_of(step.lengths), out,
          {.page_table = list_of(step.pages),
           .cu_seqlens_q = is_packed ? std::optional(list_of(step.offsets)) : std::nullopt,
           .k_scale = cache.k_scale(layer, options.layout),
           .v_scale = cache.v_scale(layer, options.layout),
           .new_token_mask = new_token_mask},
          options);
    });
  });
}

PagedCache::PagedCache(const PagedCacheOptions& options)
    : impl_(reporting_allocation(for_the_cache, [&] {
        check_geometry(options);
        return std::make_shared<Impl>(options);
      })) {}

std::int64_t PagedCache::free_pages() const { return impl_->manager.free_pages(); }

std::int64_t PagedCache::length(std::int64_t sequence) const {
  return reporting_allocation(for_the_cache, [&] { return impl_->manager.length(sequence); });
}

std::int64_t PagedCache::add() {
  return reporting_allocation(for_the_cache, [&] { return impl_->manager.add(); });
}

CacheStep PagedCache::reserve(std::span<const NewTokens> tokens) {
  return reporting_allocation(for_the_cache, [&] {
    std::vector<PageManager::Growth> growths;
    growths.reserve(tokens.size());
    for (const auto [sequence, count] : tokens) growths.push_back({sequence, count});
    CacheStep result;
    impl_->manager.reserve(growths, [&](const auto& step, const auto& copies) {
      result.impl_ = std::make_shared<CacheStep::Impl>(CacheStep::Impl{impl_, step});
      for (const PageManager::PageCopy& copy : copies) impl_->copy(copy);
    });
    return result;
  });
}

std::int64_t PagedCache::fork(std::int64_t sequence, std::optional<std::int64_t> length) {
  return reporting_allocation(for_the_cache, [&] { return impl_->manager.fork(sequence, length); });
}

void PagedCache::truncate(std::int64_t sequence, std::int64_t length) {
  reporting_allocation(for_the_cache, [&] { impl_->manager.truncate(sequence, length); });
}

void PagedCache::free(std::int64_t sequence) {
  reporting_allocation(for_the_cache, [&] { impl_->manager.free(sequence); });
}

}  // namespace rapt
