#pragma once

#include <optional>
#include <vector>

#include "core/validate.hpp"
#include "python/array.hpp"
#include "python/lender.hpp"
#include "python/queue.hpp"

namespace rapt::python {

inline Layout layout_of(bool heads_first) { return heads_first ? Layout::bhsd : Layout::bshd; }

/// Options, and the arrays that they view.
struct HeldOptions {
  Options options;
  std::optional<Offsets> offsets;
  std::optional<Cached> cached;
  std::optional<Index> first_key;
  std::vector<Array> held;
  nb::object mask_lender;
  nb::object queue;  ///< Null on the CPU.

  HeldOptions(bool heads_first, bool causal) {
    options.layout = layout_of(heads_first);
    options.causal = causal;
  }

  TensorView hold(const Array& array) { return held.emplace_back(array).view; }

  void set_queue(nb::object held_queue) {
    queue = std::move(held_queue);
    options.stream = nb::cast<Queue&>(queue).stream();
  }

  /// Views q. Only a call on a GPU goes back to Python, for its queue.
  Array view_query(const Lender& lender, nb::handle q) {
    Array array = lender.view("q", q);
    if (array.view.device.kind != DeviceKind::cpu) set_queue(lender.queue(q));
    return array;
  }
};

}  // namespace rapt::python
