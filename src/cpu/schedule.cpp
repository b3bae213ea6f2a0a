#include "cpu/schedule.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/cost.hpp"

namespace rapt::cpu {
namespace {

/// With pieces this much smaller than a worker's share, workers end close together.
constexpr int pieces_per_worker = 8;

/// Calls `visit` with each sequence that has rows, its placement's number and its rows.
template <class Visit>
void for_each_sequence(const Problem& problem, const Visit& visit) {
  if (problem.q.tensor.empty()) return;
  for (Index index = 0; index < problem.batch.placements(); ++index) {
    const Sequence s = problem.sequence(problem.batch.placement(index));
    if (s.queries > 0) visit(s, index, Range{0, s.rows()});
  }
}

/// Blocks of one head stay together, so that they find its K and V in the cache. Only the end of
/// the list decides the balance: there the longest pieces go first.
void sort_tail(std::vector<Piece>& pieces, int workers) {
  const auto costlier = [](const Piece& a, const Piece& b) { return a.cost > b.cost; };
  double left = 8.0 * workers * std::min_element(pieces.begin(), pieces.end(), costlier)->cost;
  auto tail = pieces.end();
  while (tail != pieces.begin() && left > 0) left -= (--tail)->cost;
  std::stable_sort(tail, pieces.end(), costlier);
}

}  // namespace

Schedule schedule_forward(const Problem& problem, KernelShape shape, int threads) {
  const Index kv_heads = problem.heads.kv;
  double total = 0;
  for_each_sequence(problem, [&](const Sequence& s, Index /*index*/, Range rows) {
    total += cost_of(s, rows, {0, s.keys}, shape) * static_cast<double>(kv_heads);
  });
  const int workers = workers_for(total, threads);
  const double most_cost = workers == 1 ? total : total / (workers * pieces_per_worker);
  const Index most_strips = strips_per_block(problem.sizes.key + problem.sizes.value, shape);

  Schedule schedule;
  for_each_sequence(problem, [&](const Sequence& s, Index index, Range rows) {
    const double head_cost = cost_of(s, rows, {0, s.keys}, shape);
    const Index strips = ceil_div(rows.size(), shape.strip_rows);
    const auto for_balance = static_cast<Index>(std::ceil(head_cost / most_cost));
    const Index blocks = std::clamp(for_balance, ceil_div(strips, most_strips), strips);
    const auto heads = static_cast<Index>(std::clamp<double>(
        joined_cost(total, workers) / head_cost, 1, static_cast<double>(kv_heads)));

    for (Index head = 0; head < kv_heads; head += heads) {
      const Range some_heads{head, std::min(head + heads, kv_heads)};
      for (Index block = 0; block < blocks; ++block) {
        const Range some_rows = part_of(rows.size(), shape.strip_rows, blocks, block);
        const double cost =
            cost_of(s, some_rows, {0, s.keys}, shape) * static_cast<double>(some_heads.size());
        schedule.pieces.push_back({index, some_heads, some_rows, cost});
        schedule.most_rows = std::max(schedule.most_rows, some_rows.size());
      }
    }
  });

  schedule.workers = static_cast<int>(std::clamp<Index>(std::ssize(schedule.pieces), 1, workers));
  if (schedule.workers > 1) sort_tail(schedule.pieces, schedule.workers);
  return schedule;
}

}  // namespace rapt::cpu
