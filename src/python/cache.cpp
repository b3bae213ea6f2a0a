// Writes to a KV cache. A Problem does the reading.
#include "python/cache.hpp"

#include "base/text.hpp"
#include "dispatch/adapters.hpp"
#include "python/options.hpp"
#include "python/queue.hpp"
#include "python/threads.hpp"

namespace rapt::python {
namespace {

/// Older libraries cannot lend float8 by DLPack, so it crosses as bytes.
Array as_float8(Array bytes) {
  if (bytes.view.dtype != DType::u8) fail<ArgumentTypeError>("float8 must cross as uint8");
  bytes.view.dtype = DType::f8_e4m3;
  return bytes;
}

void write_held(const Array& k_cache, const Array& v_cache, const Array& k, const Array& v,
                const Array& slots, bool heads_first, const HeldScale& k_scale,
                const HeldScale& v_scale, const Threads& threads, Queue* queue) {
  const WriteOptions options{layout_of(heads_first), scale_of(k_scale), scale_of(v_scale),
                             stream_of(queue)};
  const WithoutGil unlocked;
  write_cache(k_cache.writable(), v_cache.writable(), k.view, v.view, slots.view, options,
              threads.count(), threads);
  if (queue != nullptr) queue->finish(k_cache.view.device);
}

}  // namespace

void bind_cache(nb::module_& module) {
  const auto any = nb::arg();
  const auto maybe = nb::arg().none();
  module.def("as_float8", as_float8);
  module.def("write_cache", write_held, any, any, any, any, any, any, maybe, maybe, any, maybe);
}

}  // namespace rapt::python
