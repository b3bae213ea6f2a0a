// A family of kernels, as the host knows it. On the device it supplies a layout, its products and a
// pipeline. The score stage, visibility and the walk are shared.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/problem.hpp"
#include "cuda/plan/tiling.hpp"
#include "cuda/runtime/gpu.hpp"

namespace rapt::cuda {

struct KernelFamily {
  std::string_view name;  ///< Of its folder in device/. Its back end is "cuda-" and this.
  int oldest_architecture;
  bool is_specific = false;  ///< Whether it runs on that architecture alone.

  /// Whether it multiplies in the 16-bit type of q, from rows that are aligned to 16 bytes.
  bool has_tensor_cores;

  /// Why its kernels cannot read this problem's q, k and v, if they cannot.
  std::optional<std::string> (*refusal)(const Problem& problem);

  /// A value size of 0 gives a kernel without values.
  Tiling (*tiling_for)(Loop loop, HeadSizes sizes, const Demands& demands, const Limits& limits);

  /// Every shape that the tiling table may give a kernel. Some would spill registers.
  std::vector<TileShape> (*legal_shapes)(Loop loop, HeadSizes sizes,
                                         const Limits& limits) = nullptr;
};

extern const KernelFamily generic_family;
extern const KernelFamily sm80_family;
extern const KernelFamily sm90_family;

/// What a back end runs on.
struct Target {
  Limits limits;
  const KernelFamily* family;
};

inline constexpr int widest_tensor_core_head = 256;

constexpr bool suits_tensor_cores(int head_size) {
  return head_size % 8 == 0 && head_size <= widest_tensor_core_head;
}

/// Whether one block of cuda-sm90 has the registers and the shared memory to sum dQ, dK and dV.
bool has_room_for_five_products(HeadSizes sizes);

}  // namespace rapt::cuda
