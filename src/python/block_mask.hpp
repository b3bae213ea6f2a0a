#pragma once

#include <span>

#include "python/bindings.hpp"
#include "rapt/block_mask.hpp"

namespace rapt::python {

struct HeldBlockMask {
  BlockMask mask;
  nb::object lender = nb::none();  ///< What keeps the bytes alive, if the mask only views them.
};

std::span<const std::byte> bytes_of(const TensorView& view);

}  // namespace rapt::python
