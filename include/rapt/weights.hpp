#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "rapt/options.hpp"
#include "rapt/tensor.hpp"

#pragma GCC visibility push(default)
namespace rapt {

/// Which queries and query heads are wanted. A list may have any order and repeats, and a negative
/// number counts from the end. Without a list, all are wanted.
struct Selection {
  std::optional<std::vector<std::int64_t>> rows{};
  std::optional<std::vector<std::int64_t>> heads{};
};

/// Writes the probabilities that rapt::attention multiplies V by, dropout included, in time and
/// memory that follow the selection. A chosen row keeps its own p and h for every option.
///
/// q and k are as for rapt::attention. out is (B, chosen heads, chosen rows, Lk) in either layout,
/// and may have any float type. Hidden pairs get 0. `options.lse` and `options.statistics` are
/// refused.
void weights(const TensorView& q, const TensorView& k, const MutableTensorView& out,
             const Selection& selection = {}, const Options& options = {});

/// Writes the total weight that each key receives from all the queries, in all the query heads
/// that share it, using memory linear in the lengths. out is (B, Hk, Lk) in either layout. The rest
/// is as for rapt::weights.
void key_weights(const TensorView& q, const TensorView& k, const MutableTensorView& out,
                 const Options& options = {});

}  // namespace rapt
#pragma GCC visibility pop
