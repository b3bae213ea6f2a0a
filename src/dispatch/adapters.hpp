// Public calls in a form for adapters, which have their own threads and their own scopes.
#pragma once

#include "dispatch/choose.hpp"
#include "rapt/cache.hpp"
#include "rapt/merge.hpp"
#include "rapt/threads.hpp"

namespace rapt {

void write_cache(const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                 const TensorView& k, const TensorView& v, const TensorView& slots,
                 const WriteOptions& options, int threads, ParallelFor parallel_for);

/// `overrides` stands in for `options.backend`.
void merge(const MergeArrays& arrays, const MergeOptions& options, const Overrides& overrides,
           int threads, ParallelFor parallel_for);

}  // namespace rapt
