// What TMA's loads bring to which chunks of shared memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "emulator/complaint.hpp"

namespace rapt::emulator {

/// What the stand-in's driver keeps in a CUtensorMap.
struct TiledMap {
  static constexpr std::uint64_t encoded = 0x70616d2064656c69;

  std::uint64_t seal;  ///< `encoded`, which stray bytes will not be.
  const std::byte* base;
  std::array<std::int64_t, 5> sizes;
  std::array<std::int64_t, 5> strides;  ///< In bytes. The first is the size of an element.
  std::array<std::int16_t, 5> box;
  std::int16_t rank;
  bool is_swizzled;
};

/// One chunk of a load.
struct Piece {
  const std::byte* from;
  int to;
  int present;  ///< The bytes after this many are zeros.
};

using Load = std::vector<Piece>;

[[nodiscard]] bool plan_box(Load& load, int to, const TiledMap& map,
                            const std::array<int, 4>& corner, Complaint& complain);
[[nodiscard]] bool plan_bulk(Load& load, int to, const void* from, int bytes, Complaint& complain);

/// The rules that a bulk copy in either direction has for its global memory.
[[nodiscard]] bool check_bulk(const void* global, int bytes, Complaint& complain);

}  // namespace rapt::emulator
