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

template <cute::GMMA::Major major, class Atom, class Order>
SharedLayout shared_layout() {
  using namespace cute;
  alignas(1024) static half_t numbers[128 * 64];
  const auto matrix =
      make_tensor(make_smem_ptr(numbers), tile_to_shape(Atom{}, Shape<_128, _64>{}, Order{}));
  SharedLayout layout{std::vector<std::vector<int>>(128), 0};
  for (int line = 0; line < 128; ++line) {
    for (int k = 0; k < 64; ++k) {
      layout.places[line].push_back(2 * static_cast<int>(&matrix(line, k) - numbers));
    }
  }
  // On a host CuTe leaves the start at 0.
  const auto part = local_tile(matrix, Shape<_128, _16>{}, make_coord(0, described_step / 16));
  GmmaDescriptor descriptor = GMMA::make_gmma_desc<major>(part);
  descriptor.bitfield.start_address_ = layout.places[0][described_step] / 16;
  layout.descriptor = descriptor.desc_;
  return layout;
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

LoadLayouts cute_store_layouts() { return load_layouts<cute::SM90_U32x4_STSM_N>(); }

MultiplyLayouts cute_warpgroup_layouts() {
  return {holdings_of<cute::GMMA::ALayout_64x16>(), {}, holdings_of<cute::GMMA::CLayout_64x128>()};
}

SharedLayout cute_shared_layout(Major major) {
  namespace gmma = cute::GMMA;
  using AlongK = gmma::Layout_K_SW128_Atom<cute::half_t>;
  using AlongMn = gmma::Layout_MN_SW128_Atom<cute::half_t>;
  using MnFirst = cute::Step<cute::_1, cute::_2>;
  using KFirst = cute::Step<cute::_2, cute::_1>;
  if (major == Major::k) return shared_layout<gmma::Major::K, AlongK, MnFirst>();
  return major == Major::mn_in_slabs ? shared_layout<gmma::Major::MN, AlongMn, KFirst>()
                                     : shared_layout<gmma::Major::MN, AlongMn, MnFirst>();
}

}  // namespace rapt::test
