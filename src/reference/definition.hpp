#pragma once

#include "core/sequence.hpp"

namespace rapt::reference {

/// Computes the output and the lse of query `i` of head `h`.
void attend_row(const Sequence& s, Index h, Index i, const SequenceOutputs& outputs);

}  // namespace rapt::reference
