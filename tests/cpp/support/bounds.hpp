#pragma once

#include <cmath>
#include <vector>

#include "expr/evaluate.hpp"
#include "expr/normal_form.hpp"

namespace rapt::test {

/// Whether range analysis allowed for what a node turned out to be. A faulty value may be anything.
inline bool holds(const expr::Bounds& bounds, expr::Type type, const expr::Outcome& outcome) {
  const expr::Value value = outcome.value;
  if (outcome.fault != expr::Outcome::sound) return true;
  if (!expr::is_real(type)) {
    return bounds.low.integer <= value.integer && value.integer <= bounds.high.integer;
  }
  if (std::isnan(value.real)) return bounds.may_be_nan && bounds.low.real <= bounds.high.real;
  return bounds.low.real <= value.real && value.real <= bounds.high.real;
}

/// Whether, at a point of its region, a normal form's bounds hold and its fault node tells what the
/// definition does. That node must be sound, as otherwise it would depend on a faulty value.
inline bool holds(const expr::NormalForm& form, const expr::Point& point) {
  std::vector<expr::Outcome> outcomes(form.graph.size());
  expr::evaluate(form.graph, point, outcomes);
  for (expr::Id id = 0; id < form.graph.size(); ++id) {
    if (!holds(form.bounds[id], form.graph[id].type, outcomes[id])) return false;
  }
  const bool is_faulty = outcomes[form.answer].fault != expr::Outcome::sound;
  if (!form.fault) return !is_faulty;
  const expr::Outcome& told = outcomes[*form.fault];
  return told.fault == expr::Outcome::sound && (told.value.integer != 0) == is_faulty;
}

}  // namespace rapt::test
