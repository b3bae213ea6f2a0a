// A tensor-core kernel that is given by names instead of a call, for the tools that count its
// instructions and tune its tiles. Nothing here needs a GPU or a driver.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/jit/variant.hpp"

namespace rapt::cuda {

struct VariantNames {
  int architecture;
  std::string kernel;  ///< The name of a routine with a tile loop.
  DType query_type;
  DType cache_type;
  HeadSizes sizes;
  /// Of paged, token_scales, key_mask, blocks, softcap, alibi, bias, dropout, and tangents,
  /// which move q, k and v.
  std::vector<std::string> options;
  std::string family = "sm80";
};

/// Throws ArgumentError unless a kernel with a tile loop has this name.
Loop loop_named(std::string_view kernel);

/// The variant that a call with one batch axis would launch, if its results and its bias were of
/// the query's type. Throws ArgumentError if the names describe no such kernel.
Variant variant_named(const VariantNames& names);

/// The shapes that the tiling table may give that variant.
std::vector<TileShape> legal_shapes(const VariantNames& names);

}  // namespace rapt::cuda
