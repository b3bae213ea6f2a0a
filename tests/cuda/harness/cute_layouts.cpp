#include "harness/cute_layouts.hpp"

// CuTe's headers do not stand alone, and this one brings them in a working order.
#include <cute/tensor.hpp>

namespace rapt::test {
namespace {

/// The layout takes a lane and the number of a value, of which `step` make an element.
template <class Layout>
Holdings holdings_of(int step = 1) {
  Holdings holdings(cute::size<0>(Layout{}));
  for (int lane = 0; lane < cute::size<0>(Layout{}); ++lane) {
    for (int value = 0; value < cute::size<1>(Layout{}); value += step) {
      holdings[lane].push_back(Layout{}(lane, value) / step);
    }
  }
  return holdings;
}

template <class Instruction>
MultiplyLayouts multiply_layouts() {
  using Traits = cute::MMA_Traits<Instruction>;
  return {holdings_of<typename Traits::ALayout>(), holdings_of<typename Traits::BLayout>(),
          holdings_of<typename Traits::CLayout>()};
}

/// These layouts count bits.
template <class Instruction>
LoadLayouts load_layouts() {
  using Traits = cute::Copy_Traits<Instruction>;
  return {holdings_of<typename Traits::SrcLayout>(16), holdings_of<typename Traits::DstLayout>(16)};
}

}  // namespace

MultiplyLayouts cute_multiply_layouts(bool is_bfloat16) {
  return is_bfloat16 ? multiply_layouts<cute::SM80_16x8x16_F32BF16BF16F32_TN>()
                     : multiply_layouts<cute::SM80_16x8x16_F32F16F16F32_TN>();
}

LoadLayouts cute_load_layouts(bool transposed) {
  return transposed ? load_layouts<cute::SM75_U16x8_LDSM_T>()
                    : load_layouts<cute::SM75_U32x4_LDSM_N>();
}

}  // namespace rapt::test
