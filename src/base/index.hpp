// Kernels of every instruction set include this header, so its functions are always inlined.
#pragma once

#include "portable/types.hpp"

namespace rapt {

/// The numbers from `begin` up to, but not including, `end`.
struct Range {
  Index begin;
  Index end;

  [[gnu::always_inline]] Index size() const { return end - begin; }
  [[gnu::always_inline]] bool empty() const { return end <= begin; }

  /// The part of this range that lies in `bounds`. Its size is never negative.
  [[gnu::always_inline]] Range within(Range bounds) const {
    const Index first = begin > bounds.begin ? begin : bounds.begin;
    const Index last = end < bounds.end ? end : bounds.end;
    return first < last ? Range{first, last} : Range{bounds.begin, bounds.begin};
  }
};

}  // namespace rapt
