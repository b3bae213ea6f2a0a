#include "cpu/schedule.hpp"

#include <algorithm>
#include <cmath>

namespace rapt::cpu {
namespace {

/// A block's queries and outputs are read once for each tile, so they must stay in the L2 cache
/// beside it. The smallest L2 in common use has 512 KiB.
constexpr Index block_bytes = Index{320} * 1024;

/// Less work than this, about 10 µs, does not repay waking a thread.
constexpr double least_worker_cost = 40e3;

/// Heads are joined until a piece has this much work, about 1 ms, since within a piece each head's
/// memory is fetched while the one before is computed. But joining must not spoil the balance.
constexpr double enough_piece_cost = 4e6;
constexpr int joined_pieces_per_worker = 16;

/// With pieces this much smaller than a worker's share, workers end close together.
constexpr int pieces_per_worker = 4;

Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }

/// The cost of some rows of one KV head. Copying a key costs about as much as a vector of rows
/// does, and moving a row in and out about as much as 16 keys.
double cost_of(const Sequence& s, Range rows, KernelShape shape) {
  const Index group = s.heads.group();
  const Index middle = (rows.begin + rows.end) / 2 / group;
  const auto keys = static_cast<double>(s.keys_in_band({middle, middle + 1}).size());
  const auto vectors = static_cast<double>(ceil_div(rows.size(), shape.lanes));
  return (vectors + 1) * (keys + 16) * (s.sizes.key + s.sizes.value);
}

/// Calls `visit` with each sequence that has rows, its placement's number and its rows.
template <class Visit>
void for_each_sequence(const Problem& problem, const Visit& visit) {
  if (problem.q.tensor.empty()) return;
  for (Index index = 0; index < problem.batch.placements(); ++index) {
    const Sequence s = problem.sequence(problem.batch.placement(index));
    if (s.queries > 0) visit(s, index, Range{0, s.queries * s.heads.group()});
  }
}

/// Blocks of one head stay together, so that they find its K and V in the cache. Only the end of
/// the list decides the balance: there the longest pieces go first.
void sort_tail(std::vector<Piece>& pieces, int workers) {
  const auto costlier = [](const Piece& a, const Piece& b) { return a.cost > b.cost; };
  double left = 2.0 * workers * std::min_element(pieces.begin(), pieces.end(), costlier)->cost;
  auto tail = pieces.end();
  while (tail != pieces.begin() && left > 0) left -= (--tail)->cost;
  std::stable_sort(tail, pieces.end(), costlier);
}

}  // namespace

Schedule schedule_forward(const Problem& problem, KernelShape shape, int threads) {
  const Index kv_heads = problem.heads.kv;
  double total = 0;
  for_each_sequence(problem, [&](const Sequence& s, Index /*index*/, Range rows) {
    total += cost_of(s, rows, shape) * static_cast<double>(kv_heads);
  });
  const auto workers = static_cast<int>(std::clamp<double>(total / least_worker_cost, 1, threads));
  const double most_cost = workers == 1 ? total : total / (workers * pieces_per_worker);
  const double joined_cost =
      workers == 1 ? total
                   : std::min(enough_piece_cost, total / (workers * joined_pieces_per_worker));
  const Index strip_bytes =
      Index{problem.sizes.key + problem.sizes.value} * shape.real_bytes * shape.strip_rows;
  const Index most_strips = std::max<Index>(block_bytes / strip_bytes, 2);

  Schedule schedule;
  for_each_sequence(problem, [&](const Sequence& s, Index index, Range rows) {
    const double head_cost = cost_of(s, rows, shape);
    const Index strips = ceil_div(rows.size(), shape.strip_rows);
    const auto for_balance = static_cast<Index>(std::ceil(head_cost / most_cost));
    const Index blocks = std::clamp(for_balance, ceil_div(strips, most_strips), strips);
    const auto heads = static_cast<Index>(
        std::clamp<double>(joined_cost / head_cost, 1, static_cast<double>(kv_heads)));

    for (Index head = 0; head < kv_heads; head += heads) {
      const Range some_heads{head, std::min(head + heads, kv_heads)};
      // The first strips % blocks blocks take one strip more than the others.
      const auto edge = [&](Index block) {
        const Index strip = block * (strips / blocks) + std::min(block, strips % blocks);
        return std::min(strip * shape.strip_rows, rows.end);
      };
      for (Index block = 0; block < blocks; ++block) {
        const Range some_rows{edge(block), edge(block + 1)};
        const double cost = cost_of(s, some_rows, shape) * static_cast<double>(some_heads.size());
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
