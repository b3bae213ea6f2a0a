// Operands in shared memory, in the layout that TMA writes and wgmma reads.
#pragma once

#include "cuda/device/sm90/primitives.hpp"
#include "cuda/device/utility/elements.hpp"

namespace rapt::gpu {

/// 16-bit numbers, from a multiple of 1,024 bytes. A slab is 64 channels of every row, so a row of
/// it is one line of 128 bytes. The swizzle permutes the line's 8 pieces by the row's last 3 bits.
template <int height, int width, Element stored>
struct SharedMatrix {
  static constexpr bool is_bfloat16 = stored == Element::bf16;
  static constexpr int rows = height;
  static constexpr int channels = width;
  static constexpr int boxes = height / box_rows;  ///< In each slab.
  static constexpr int slabs = width / slab_channels;
  static constexpr int line_bytes = 2 * slab_channels;
  static constexpr int slab_bytes = height * line_bytes;
  static constexpr int bytes = slabs * slab_bytes;

  Shared first;

  /// Of 8 channels of a row, from the matrix's start.
  RAPT_INLINE static int offset(int row, int piece) {
    return piece / 8 * slab_bytes + row * line_bytes + 16 * ((piece ^ row) & 7);
  }

  RAPT_INLINE Shared box(int n, int slab) const {
    return first + slab * slab_bytes + n * box_rows * line_bytes;
  }

  /// The same matrix from the rows of its nth box on.
  RAPT_INLINE SharedMatrix from_box(int n) const { return {box(n, 0)}; }

  /// 16 channels of each row, as the operand of a product that sums over channels.
  RAPT_INLINE Descriptor channels_from(int channel) const {
    return descriptor(channel / slab_channels * slab_bytes + channel % slab_channels * 2, 16);
  }

  /// 16 rows from a slab on, as the transposed operand of a product that sums over rows.
  RAPT_INLINE Descriptor rows_from(int row, int slab) const {
    return descriptor(slab * slab_bytes + row * line_bytes, slab_bytes);
  }

 private:
  /// The PTX ISA's matrix descriptor, whose fields count 16 bytes. The sum stays in the lower word,
  /// so that each further descriptor of a matrix costs one addition.
  RAPT_INLINE Descriptor descriptor(int skipped, int leading_bytes) const {
    constexpr std::uint32_t stride_of_8_rows = 8 * line_bytes / 16;
    constexpr std::uint32_t swizzle_of_128_bytes = 1U << 30;
    const std::uint32_t start = (address_of(0) & 0x3ffff) / 16 + static_cast<unsigned>(first) / 16;
    const std::uint32_t low = settled(start) + (skipped / 16 + (leading_bytes / 16 << 16));
    return Descriptor{stride_of_8_rows | swizzle_of_128_bytes} << 32 | low;
  }
};

}  // namespace rapt::gpu
