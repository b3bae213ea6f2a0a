// One use of each public function, over inputs that all share: arrays, functions and a block mask.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/call.hpp"

namespace rapt::test {

/// A use with poisoned outputs of its own. An answer that is no array is put into one.
struct Use {
  std::vector<MutableTensorView> outputs;
  std::function<void()> run;  ///< It allocates only inside Rapt.

  std::vector<std::byte> results() const;
  bool has_written() const;
};

struct EntryPoint {
  std::string name;
  std::function<Use(Factory&)> prepare;
};

/// Their inputs are in `make`. Nothing runs a kernel, or a self-check, until a use is run.
std::vector<EntryPoint> entry_points(Factory& make);

}  // namespace rapt::test
