// Reads 64 entries of a table at a time.
#pragma once

#include <array>
#include <cstddef>

#include "mask/block.hpp"
#include "rapt/tensor.hpp"

namespace rapt::mask {

/// 64 numbers, or one that stands for them all.
template <class T>
struct Operand {
  const T* values;
  bool is_single;
};

/// A read remembers the indices that vary across the lanes by their address, since row after row of
/// a block tends to have the same ones. So they must not change while it lives.
class TableRead {
 public:
  explicit TableRead(const TensorView& table) noexcept;
  TableRead(const TableRead&) = delete;
  TableRead& operator=(const TableRead&) = delete;
  ~TableRead() = default;

  /// Takes an index, of int32 or int64, for each axis. A lane whose index is out of range gets
  /// any value, and touches no memory outside the table.
  template <class Int>
  void read(const Operand<Int>* indices) noexcept;

  /// The entries of a table of bools.
  Word bits() const noexcept;
  /// The entries, as int32 or int64 for a table of integers, and as double for one of floats.
  template <class T>
  void numbers(T* out) const noexcept;

 private:
  /// Finds each lane's offset along the axes whose indices vary.
  template <class Int>
  void locate(const Operand<Int>* indices) noexcept;
  void gather(const std::byte* first) noexcept;

  const TensorView& table_;
  Index entry_bytes_;
  bool is_empty_;

  bool has_located_ = false;
  std::array<const void*, Dims::capacity> located_{};  ///< Null for a single index.
  bool are_adjacent_ = false;                          ///< Then only the first offset is set.
  std::array<Index, block_size> offsets_;

  const std::byte* entries_ = nullptr;  ///< In the table if they are adjacent, or else gathered.
  alignas(double) std::array<std::byte, block_size * sizeof(double)> gathered_;
};

}  // namespace rapt::mask
