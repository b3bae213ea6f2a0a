#pragma once

#include "core/merge.hpp"
#include "core/sequence.hpp"
#include "reference/functions.hpp"

namespace rapt::reference {

/// Computes the output, the lse and the statistics of query `i` of head `h`. Given the inputs'
/// tangents `t`, this and the next function write the tangents of their results instead.
void attend_row(const Sequence& s, Functions& functions, Index h, Index i,
                const SequenceOutputs& outputs, const SequenceTangents* t = nullptr);

/// Adds that row's share to each gradient, and returns its share of its sink's. Given all the keys,
/// it recomputes the forward pass, so that no rounding of a saved result reaches it.
double differentiate_row(const Sequence& s, Functions& functions, Index h, Index i,
                         const SequenceGradients& g, const SequenceTangents* t = nullptr);

/// Adds that row's weight for each key to `totals`.
void weigh_row(const Sequence& s, Functions& functions, Index h, Index i, double* totals);

/// Joins the parts' results for query `i` of head `h` in batch entry `b`.
void merge_row(const Merge& merge, Index b, Index h, Index i);

}  // namespace rapt::reference
