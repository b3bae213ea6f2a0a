// The scale that a write finds for one head of one token, on any device. Like core/sequence.hpp,
// this header is shared between instruction sets, so its function is always inlined.
#pragma once

#include "rapt/dtype_enum.hpp"

namespace rapt {

/// It takes `largest`, the largest finite magnitude, to the end of the `stored` type's range. It is
/// a normal float32, so even a row of zeros may be divided by it, and no kernel flushes it to zero.
template <class Real>
[[gnu::always_inline]] inline float token_scale(Real largest, DType stored) {
  constexpr Real least = 0x1p-126;
  const Real end = stored == DType::i8 ? 127 : 448;
  // Under the quotient of the largest float32, the stored number would come back as an infinity.
  const Real most = stored == DType::i8 ? 0x1.020406p121 : 0x1.249248p119;
  const Real scale = largest / end;
  return static_cast<float>(scale < least ? least : scale > most ? most : scale);
}

}  // namespace rapt
