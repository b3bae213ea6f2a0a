// The tile shapes that were measured, which are kept in tiling_table.txt.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string_view>

#include "cuda/plan/tiling.hpp"

namespace rapt::cuda {

/// What a kernel does beside plain attention. A kernel with score terms may have masks too.
enum class Extras : std::uint8_t { plain, masks, score_terms };

/// The batch, the lengths and the paging are no part of a key, since a shape decides the order of
/// a sequence's sums, and its bits must not depend on them.
struct TilingKey {
  int architecture;
  Loop loop;
  int key_width;  ///< The head sizes, padded as the kernel pads them.
  int value_width;
  Extras extras;
  const KernelFamily* family;

  auto operator<=>(const TilingKey&) const = default;
};

constexpr Extras extras_of(const Demands& demands) {
  if (demands.has_score_terms) return Extras::score_terms;
  return demands.has_masks ? Extras::masks : Extras::plain;
}

/// The text of tiling_table.txt, which the build embeds.
std::string_view embedded_tiling_table();

/// The shape in the table's row for this key, if it has one. The shape need not be legal.
std::optional<TileShape> tabled_shape(const TilingKey& key);

/// Gives this process another table, in the form of tiling_table.txt. The sweep forces a shape in
/// this way. Throws ArgumentError, and changes nothing, if a line is malformed or repeats a key.
void use_tiling_table(std::string_view rows);

}  // namespace rapt::cuda
