// Finds what each block of a mask holds.
#pragma once

#include <cstddef>

#include "expr/graph.hpp"
#include "mask/layout.hpp"
#include "mask/line_writer.hpp"

namespace rapt::mask {

/// Only the pairs whose j - p lies in `diagonals` matter: the others may come out either way.
/// Throws for a fault that reaches the answer for one that matters. Patterns take at most
/// `cache_bytes`, and none is named once the runs take as much.
OwnedLines survey(const expr::Graph& function, const Layout& layout, std::size_t cache_bytes,
                  Range diagonals = all_diagonals);

}  // namespace rapt::mask
