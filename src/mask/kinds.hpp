// The exact kinds of a mask's blocks, at any block size.
#pragma once

#include <string>
#include <vector>

#include "mask/grid.hpp"
#include "rapt/block_mask.hpp"

namespace rapt::mask {

/// Appends one sequence and head, row by row, for blocks of `queries` by `keys` pairs.
void find_kinds(const Grid& grid, Index batch, Index head, Index queries, Index keys,
                std::vector<BlockKind>& kinds);

/// Each square stands for a power of two of queries, and as many keys.
std::string draw(const Grid& grid, Index batch, Index head, int cells);

}  // namespace rapt::mask
