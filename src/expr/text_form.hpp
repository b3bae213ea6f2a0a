// A function as text, in which it crosses from Python and is saved.
//
// Nodes are separated by `;`, and the last is the answer. Each is an Op's name and the numbers of
// its operands, with one space between words: `query;key;subtract 0 1;int 256;less_equal 2 3`.
// These have words of their own:
//   bool 1                  int -3
//   real 3ff0000000000000   the bits of a float64
//   convert float32 X       the type, as name_of gives it
//   read T I J              the table's number, then the indices
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "expr/graph.hpp"

namespace rapt::expr {

/// The inverse of name_of, for the types that saved functions and tables may name.
std::optional<DType> dtype_named(std::string_view name) noexcept;

/// Any text is safe: it gives a graph with at least one node, ArgumentError or ArgumentTypeError.
Graph parse(std::string_view words, std::span<const TensorView> tables);

/// The graph's score is a float32 and its float constants are float64, as in any that was parsed.
std::string print(const Graph& graph);

}  // namespace rapt::expr
