// Runs this folder's Hopper kernels through the stand-in's own functions.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "harness/hopper_calls.hpp"
#include "harness/subjects.hpp"

namespace rapt::test {

/// All of them in one image, for sm_90a or else sm_90.
const std::string& hopper_subjects(bool is_specific = true);

/// While one lives, the context of the stand-in's H100 is current.
class OnHopper {
 public:
  /// The copy's contents come back after a run.
  template <class T>
  T* operator()(std::vector<T>& numbers) {
    const auto bytes = static_cast<Index>(numbers.size() * sizeof(T));
    return static_cast<T*>(
        mirror_(MutableTensorView(numbers.data(), DType::u32, {bytes / 4}, {1})).data);
  }

  /// A fault is thrown.
  template <class Call>
  void run(const char* name, const Shape& shape, const Call& call, bool is_specific = true) {
    require_success(launch(prepare(name, shape, is_specific), shape, call), name);
    RAPT_CALL_DRIVER(cuCtxSynchronize);
    mirror_.fetch();
  }

 private:
  static CUfunction prepare(const char* name, const Shape& shape, bool is_specific);

  InContext context_{hopper};
  Mirror mirror_{hopper};
};

/// The arguments of cuTensorMapEncodeTiled. At first they describe one square matrix.
struct MapRequest {
  /// Throws if the driver refuses.
  gpu::TensorMap encode() const;

  void* base;
  std::array<cuuint64_t, 4> sizes{subject::side, 1, subject::side, 1};
  std::array<cuuint64_t, 3> strides{128, 128, 8192};
  std::array<cuuint32_t, 4> box{subject::side, 1, subject::side, 1};
  std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  cuuint32_t rank = 4;
};

}  // namespace rapt::test
