// cuda-generic takes any arrays. Its tilings stay under the 48 KiB that every GPU gives a block.
#include "cuda/plan/family.hpp"
#include "portable/launch.hpp"

namespace rapt::cuda {
namespace {

Tiling generic_tiling(Loop loop, HeadSizes sizes, const Demands& demands,
                      const Limits& /*limits*/) {
  const int number = size_of(demands.sum_type);
  const int widest = (loop == Loop::key_gradients ? 256 : 512) / number;
  const auto chunk = [&](int size) {
    return std::min(size <= 32 ? 32 : round_up(size, 64), widest);
  };
  Tiling t{{.warps = 4, .strips = 1, .tile = 32}, &generic_family, loop == Loop::decode};
  if (sizes.value > 0) {
    t.key_chunk = t.value_chunk =
        chunk(is_forward(loop)                ? sizes.value
              : loop == Loop::query_gradients ? sizes.key
                                              : std::max(sizes.key, sizes.value));
  }
  const auto panel = [&](int rows, int channels) { return rows * (channels * number + 16); };
  // Each thread of the later warps hands the first a part of two rows, with their weights.
  const int states =
      t.splits_columns ? (t.warps - 1) * gpu::warp_size * 2 * (t.value_chunk / 4 + 2) * number : 0;
  t.shared_bytes =
      std::max({panel(t.block_rows() + t.tile, 32), panel(t.tile, t.value_chunk), states});
  return t;
}

}  // namespace

constinit const KernelFamily generic_family{
    .name = "generic",
    .oldest_architecture = 0,
    .has_tensor_cores = false,
    .refusal = [](const Problem& /*problem*/) { return std::optional<std::string>(); },
    .tiling_for = generic_tiling};

}  // namespace rapt::cuda
