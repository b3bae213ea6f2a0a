#include "cpu/jobs/forward_schedule.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/jobs/cost.hpp"

namespace rapt::cpu {
namespace {

/// Calls `visit` with each run of like sequences that have rows, their placements and their rows.
template <class Visit>
void for_each_sequence(const Problem& problem, const Visit& visit) {
  if (problem.q.tensor.empty()) return;
  for_each_run_of_alike(problem, [&](const Sequence& s, Range placements) {
    if (s.queries > 0) visit(s, placements, Range{0, s.rows()});
  });
}

/// Blocks of one head stay together, so that they find its K and V in the cache. Only the end of
/// the list decides the balance: there the longest pieces go first.
void sort_tail(std::vector<Piece>& pieces, int workers) {
  const auto costlier = [](const Piece& a, const Piece& b) { return a.cost > b.cost; };
  double left = 8.0 * workers * std::min_element(pieces.begin(), pieces.end(), costlier)->cost;
  auto tail = pieces.end();
  while (tail != pieces.begin() && left > 0) left -= (--tail)->cost;
  if (!std::is_sorted(tail, pieces.end(), costlier)) std::stable_sort(tail, pieces.end(), costlier);
}

/// Streamed rows cost their own multiplies, about two rows' worth of widening, and each key's part
/// of the sums across lanes and of the softmax.
double forward_cost(const Sequence& s, Range kv_heads, Range rows, KernelShape shape) {
  if (!shape.streams(s)) return cost_of(s, kv_heads, rows, {0, s.keys}, shape);
  const Index per_key = (s.rows() + 2) * ceil_div(s.sizes.key + s.sizes.value, shape.lanes) + 24;
  return (mean_visible_keys(s, kv_heads, rows, {0, s.keys}) + 16) * static_cast<double>(per_key);
}

/// A split is long enough for its state to be small beside its keys. Sizes and options alone decide
/// the splits, so the threads and the batch mates change no bit.
SplitSequence splits_of(const Sequence& s) {
  const Range band = s.keys_in_band({0, s.queries});
  const Index size = 1024 * std::max<Index>(ceil_div(s.rows(), 32), 1);
  const Index first = band.begin - band.begin % size;
  const Index count = s.rows() > most_split_rows ? 1 : ceil_div(band.end - first, size);
  return {
      .placement = 0, .first_key = first, .split_keys = size, .splits = count, .first_state = 0};
}

/// How many KV heads should take turns at each tile. One is best if its keys lie in one long run.
/// Otherwise more make the runs longer, but the L2 cache must hold two tiles of each.
/// A score function keeps the state of only one head.
Index most_together(const Sequence& s, KernelShape shape) {
  const bool has_small_pages = s.k.pages != nullptr && s.k.page_size < tile_keys;
  // Tokens that lie further apart share so few cache sets that what is fetched evicts itself.
  constexpr Index widest_token_bytes = 4096;
  const bool is_token_major = s.k.head_stride < s.k.row_stride;
  const bool gains = is_token_major ? s.k.row_stride <= widest_token_bytes : has_small_pages;
  if (!gains || !shape.streams(s) || s.score_mod != nullptr) return 1;
  const Index tile_bytes = Index{tile_keys} * (s.sizes.key + s.sizes.value) * size_of(s.k.dtype);
  const Index fitting = std::min(level_two_bytes() / 2 / tile_bytes, most_rows_together / s.rows());
  return std::clamp<Index>(fitting, 1, most_heads_together);
}

class Planner {
 public:
  Planner(const Problem& problem, KernelShape shape, int threads, bool is_tangent)
      : problem_(problem), shape_(shape), is_tangent_(is_tangent) {
    double total = 0;
    for_each_sequence(problem, [&](const Sequence& s, Range placements, Range rows) {
      total += cost(s, {0, s.heads.kv}, rows) *
               static_cast<double>(problem.heads.kv * placements.size());
    });
    workers_ = workers_for_pass(total, threads);
    share_ = total / workers_;
    schedule_.is_brief = total <= most_brief_cost;
    joined_cost_ = joined_cost(total, workers_);
    most_cost_ = std::max(joined_cost_, total / (workers_ * pieces_per_worker));
  }

  Schedule plan() && {
    for_each_sequence(problem_, [&](const Sequence& s, Range placements, Range rows) {
      add_run(s, placements, rows);
    });
    schedule_.workers =
        static_cast<int>(std::clamp<Index>(std::ssize(schedule_.pieces), 1, workers_));
    if (schedule_.workers > 1) sort_tail(schedule_.pieces, schedule_.workers);
    return std::move(schedule_);
  }

 private:
  double cost(const Sequence& s, Range kv_heads, Range rows) const {
    if (!is_tangent_) return forward_cost(s, kv_heads, rows, shape_);
    return five_products * cost_of(s, kv_heads, rows, {0, s.keys}, shape_);
  }

  /// Neighbours that each fit one piece are joined, as their heads are.
  void add_run(const Sequence& s, Range placements, Range rows) {
    std::vector<Piece>& pieces = schedule_.pieces;
    const std::size_t before = pieces.size();
    add(s, placements.begin, rows);
    if (pieces.size() > before + 1 || pieces.back().split >= 0) {
      for (Index index = placements.begin + 1; index < placements.end; ++index) add(s, index, rows);
      return;
    }
    Piece whole = pieces.back();
    pieces.pop_back();
    for (; whole.placement < placements.end; after_whole_ = ++whole.placement) {
      if (whole.placement == after_whole_ && pieces.back().together == whole.together &&
          pieces.back().cost + whole.cost <= joined_cost_) {
        ++pieces.back().sequences;
        pieces.back().cost += whole.cost;
      } else {
        pieces.push_back(whole);
      }
    }
  }

  /// Heads are joined if they are small, and cut into parts if they are large.
  void add(const Sequence& s, Index index, Range rows) {
    const double head_cost = cost(s, {0, s.heads.kv}, rows);
    SplitSequence split = splits_of(s);
    const bool is_split = split.splits > 1 && !is_tangent_;
    const Index together = heads_together(s, head_cost, is_split ? split.splits : 1);
    const double least_cost = head_cost * static_cast<double>(together);
    const auto for_balance = static_cast<Index>(std::ceil(least_cost / most_cost_));
    const Index heads =
        together * static_cast<Index>(std::clamp<double>(joined_cost_ / least_cost, 1,
                                                         static_cast<double>(s.heads.kv)));
    const Index strips = ceil_div(rows.size(), shape_.strip_rows);
    const Index numbers = (is_tangent_ ? 2 : 1) * s.sizes.key + s.sizes.value;
    const Index fewest = ceil_div(strips, strips_per_block(numbers, shape_, level_two_bytes()));

    const Index blocks = is_split ? fewest : std::clamp(for_balance, fewest, strips);
    const Index runs = is_split ? std::clamp<Index>(for_balance, 1, split.splits) : 1;
    if (is_split) {
      split.placement = index;
      split.first_state = schedule_.state_rows;
      schedule_.state_rows += split.splits * s.heads.query * s.queries;
      schedule_.split.push_back(split);
    }

    for (Index head = 0; head < s.heads.kv; head += heads) {
      for (Index part = 0; part < blocks * runs; ++part) {
        Piece piece{.placement = index,
                    .kv_heads = {head, std::min(head + heads, s.heads.kv)},
                    .rows = part_of(rows.size(), shape_.strip_rows, blocks, part % blocks),
                    .cost = 0,
                    .together = together};
        piece.cost =
            cost(s, piece.kv_heads, piece.rows) * static_cast<double>(piece.kv_heads.size());
        if (is_split) {
          piece.split = std::ssize(schedule_.split) - 1;
          piece.splits = part_of(split.splits, 1, runs, part / blocks);
          piece.cost *=
              static_cast<double>(piece.splits.size()) / static_cast<double>(split.splits);
        }
        schedule_.most_rows = std::max(schedule_.most_rows, piece.rows.size());
        schedule_.pieces.push_back(piece);
      }
    }
  }

  /// Sets of heads are about equal, and a worker's share is about a whole number of their splits.
  Index heads_together(const Sequence& s, double head_cost, Index splits) const {
    const Index most = is_tangent_ ? 1 : most_together(s, shape_);
    if (most == 1) return 1;
    const double share = share_ / head_cost * static_cast<double>(splits);
    const double sets = std::ceil(share / static_cast<double>(most));
    const Index size = std::clamp<Index>(std::lround(share / sets), 1, most);
    return ceil_div(s.heads.kv, ceil_div(s.heads.kv, size));
  }

  const Problem& problem_;
  KernelShape shape_;
  bool is_tangent_;
  int workers_;
  double share_;  ///< Of one worker.
  double most_cost_;
  double joined_cost_;
  Index after_whole_ = -1;  ///< The placement after the last that fitted one piece.
  Schedule schedule_;
};

}  // namespace

Schedule schedule_forward(const Problem& problem, KernelShape shape, int threads) {
  return Planner(problem, shape, threads, false).plan();
}

Schedule schedule_tangent(const Problem& problem, KernelShape shape, int threads) {
  return Planner(problem, shape, threads, true).plan();
}

}  // namespace rapt::cpu
