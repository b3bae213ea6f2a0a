#pragma once

#include <gtest/gtest.h>

#include "support/factory.hpp"

namespace rapt::test {

/// Draws a write to a cache, of any types and layout. Each token must then be in its slot, rounded
/// as the formats define, and all else must be untouched.
testing::AssertionResult random_write_is_exact(Factory& make);

}  // namespace rapt::test
