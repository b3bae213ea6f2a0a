#include "emulator/loads.hpp"

#include <algorithm>
#include <span>

#include "emulator/global_memory.hpp"
#include "emulator/shared_memory.hpp"
#include "emulator/swizzle.hpp"

namespace rapt::emulator {
namespace {

/// All the channels of a box's nth row, or none if it lies outside the array.
std::span<const std::byte> row_in_array(const TiledMap& map, const std::array<int, 4>& corner,
                                        int nth) {
  std::int64_t offset = 0;
  for (int axis = 1; axis < map.rank; ++axis) {
    const std::int64_t index = std::int64_t{corner[axis]} + nth % map.box[axis];
    if (index < 0 || index >= map.sizes[axis]) return {};
    offset += index * map.strides[axis];
    nth /= map.box[axis];
  }
  return {map.base + offset, static_cast<std::size_t>(map.sizes[0] * map.strides[0])};
}

}  // namespace

bool plan_box(Load& load, int to, const TiledMap& map, const std::array<int, 4>& corner,
              Complaint& complain) {
  if (map.seal != TiledMap::encoded) return complain("loads by a map that was never encoded");
  if (map.rank != std::ssize(corner)) return complain("loads by a map that does not have 4 axes");
  const int alignment = map.is_swizzled ? swizzle_period : swizzle_row_bytes;
  if (to % alignment != 0) {
    return complain("loads a box to a place that is not aligned to " + std::to_string(alignment));
  }
  const std::int64_t first = corner[0] * map.strides[0];
  const std::int64_t end = first + map.box[0] * map.strides[0];
  if (first % chunk_bytes != 0) return complain("loads a box whose rows are not aligned to 16");

  for (int row = 0; row < map.box[1] * map.box[2] * map.box[3]; ++row) {
    const std::span<const std::byte> bytes = row_in_array(map, corner, row);
    for (std::int64_t at = first; at < end; at += chunk_bytes, to += chunk_bytes) {
      const auto present = static_cast<int>(
          at < 0 ? 0 : std::clamp<std::int64_t>(std::ssize(bytes) - at, 0, chunk_bytes));
      const std::byte* from = present > 0 ? &bytes[at] : nullptr;
      if (!is_allocated(from, present)) return complain("loads a box from beyond any allocation");
      load.push_back({from, map.is_swizzled ? swizzled(to) : to, present});
    }
  }
  return true;
}

bool plan_bulk(Load& load, int to, const void* from, int bytes, Complaint& complain) {
  if (!check_bulk(from, bytes, complain)) return false;
  for (int at = 0; at < bytes; at += chunk_bytes) {
    load.push_back({static_cast<const std::byte*>(from) + at, to + at, chunk_bytes});
  }
  return true;
}

bool check_bulk(const void* global, int bytes, Complaint& complain) {
  if (bytes <= 0 || bytes % chunk_bytes != 0) {
    return complain("copies " + std::to_string(bytes) + " bytes, not a positive multiple of 16");
  }
  if (reinterpret_cast<std::uintptr_t>(global) % chunk_bytes != 0) {
    return complain("copies global memory that is not aligned to 16 bytes");
  }
  return is_allocated(global, bytes) || complain("copies global memory beyond any allocation");
}

}  // namespace rapt::emulator
