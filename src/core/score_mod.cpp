#include "core/score_mod.hpp"

#include <tuple>
#include <utility>
#include <vector>

#include "base/float_mode.hpp"
#include "base/text.hpp"

namespace rapt {
namespace {

auto order_of(const expr::Point& point) {
  return std::tuple(point.batch, point.head, point.query, point.key);
}

}  // namespace

void ScoreMod::report(const expr::Point& point) const noexcept {
  const std::scoped_lock lock(mutex_);
  if (!fault_ || order_of(point) < order_of(*fault_)) fault_ = point;
}

std::optional<expr::Point> ScoreMod::take_fault() const noexcept {
  const std::scoped_lock lock(mutex_);
  return std::exchange(fault_, std::nullopt);
}

void ScoreMod::raise_fault() const {
  const std::optional<expr::Point> point = take_fault();
  if (!point) return;
  const FloatMode mode(Subnormals::keep);
  std::vector<expr::Outcome> outcomes(graph.size());
  if (expr::evaluate(graph, *point, outcomes).fault != expr::Outcome::sound) {
    expr::raise_fault("score_mod", graph, *point);
  }
  fail<IndexError>(
      "score_mod read a table out of range, or divided an integer by zero, at (batch, head, query, "
      "key) = ",
      Dims{point->batch, point->head, point->query, point->key},
      ". A table has changed since, or an index depends on the last bit of a float.");
}

}  // namespace rapt
