// What kernels and planners ask of a block mask. Nothing here is inline, allocates or fails.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/index.hpp"

namespace rapt::mask {

class Grid;

/// Some queries of one sequence, all of which the mask covers. Neither range is empty.
struct Rows {
  Index batch;
  Range heads;
  Range positions;
};

/// `partial` promises nothing: such rows may yet see all of the keys, or none.
enum class Visibility : std::uint8_t { hidden, partial, full };

/// Keys that are alike for some rows.
struct Stretch {
  Visibility visibility;
  Index end;  ///< The first key for which `visibility` may no longer hold.
};

/// What `rows` see from `key` on. The stretch is never empty.
Stretch stretch_from(const Grid& grid, const Rows& rows, Index key) noexcept;

/// How many of `keys` are not in blocks that are hidden from all of `rows`.
Index count_keys(const Grid& grid, const Rows& rows, Range keys) noexcept;

/// The shortest part of `rows.positions` outside which all of `keys` lie in hidden blocks.
Range positions_around(const Grid& grid, const Rows& rows, Range keys) noexcept;

bool varies_with_head(const Grid& grid) noexcept;

/// The memory that read_rows needs for blocks whose pattern is not stored. It is 0 if all are.
std::size_t scratch_bytes(const Grid& grid) noexcept;

/// For each of up to 64 positions, sets bit n of its word if it sees the key `first_key` + n. Keys
/// that the mask does not cover are hidden. `scratch` is aligned to 64 bytes, and holds anything.
void read_rows(const Grid& grid, Index batch, Index head, Range positions, Index first_key,
               std::uint64_t* seen, std::byte* scratch) noexcept;

}  // namespace rapt::mask
