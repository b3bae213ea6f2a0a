// Copies of tables. They are row-major, except that a broadcast axis stays broadcast.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/index.hpp"
#include "rapt/tensor.hpp"

namespace rapt::mask {

class Snapshot {
 public:
  /// Throws ArgumentError if the copy would be absurdly large.
  explicit Snapshot(const TensorView& table);
  /// Also throws for a negative size. `broadcast` has a bit for each axis with one stored entry.
  Snapshot(DType dtype, const Dims& shape, std::uint64_t broadcast);

  std::uint64_t broadcast() const noexcept { return broadcast_; }
  /// The size is a multiple of 8.
  Index bytes() const noexcept { return bytes_; }

  /// Leaves the padding as it is.
  void copy(const TensorView& table, std::byte* to) const;
  TensorView view(const std::byte* copy) const;

 private:
  DType dtype_;
  Dims shape_;
  Dims stored_;
  std::uint64_t broadcast_;
  Index bytes_ = 0;
};

constexpr Index padded(Index bytes) { return (bytes + 7) / 8 * 8; }

}  // namespace rapt::mask
