// Draws calls from everything that the API accepts, leaning towards the edges of tiles and strips.
#pragma once

#include <cstdint>
#include <functional>

#include "support/call.hpp"

namespace rapt::test {

DType float_type(Random& random);

/// Its work is at most `share` of the usual limit.
Call random_call(Factory& make, double share = 1);

/// Draws all but the sizes. For packed sequences, the lengths are those of all together.
Call random_call(Factory& make, const Sizes& sizes, bool packed);

/// Adds each option by chance. With a chance of 1, the call gets them all.
void add_random_options(Factory& make, Call& call, double chance);

/// Adds by chance a score function, and a mask function or a block mask in place of any other mask.
void add_random_functions(Factory& make, Call& call, double chance);

/// Dropout is apart from the other options, as it ties a sequence to its place in the batch.
void add_random_dropout(Factory& make, Call& call, double chance);

/// Calls `test` with the call of each seed in `seeds` and in this run's slice. It names the seed in
/// any failure, and stops after the first that fails.
void for_random_calls(Range seeds, const std::function<void(Factory&, const Call&)>& test);

}  // namespace rapt::test
