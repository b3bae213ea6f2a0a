// The arrays of a self-check, and the comparison of its results.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/backend.hpp"

namespace rapt {

/// Every sample draws the same numbers. A GPU's lie in host memory that its kernels can reach.
class Sample {
 public:
  /// The 8-bit types hold numbers this much larger.
  static constexpr double byte_range = 127;

  explicit Sample(Device device = {}) : device_(device) {}

  /// A fixed scatter of numbers from -1 to 1, or of bools that are mostly true. Indices, which are
  /// int32, are the caller's to write.
  MutableTensorView array(DType dtype, const Dims& shape);

 private:
  Device device_;
  std::vector<std::shared_ptr<void>> memory_;
  std::uint32_t state_ = 1;
};

using Results = std::vector<MutableOperand>;

/// The first element that is further from the reference's than `tolerance` of 1 or of its own size.
std::optional<std::string> difference(const Results& got, const Results& wanted, double tolerance);

Outputs run_forward(const Backend& backend, const Problem& problem, Sample& sample, DType out_type);

}  // namespace rapt
