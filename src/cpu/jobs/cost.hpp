// What both passes' schedules know about work and memory.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "core/problem.hpp"
#include "cpu/kernels.hpp"

namespace rapt::cpu {

/// With pieces this much smaller than a worker's share, workers end close together.
inline constexpr int pieces_per_worker = 8;

/// One token of 128 query heads over one latent head is still decoding.
inline constexpr Index most_split_rows = 128;

inline Index ceil_div(Index n, Index step) { return (n + step - 1) / step; }

/// This is the smallest L2 cache in common use.
inline constexpr Index least_level_two_bytes = Index{512} * 1024;

/// The size of one core's L2 cache, as far as schedules should count on it. It changes no bit of a
/// result.
inline Index level_two_bytes() {
  // Past twice the least, a block gains nothing, and the cache may be shared by several cores.
  constexpr Index least = least_level_two_bytes;
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index bytes = std::clamp<Index>(sysconf(_SC_LEVEL2_CACHE_SIZE), least, 2 * least);
  return bytes;
#else
  return least;
#endif
}

/// How many strips make a block, if each row brings this many numbers. A block's own matrices are
/// read once for each tile, so they must stay in the L2 cache beside it.
inline Index strips_per_block(Index numbers, KernelShape shape, Index cache_bytes) {
  const Index block_bytes = cache_bytes * 5 / 8;
  return std::max<Index>(block_bytes / (numbers * shape.real_bytes * shape.strip_rows), 2);
}

/// Part `n` of `parts` of the numbers below `total`, cut at multiples of `step` as evenly as can
/// be.
inline Range part_of(Index total, Index step, Index parts, Index n) {
  const Index steps = ceil_div(total, step);
  const auto edge = [&](Index part) {
    return std::min((part * (steps / parts) + std::min(part, steps % parts)) * step, total);
  };
  return {edge(n), edge(n + 1)};
}

/// Calls visit(s, placements) for each run of sequences that a schedule cannot tell apart, with the
/// first of them. To look at each of many tiny ones would take about as long as to compute them.
template <class Visit>
void for_each_run_of_alike(const Problem& problem, const Visit& visit) {
  const Index count = problem.batch.placements();
  const bool may_differ =
      problem.batch.ragged() || !problem.masking.starts.empty() || problem.masking.blocks;
  const Index step = may_differ ? 1 : count;
  for (Index first = 0; first < count; first += step) {
    visit(problem.sequence(problem.batch.placement(first)), Range{first, first + step});
  }
}

/// The query heads among some rows of some KV heads. A block mask is asked about these alone, since
/// asking about every head for each piece would take time quadratic in the heads.
inline Range heads_of(const Sequence& s, Range kv_heads, Range rows) {
  const Index group = s.heads.group();
  const Range members = s.tokens_of(rows).size() == 1
                            ? Range{rows.begin % group, (rows.end - 1) % group + 1}
                            : Range{0, group};
  return {kv_heads.begin * group + members.begin, (kv_heads.end - 1) * group + members.end};
}

/// How many of `keys` the band and the block mask may show to these tokens, in any of `heads`.
inline Index count_visible_keys(const Sequence& s, Range heads, Range tokens, Range keys) {
  const Range band = s.keys_in_band(tokens).within(keys);
  tokens = tokens.within({0, s.queries});
  if (s.blocks == nullptr || band.empty() || tokens.empty() || s.heads.query == 0) {
    return band.size();
  }
  return mask::count_keys(*s.blocks, mask_rows(s, heads, tokens),
                          {s.first_key + band.begin, s.first_key + band.end});
}

inline double mean_visible_keys(const Sequence& s, Range kv_heads, Range rows, Range keys) {
  const Range heads = heads_of(s, kv_heads, rows);
  // The middle row speaks for a band. A block mask may be anything, so it is sampled.
  const Index samples = s.blocks == nullptr ? 1 : 4;
  double seen = 0;
  for (Index n = 0; n < samples; ++n) {
    const Index i = (rows.begin + rows.size() * (2 * n + 1) / (2 * samples)) / s.heads.group();
    seen += static_cast<double>(count_visible_keys(s, heads, {i, i + 1}, keys)) /
            static_cast<double>(samples);
  }
  return seen;
}

/// The forward cost of some rows and keys of one of `kv_heads`, in multiply-adds of whole vectors.
/// Copying a key costs about as much as a vector of rows does, and moving a row in and out about as
/// much as 16 keys.
inline double cost_of(const Sequence& s, Range kv_heads, Range rows, Range keys,
                      KernelShape shape) {
  const double seen = mean_visible_keys(s, kv_heads, rows, keys);
  const auto vectors = static_cast<double>(ceil_div(rows.size(), shape.lanes));
  return (vectors + 1) * (seen + 16) * (s.sizes.key + s.sizes.value);
}

/// The backward and the tangent pass each have five products, where the forward pass has two.
inline constexpr double five_products = 2.5;

/// Merging one row of one part, in the units of cost_of. Most of it is waiting for memory.
inline constexpr double merge_cost = 60;

/// Less than about 10 µs of work does not repay waking a thread.
inline int workers_for(double cost, int threads) {
  return static_cast<int>(std::clamp<double>(cost / 40e3, 1, threads));
}

/// Handing work to a thread that is awake, and waiting for it, takes up to 2 µs. This much work,
/// about 4 µs, is the least that repays it.
inline constexpr double least_shared_cost = 32e3;

/// A pass of up to about 25 µs is brief: see Job::is_brief.
inline constexpr double most_brief_cost = 200e3;

/// A job that says when it is brief wakes no thread in vain, so it may take a second one sooner.
inline int workers_for_pass(double cost, int threads) {
  return std::max(workers_for(cost, threads), cost < least_shared_cost ? 1 : std::min(threads, 2));
}

/// Heads are joined until a piece has this much work: about 1 ms, since within a piece each head's
/// memory is fetched while the one before is computed. Pieces are smaller where that would spoil
/// the balance, but not so small that starting them costs more than the balance gains.
inline double joined_cost(double total, int workers) {
  if (workers == 1) return total;
  const double pieces_each = std::clamp(std::floor(total / workers / least_shared_cost), 1.0, 16.0);
  return std::min(total / (workers * pieces_each), 4e6);
}

}  // namespace rapt::cpu
