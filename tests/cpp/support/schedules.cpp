#include "support/schedules.hpp"

#include <algorithm>

#include "core/argument.hpp"

namespace rapt::test {

Problem problem_of(const Sizes& sizes, const Options& options,
                   const std::optional<Offsets>& offsets) {
  static constexpr float any = 0;
  const auto tokens = [&](Index count, Index heads, Index channels) {
    const Dims shape = joined(sizes.batch, {count, heads, channels});
    return TensorView(&any, shape, leading({0, 0, 0, 0, 0}, shape.size()));
  };
  return describe({tokens(sizes.queries, sizes.heads.query, sizes.head.key),
                   tokens(sizes.keys, sizes.heads.kv, sizes.head.key),
                   tokens(sizes.keys, sizes.heads.kv, sizes.head.value), offsets},
                  options);
}

double pairs_in(const Sequence& s, Range rows, Range keys, cpu::KernelShape shape) {
  Index pairs = 0;
  for (Index row = rows.begin; row < rows.end; row += shape.strip_rows) {
    const Range strip = Range{row, row + shape.strip_rows}.within(rows);
    pairs += strip.size() * s.keys_in_band(s.tokens_of(strip)).within(keys).size();
  }
  return static_cast<double>(pairs);
}

double time_for(const std::vector<double>& pieces, int workers) {
  std::vector<double> busy(workers);
  for (const double piece : pieces) *std::min_element(busy.begin(), busy.end()) += piece;
  return *std::max_element(busy.begin(), busy.end());
}

}  // namespace rapt::test
