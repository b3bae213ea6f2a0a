#pragma once

#include <cmath>

#include "expr/bounds.hpp"
#include "expr/evaluate.hpp"
#include "expr/signature.hpp"

namespace rapt::test {

/// Whether range analysis allowed for what a node turned out to be.
inline bool holds(const expr::Bounds& bounds, expr::Type type, const expr::Outcome& outcome) {
  const expr::Value value = outcome.value;
  if (outcome.fault != expr::Outcome::sound) return bounds.may_fault;
  if (!expr::is_real(type)) {
    return bounds.low.integer <= value.integer && value.integer <= bounds.high.integer;
  }
  if (std::isnan(value.real)) return bounds.may_be_nan && bounds.low.real <= bounds.high.real;
  return bounds.low.real <= value.real && value.real <= bounds.high.real;
}

}  // namespace rapt::test
