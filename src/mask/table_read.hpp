// Reads 64 entries of a table at a time.
#pragma once

#include <span>

#include "mask/block.hpp"
#include "rapt/tensor.hpp"

namespace rapt::mask {

/// 64 numbers, or one that stands for them all.
template <class T>
struct Operand {
  const T* values;
  bool is_single;
};

class TableRead {
 public:
  /// Takes an index, of int32 or int64, for each axis. Those out of range touch no other memory.
  template <class Int>
  TableRead(const TensorView& table, std::span<const Operand<Int>> indices) noexcept;
  TableRead(const TableRead&) = delete;
  TableRead& operator=(const TableRead&) = delete;
  ~TableRead() = default;

  /// The lanes whose indices are out of range. Their values mean nothing.
  Word faults() const noexcept { return faults_; }

  /// For a table of bools.
  Word bits() const noexcept;
  /// As int32 or int64 for a table of integers, and as double for one of floats.
  template <class T>
  void numbers(T* out) const noexcept;

 private:
  void gather(const std::byte* first, const Index* offsets) noexcept;

  DType dtype_;
  Word faults_ = 0;
  const std::byte* entries_;  ///< In the table if they lie side by side there, or else `gathered_`.
  alignas(double) std::array<std::byte, block_size * sizeof(double)> gathered_;
};

}  // namespace rapt::mask
