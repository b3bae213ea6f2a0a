#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rapt/options.hpp"
#include "rapt/tensor.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// The names of the back ends that can run on this machine, fastest first.
std::vector<std::string> backends();

/// Which back end a call would run on, and why.
struct Explanation {
  struct PassedOver {
    std::string backend;
    std::string reason;
  };

  std::string backend;
  std::string reason;
  std::vector<PassedOver> passed_over;
};

/// Checks the arguments as rapt::attention would, and chooses a back end without running it.
Explanation explain(const TensorView& q, const TensorView& k, const TensorView& v,
                    const Options& options = {});

/// Sends this thread's calls to one back end for as long as the object lives. It outranks
/// RAPT_BACKEND, and yields to Options::backend.
class [[nodiscard]] UseBackend {
 public:
  /// Throws BackendError if this machine cannot run `name`.
  explicit UseBackend(std::string name);
  UseBackend(const UseBackend&) = delete;
  UseBackend& operator=(const UseBackend&) = delete;
  ~UseBackend();

 private:
  std::string name_;
  const std::string* outer_;
};

}  // namespace rapt
#pragma GCC visibility pop
