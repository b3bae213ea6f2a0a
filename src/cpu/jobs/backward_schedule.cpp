#include "cpu/jobs/backward_schedule.hpp"

#include <algorithm>
#include <functional>
#include <queue>
#include <span>
#include <utility>

#include "core/backend.hpp"
#include "cpu/jobs/cost.hpp"
#include "cpu/jobs/shared_gradients.hpp"

namespace rapt::cpu {
namespace {

/// A wavefront loses about this much to reloading rows and to its short diagonals.
constexpr double wavefront_efficiency = 0.8;

/// A sequence of up to about 15 µs is not worth sharing out by heads.
constexpr double most_unit_cost = 4 * least_shared_cost;

/// Past 512 × 512, a gradient has heads or a wavefront enough to share out without replicas.
constexpr Index most_replicated_elements = Index{1} << 18;

/// Units that add to the same elements of a gradient, and so must run one after another.
/// Without such a gradient, each unit is a chain of its own.
struct Chain {
  Range units;
  double cost = 0;
  Index side = 1;  ///< Of its widest wavefront.
};

constexpr auto costlier = [](const auto& a, const auto& b) { return a.cost > b.cost; };

Sharing sharing_of_gradients(const Problem& problem, const BackwardArrays& arrays) {
  Sharing all = TableGradients::sharing(problem, arrays);
  for (std::size_t n = 0; n < arrays.grad_biases.size(); ++n) {
    if (!arrays.grad_biases[n]) continue;
    const Sharing one = sharing_of(problem, problem.scoring.biases[n]);
    all.batch_axes |= one.batch_axes;
    all.heads |= one.heads;
    all.keys |= one.keys;
  }
  return all;
}

/// How long workers take over these chains, each taking the longest that is left.
double makespan(std::span<const Chain> chains, double small_change, int workers) {
  std::priority_queue<double, std::vector<double>, std::greater<>> busy_until;
  for (int worker = 0; worker < workers; ++worker) busy_until.push(0);
  double total = small_change;
  double latest = 0;
  for (const Chain& chain : chains) {
    const double end = busy_until.top() + chain.cost;
    busy_until.pop();
    busy_until.push(end);
    latest = std::max(latest, end);
    total += chain.cost;
  }
  return std::max(latest, total / workers);
}

class Planner {
 public:
  Planner(const Problem& problem, const BackwardArrays& arrays, const Kernels& kernels,
          bool is_tangent)
      : problem_(problem),
        kernels_(kernels),
        forward_passes_((is_tangent ? 2 : 1) * five_products),
        sharing_(sharing_of_gradients(problem, arrays)),
        shared_elements_(BiasGradients::shared_elements(problem, arrays) +
                         TableGradients::elements(arrays)) {}

  BackwardSchedule plan(int threads) && {
    std::vector<Chain> chains = form_chains(threads);
    double total = 0;
    for (const Chain& chain : chains) total += chain.cost;
    const int workers = workers_for_pass(total, threads);
    schedule_.is_brief = total <= most_brief_cost;
    // Small chains stay in the order of memory, so that neighbours can be joined.
    const double small = std::min(joined_cost(total, workers), total / (16 * workers));
    const auto rest = std::ranges::stable_partition(
        chains, [=](const Chain& chain) { return chain.cost > small; });
    std::stable_sort(chains.begin(), rest.begin(), costlier);

    const std::size_t split = how_many_to_split(chains, total, workers);
    add_whole(std::span(chains).subspan(split), joined_cost(total, workers));
    add_wavefronts(std::span(chains).first(split), workers);
    for (const auto& phase : schedule_.phases) {
      const auto useful = static_cast<int>(std::min<std::size_t>(phase.size(), workers));
      schedule_.workers = std::max(schedule_.workers, useful);
    }
    return std::move(schedule_);
  }

 private:
  Sequence sequence_of(const Unit& unit) const {
    return problem_.sequence(problem_.batch.placement(unit.placement));
  }

  double cost(const Sequence& s, Range kv_heads, Range rows, Range keys) const {
    return forward_passes_ * cost_of(s, kv_heads, rows, keys, kernels_.shape);
  }

  /// Cells along each side of a wavefront. More make longer diagonals, but each loads its rows
  /// again, which is cheap only against 512 keys or so.
  Index side_of(const Sequence& s, int workers) const {
    if (sharing_.keys) return 1;
    const Index wanted = std::max(std::min(Index{16} * workers, s.keys / 512),
                                  std::min(Index{4} * workers, s.keys / 128));
    return std::max<Index>(std::min(wanted, s.rows() / kernels_.shape.strip_rows), 1);
  }

  /// Returns a key that the units of one chain share, and no others.
  Unit chain_of(const Unit& unit) const {
    const Dims& batch = problem_.batch.shape;
    Index rest = unit.placement;
    Index own = 0;
    for (int axis = batch.size() - 1; axis >= 0 && sharing_.batch_axes != 0; --axis) {
      const Index size = std::max<Index>(batch[axis], 1);  // Padding needs no sequences.
      if ((sharing_.batch_axes >> axis & 1) == 0) own = own * size + rest % size;
      rest /= size;
    }
    return {sharing_.batch_axes == 0 ? unit.placement : own, sharing_.heads ? 0 : unit.kv_head};
  }

  std::vector<Chain> form_chains(int threads) {
    std::vector<Unit>& units = schedule_.units;
    if (problem_.q.tensor.empty() && problem_.k.tensor.empty()) return {};
    const bool shares = sharing_.batch_axes != 0 || sharing_.heads;
    const Index heads = problem_.heads.kv;
    std::vector<Chain> of_one_head;
    of_one_head.reserve(problem_.batch.placements());
    for_each_run_of_alike(problem_, [&](const Sequence& s, Range placements) {
      const Chain one = measure(s, threads);
      of_one_head.resize(placements.end, one);
      const bool is_small = one.cost * static_cast<double>(heads) <= most_unit_cost;
      const Index step = is_small && !shares && one.side == 1 ? heads : 1;
      for (Index placement = placements.begin; placement < placements.end; ++placement) {
        for (Index head = 0; head < heads; head += step)
          units.push_back({placement, head, 0, step});
      }
    });
    const auto before = [this](const Unit& a, const Unit& b) {
      const Unit of_a = chain_of(a);
      const Unit of_b = chain_of(b);
      return std::pair(of_a.placement, of_a.kv_head) < std::pair(of_b.placement, of_b.kv_head);
    };
    if (sharing_.batch_axes != 0) std::stable_sort(units.begin(), units.end(), before);

    std::vector<Range> runs;
    for (Index n = 0; n < std::ssize(units); ++n) {
      if (n == 0 || before(units[n - 1], units[n])) runs.push_back({n, n});
      ++runs.back().end;
    }
    if (shared_elements_ <= most_replicated_elements && !runs.empty())
      schedule_.replicas = replicas_for(runs);

    std::vector<Chain> chains;
    chains.reserve(runs.size() * schedule_.replicas);
    for (const Range& run : runs) {
      for (Index replica = 0; replica < schedule_.replicas; ++replica) {
        const Range part = part_of(run.size(), 1, schedule_.replicas, replica);
        Chain& chain = chains.emplace_back(Chain{{run.begin + part.begin, run.begin + part.end}});
        for (Unit& unit : std::span(units).subspan(chain.units.begin, part.size())) {
          unit.replica = replica;
          const Chain& one = of_one_head[unit.placement];
          chain.cost += one.cost * static_cast<double>(unit.kv_heads);
          chain.side = std::max(chain.side, one.side);
        }
      }
    }
    return chains;
  }

  Chain measure(const Sequence& s, int threads) const {
    return {.units = {},
            .cost = cost(s, {0, s.heads.kv}, {0, s.rows()}, {0, s.keys}),
            .side = side_of(s, threads)};
  }

  /// Enough for 32 chains, if each replica still has four units to repay its clearing and summing,
  /// or one where there is no wavefront to fall back on. The thread count has no say, so it changes
  /// no bit.
  Index replicas_for(const std::vector<Range>& runs) const {
    const Index units_per_run = std::ssize(schedule_.units) / std::ssize(runs);
    return std::max<Index>(
        std::min(ceil_div(32, std::ssize(runs)), units_per_run / (sharing_.keys ? 1 : 4)), 1);
  }

  /// How many of the costliest chains to run as wavefronts, for the earliest finish.
  static std::size_t how_many_to_split(std::span<const Chain> chains, double total, int workers) {
    std::size_t large = 0;
    double small_change = total;
    for (; large < chains.size() && chains[large].cost > total / (8 * workers); ++large) {
      small_change -= chains[large].cost;
    }
    std::size_t best = 0;
    double best_time = makespan(chains.first(large), small_change, workers);
    double split_cost = 0;
    double width = 0;
    for (std::size_t n = 1; n <= large && chains[n - 1].side > 1; ++n) {
      split_cost += chains[n - 1].cost;
      width += static_cast<double>(chains[n - 1].side + 1) / 2;
      const double time = split_cost / (wavefront_efficiency * std::min<double>(width, workers)) +
                          makespan(chains.subspan(n, large - n), small_change, workers);
      if (time < best_time) {
        best = n;
        best_time = time;
      }
    }
    return best;
  }

  void add_whole(std::span<const Chain> chains, double most_cost) {
    if (chains.empty()) return;
    std::vector<BackwardPiece>& pieces = schedule_.phases.emplace_back();
    for (const Chain& chain : chains) {
      if (pieces.empty() || pieces.back().units.end != chain.units.begin ||
          pieces.back().cost + chain.cost > most_cost) {
        pieces.push_back({.units = {chain.units.begin, chain.units.begin}});
      }
      pieces.back().units.end = chain.units.end;
      pieces.back().cost += chain.cost;
      for (Index n = chain.units.begin; n < chain.units.end; ++n) {
        const Index keys = problem_.batch.placement(schedule_.units[n].placement).keys.size();
        schedule_.most_keys = std::max(schedule_.most_keys, keys);
      }
    }
  }

  /// The chains advance side by side. Each reuses its sums' memory from unit to unit.
  void add_wavefronts(std::span<const Chain> chains, int workers) {
    const std::size_t first_phase = schedule_.phases.size();
    for (const Chain& chain : chains) {
      std::size_t phase = first_phase;
      std::size_t sum_bytes = 0;
      for (Index n = chain.units.begin; n < chain.units.end; ++n) {
        const Sequence s = sequence_of(schedule_.units[n]);
        phase = add_cells(s, n, side_of(s, workers), phase);
        sum_bytes = std::max(sum_bytes, wavefront_sum_bytes(kernels_, s.sizes, s.rows(), s.keys));
      }
      schedule_.shared_bytes += sum_bytes;
    }
    for (auto& phase : std::span(schedule_.phases).subspan(first_phase)) {
      std::stable_sort(phase.begin(), phase.end(), costlier);
    }
  }

  /// Adds a unit's cells from `phase` on, and returns the phase after its last.
  std::size_t add_cells(const Sequence& s, Index unit, Index side, std::size_t phase) {
    const std::size_t end = phase + 2 * side - 1;
    if (schedule_.phases.size() < end) schedule_.phases.resize(end);
    const Range kv_head{schedule_.units[unit].kv_head, schedule_.units[unit].kv_head + 1};
    for (Index a = 0; a < side; ++a) {
      const Range rows = part_of(s.rows(), kernels_.shape.strip_rows, side, a);
      const Range heads = heads_of(s, kv_head, rows);
      for (Index c = 0; c < side; ++c) {
        const Range keys = part_of(s.keys, tile_keys, side, c);
        // A cell on an edge clears or stores sums, even if it is hidden.
        const bool on_edge = std::min(a, c) == 0 || std::max(a, c) == side - 1;
        if (!on_edge && count_visible_keys(s, heads, s.tokens_of(rows), keys) == 0) continue;
        schedule_.phases[phase + c + (side - 1 - a)].push_back(
            {.units = {unit, unit + 1},
             .is_cell = true,
             .rows = rows,
             .keys = keys,
             .sums_offset = schedule_.shared_bytes,
             .cost = cost(s, kv_head, rows, keys)});
      }
    }
    return end;
  }

  const Problem& problem_;
  const Kernels& kernels_;
  double forward_passes_;  ///< How many cost as much.
  Sharing sharing_;
  Index shared_elements_;
  BackwardSchedule schedule_;
};

}  // namespace

std::size_t wavefront_sum_bytes(const Kernels& kernels, HeadSizes sizes, Index rows, Index keys) {
  return aligned(kernels.key_sum_bytes(sizes, keys)) +
         aligned(kernels.query_sum_bytes(sizes, rows));
}

BackwardSchedule schedule_backward(const Problem& problem, const BackwardArrays& arrays,
                                   const Kernels& kernels, int threads, bool is_tangent) {
  return Planner(problem, arrays, kernels, is_tangent).plan(threads);
}

}  // namespace rapt::cpu
