// Weights are attention's output for a V that is the identity, and the keys' totals are dV for a dO
// of ones. So both are held to the bounds of those, on every back end that takes the dense call.
#pragma once

#include "support/call.hpp"

namespace rapt::test {

void expect_accurate_weights(Factory& make, const Call& call, const Selection& selection);
void expect_accurate_totals(Factory& make, const Call& call);

Selection random_selection(Random& random, const Call& call);

}  // namespace rapt::test
