#include "core/score_mod.hpp"

#include <tuple>
#include <utility>

#include "base/float_mode.hpp"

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
  expr::raise_fault("score_mod", graph, *point);
}

}  // namespace rapt
