#pragma once

#include <string_view>
#include <vector>

#include "python/array.hpp"
#include "rapt/function.hpp"

namespace rapt::python {

/// A traced function, and the Python arrays that it reads, which it keeps alive.
struct HeldFunction {
  HeldFunction(std::string_view text, std::vector<Array> arrays);

  std::vector<Array> tables;
  Function function;
};

}  // namespace rapt::python
