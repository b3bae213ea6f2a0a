#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "rapt/tensor.hpp"
#include "support/pages.hpp"
#include "support/random.hpp"

namespace rapt::test {

enum class Strides : std::uint8_t {
  contiguous,
  tangled,    ///< Drawn at random: axes in any order, some reversed, some with gaps.
  broadcast,  ///< As tangled, and some may be 0.
};

/// Makes and owns the arrays of a test. One end of each, drawn at random, touches an inaccessible
/// page. The gaps between elements hold poison: set bits, which are NaN in every float type.
class Factory {
 public:
  explicit Factory(std::uint64_t seed = 0) : random_(seed) {}

  Random& random() { return random_; }

  std::span<std::byte> poisoned_bytes(std::size_t count);
  MutableTensorView poisoned(DType dtype, const Dims& shape, Strides strides = Strides::contiguous);

  MutableTensorView array(DType dtype, const Dims& shape,
                          const std::function<double(const Dims& index)>& value_at,
                          Strides strides = Strides::contiguous);
  MutableTensorView normal(DType dtype, const Dims& shape, Strides strides = Strides::contiguous);
  MutableTensorView filled(DType dtype, const Dims& shape, double value);

  /// `values` are in row-major order.
  MutableTensorView of(DType dtype, const Dims& shape, const std::vector<double>& values,
                       Strides strides = Strides::contiguous);
  MutableTensorView copy(const TensorView& array, DType dtype,
                         Strides strides = Strides::contiguous);

  /// Whether the gaps of an array that was made here still hold poison.
  bool gaps_are_untouched(const TensorView& array) const;

 private:
  Dims draw_strides(const Dims& shape, Strides kind);

  Random random_;
  std::deque<Pages> memory_;
};

/// Whether every element is still poison.
bool is_untouched(const TensorView& array);

}  // namespace rapt::test
