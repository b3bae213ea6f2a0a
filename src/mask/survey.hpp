// Finds what each block of a mask holds.
#pragma once

#include <cstddef>

#include "expr/graph.hpp"
#include "mask/layout.hpp"
#include "mask/line_writer.hpp"

namespace rapt::mask {

/// Throws for a fault that reaches the answer inside the layout. Patterns take at most
/// `cache_bytes`, and none is named once the runs take as much.
OwnedLines survey(const expr::Graph& function, const Layout& layout, std::size_t cache_bytes);

}  // namespace rapt::mask
