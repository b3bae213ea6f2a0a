// Checks that several arguments have in common.
#pragma once

#include <string_view>

#include "base/element.hpp"
#include "base/text.hpp"
#include "base/walk.hpp"
#include "core/sequence.hpp"
#include "rapt/tensor.hpp"

namespace rapt {

/// Whether the host may read it.
inline bool is_on_cpu(const TensorView& tensor) { return tensor.device.kind == DeviceKind::cpu; }

/// check_memory, for an array that a call on a GPU takes by value if it is one number on the CPU.
void check_memory_or_number(std::string_view name, const TensorView& tensor, Device device);

void check_has_own_elements(std::string_view name, const TensorView& tensor);
void check_float(std::string_view name, const TensorView& tensor);
void check_integer(std::string_view name, const TensorView& tensor);

/// The first `count` of `dims`.
Dims leading(const Dims& dims, int count);

/// `dims` followed by `more`.
Dims joined(Dims dims, const Dims& more);

/// Calls `visit` with each element of an integer array, in row-major order.
template <class Visit>
void for_each_integer(const TensorView& tensor, const Visit& visit) {
  for_each_address(tensor, tensor.rank(),
                   [&](const std::byte* element) { visit(read_integer(element, tensor.dtype)); });
}

}  // namespace rapt
