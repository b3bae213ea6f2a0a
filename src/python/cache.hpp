#pragma once

#include <nanobind/stl/variant.h>

#include <variant>

#include "python/array.hpp"
#include "rapt/cache.hpp"

namespace rapt::python {

/// A cache's scale as Python gives it: None, a float or an array.
using HeldScale = std::variant<std::monostate, double, Array>;

inline CacheScale scale_of(const HeldScale& scale) {
  if (const auto* number = std::get_if<double>(&scale)) return *number;
  if (const auto* array = std::get_if<Array>(&scale)) return array->view;
  return {};
}

}  // namespace rapt::python
