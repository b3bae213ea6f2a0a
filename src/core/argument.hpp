// Checks that several arguments have in common.
#pragma once

#include <string_view>

#include "base/element.hpp"
#include "base/text.hpp"
#include "base/walk.hpp"
#include "core/sequence.hpp"
#include "rapt/tensor.hpp"

namespace rapt {

void check_on_cpu(std::string_view name, const TensorView& tensor);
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
