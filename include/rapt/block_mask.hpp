// A mask function, analysed once for many calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "rapt/function.hpp"

namespace rapt::mask {
class Grid;
class SavedForm;
}  // namespace rapt::mask

#pragma GCC visibility push(default)
namespace rapt {

struct BlockMaskOptions {
  /// How many sequences and query heads to cover. A function that does not use b, or h, serves any
  /// number of them at the cost of one.
  std::int64_t batch = 1;
  std::int64_t heads = 1;
};

/// How many of a block's pairs are visible: none, some or all.
enum class BlockKind : std::int8_t { hidden, partial, full };

/// A mask function, a copy of its tables, and which of its blocks are hidden, partial or full. It
/// never changes, is cheap to copy, and may be shared between threads.
class BlockMask {
 public:
  /// Covers the positions [0, q_len) and the keys [0, kv_len). A call may use any part of them.
  /// Throws IndexError if the answer for one of those pairs needs a read that is out of range.
  BlockMask(const Function& function, std::int64_t q_len, std::int64_t kv_len,
            const BlockMaskOptions& options = {});

  /// Copies what bytes() gave, in this release or an earlier one. Throws ArgumentError if any of it
  /// is missing or damaged.
  static BlockMask load(std::span<const std::byte> bytes);

  /// Uses what bytes() gave in place. That memory must be aligned to 8 bytes, and stay unchanged
  /// for as long as the mask, or a plan made with it, is in use. The time taken does not grow with
  /// the mask, since only its description is checked: damage elsewhere gives wrong answers, but
  /// never a stray access.
  static BlockMask view(std::span<const std::byte> bytes);

  /// The saved form. Equal functions, tables and sizes give equal bytes.
  std::span<const std::byte> bytes() const noexcept;

  /// The same mask for calls on a GPU, whose kernels use `copy` in place. That is a copy of bytes()
  /// in the GPU's memory, aligned to 8 bytes, which the caller makes and keeps.
  BlockMask on_device(Device device, const void* copy) const;

  /// Where the bytes that kernels use lie.
  Device device() const noexcept { return device_; }

  std::int64_t q_len() const noexcept;
  std::int64_t kv_len() const noexcept;
  std::int64_t batch() const noexcept;
  std::int64_t heads() const noexcept;

  /// Its tables are the mask's copies, which lie inside bytes().
  const Function& function() const noexcept;

  /// The exact kind of each block of `queries` by `keys` pairs, as a row-major array of shape
  /// (batch, heads, ceil(q_len / queries), ceil(kv_len / keys)). A block at the edge is judged by
  /// the pairs that the mask covers.
  std::vector<BlockKind> blocks(std::int64_t queries, std::int64_t keys) const;

  /// One sequence and head as lines of UTF-8, with at most `cells` squares to a side: "██" for
  /// full, "░░" for partial and "· " for hidden. Queries run down, and keys across.
  std::string picture(std::int64_t sequence = 0, std::int64_t head = 0, int cells = 16) const;

  /// Not part of the public interface. A mask made from a grid alone only carries it into another
  /// call. It has no bytes, and no function.
  explicit BlockMask(std::shared_ptr<const mask::Grid> grid) noexcept : grid_(std::move(grid)) {}
  const std::shared_ptr<const mask::Grid>& grid() const noexcept { return grid_; }
  const std::byte* bytes_on_device() const noexcept { return copy_; }

 private:
  explicit BlockMask(std::shared_ptr<const mask::SavedForm> form) noexcept;

  std::shared_ptr<const mask::SavedForm> form_;
  std::shared_ptr<const mask::Grid> grid_;
  Device device_;
  const std::byte* copy_ = nullptr;
};

}  // namespace rapt
#pragma GCC visibility pop
