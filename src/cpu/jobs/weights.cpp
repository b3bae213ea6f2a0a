// Weights take two passes over the scores: one finds each row's maximum and sum, and the other
// stores the weights, or sums them over the rows.
#include <algorithm>
#include <numeric>

#include "base/element.hpp"
#include "base/float_mode.hpp"
#include "cpu/function/programs.hpp"
#include "cpu/jobs/cost.hpp"
#include "cpu/jobs/jobs.hpp"

namespace rapt::cpu {
namespace {

/// Chosen numbers in rising order, and the place in `out` of each.
struct SortedChoice {
  std::vector<Index> numbers;
  std::vector<Index> places;

  explicit SortedChoice(const std::vector<Index>& chosen = {})
      : numbers(chosen), places(chosen.size()) {
    std::iota(places.begin(), places.end(), 0);
    std::ranges::stable_sort(places, {}, [&](Index place) { return chosen[place]; });
    std::ranges::sort(numbers);
  }

  /// The stretches of the list whose numbers have one quotient by `size`.
  std::vector<Range> runs_of(Index size) const {
    std::vector<Range> runs;
    for (Index n = 0; n < std::ssize(numbers); ++n) {
      if (n == 0 || numbers[n] / size != numbers[n - 1] / size) runs.push_back({n, n});
      ++runs.back().end;
    }
    return runs;
  }

  bool is_consecutive() const {
    return std::ranges::adjacent_find(numbers, [](Index a, Index b) { return b != a + 1; }) ==
           numbers.end();
  }
};

/// Rows of one KV head that share each tile of K. Every sequence has the same ones.
struct RowSet {
  Index kv_head;
  Index rows;
  RowList chosen{};
  RowList places{};
};

class WeightsJob final : public Job {
 public:
  /// Without `chosen`, `out` gets the keys' totals.
  WeightsJob(const Kernels& kernels, const Problem& problem, const MutableOperand& out,
             const ChosenWeights* chosen, int threads)
      : kernels_(kernels),
        problem_(problem),
        out_(out),
        sums_keys_(chosen == nullptr),
        tokens_(sums_keys_ ? SortedChoice() : SortedChoice(chosen->rows)),
        heads_(sums_keys_ ? SortedChoice() : SortedChoice(chosen->heads)),
        programs_(problem, kernels.shape, row_order()) {
    if (out.tensor.empty()) return;
    list_row_sets();
    cut(threads);
  }

  int workers() const override { return workers_; }

  /// Each worker's scratch memory and key sums, and then the statistics.
  std::size_t workspace_bytes() const override {
    return workers_ * worker_bytes() + (is_fused_ ? workers_ : units_) * statistics_bytes_;
  }

  int phases() const override { return is_fused_ ? 1 : 2; }
  Index pieces(int phase) const override { return units_ * (is_fused_ ? 1 : parts(phase)); }

  void run_piece(int phase, Index piece, int worker, std::byte* workspace) const noexcept override {
    const FloatMode mode(Subnormals::flush);
    const Index unit = is_fused_ ? piece : piece / parts(phase);
    const Index entry = unit / std::ssize(sets_);
    const Work work{.s = problem_.sequence(problem_.batch.placement(entry)),
                    .set = sets_[unit % std::ssize(sets_)],
                    .out = out_.slice(problem_.batch.shape, entry),
                    .scratch = workspace + worker * worker_bytes(),
                    .statistics = workspace + workers_ * worker_bytes() +
                                  (is_fused_ ? worker : unit) * statistics_bytes_};
    if (!is_fused_) {
      run_part(work, phase, piece % parts(phase));
      return;
    }
    for (const int pass : {0, 1}) {
      for (Index part = 0; part < parts(pass); ++part) run_part(work, pass, part);
    }
  }

 private:
  /// A unit, which is one row set of one sequence, and the memory that it uses.
  struct Work {
    Sequence s;
    const RowSet& set;
    MutableSlice out;
    std::byte* scratch;
    std::byte* statistics;
  };

  RowOrder row_order() const {
    const bool is_regular = tokens_.is_consecutive() && heads_.is_consecutive() &&
                            std::ssize(heads_.numbers) == problem_.heads.query;
    return sums_keys_ || is_regular ? RowOrder::regular : RowOrder::scattered;
  }

  void list_row_sets() {
    const Index group = problem_.heads.group();
    if (sums_keys_) {
      const Index rows = problem_.heads.query == 0 ? 0 : problem_.batch.query_tokens * group;
      for (Index head = 0; head < problem_.heads.kv; ++head) sets_.push_back({head, rows});
      return;
    }
    // ALiBi counts from a strip's first token in Real, which is exact only this far.
    const std::vector<Range> stretches = tokens_.runs_of(Index{1} << 23);
    for (const Range heads : heads_.runs_of(group)) {
      for (const Range tokens : stretches) {
        sets_.push_back(
            {.kv_head = heads_.numbers[heads.begin] / group,
             .rows = tokens.size() * heads.size(),
             .chosen = {&tokens_.numbers[tokens.begin], &heads_.numbers[heads.begin], heads.size()},
             .places = {&tokens_.places[tokens.begin], &heads_.places[heads.begin], heads.size()}});
      }
    }
  }

  /// Only the splits bear on the order of a sum, and the threads have no say in them.
  void cut(int threads) {
    const KernelShape shape = kernels_.shape;
    const Index keys = problem_.batch.key_tokens;
    const Index channels = problem_.sizes.key;
    const Index rows = std::ranges::max(sets_, {}, &RowSet::rows).rows;
    const Index strips = std::max<Index>(ceil_div(rows, shape.strip_rows), 1);
    units_ = problem_.batch.entries() * std::ssize(sets_);
    // Every part of the second pass joins all the splits, so there may not be many.
    splits_ = rows > most_split_rows ? 1 : std::min<Index>(ceil_div(keys, 1024), 64);

    const double cost = 2 * static_cast<double>(units_) * static_cast<double>(keys + 16) *
                        static_cast<double>((ceil_div(rows, shape.lanes) + 1) * channels);
    workers_ = workers_for(cost, threads);
    const Index wanted = workers_ == 1 ? 1 : ceil_div(Index{pieces_per_worker} * workers_, units_);
    is_fused_ = wanted == 1;

    // Each row of a block that stores its weights writes to a page of its own.
    Index block_strips = strips_per_block(2 * channels, shape, level_two_bytes());
    if (!sums_keys_) block_strips = std::min<Index>(block_strips, 8);
    blocks_ = std::clamp(ceil_div(wanted, splits_), ceil_div(strips, block_strips), strips);
    // Each run of keys loads the queries again.
    key_runs_ = std::min(wanted, ceil_div(keys, Index{2} * tile_keys));

    const Index block_rows = ceil_div(strips, blocks_) * shape.strip_rows;
    scratch_bytes_ =
        aligned(kernels_.weights_scratch_bytes(problem_.sizes, programs_.functions(), block_rows));
    if (sums_keys_) sum_bytes_ = aligned(keys_of(key_runs_, 0).size() * sizeof(double));
    statistics_bytes_ = aligned(strips * splits_ * 2 * shape.strip_rows * shape.real_bytes);
  }

  std::size_t worker_bytes() const { return scratch_bytes_ + sum_bytes_; }
  Index parts(int pass) const { return pass == 1 && sums_keys_ ? key_runs_ : blocks_ * splits_; }

  Range keys_of(Index runs, Index n) const {
    return part_of(problem_.batch.key_tokens, tile_keys, runs, n);
  }

  Range rows_of(const RowSet& set, Index block) const {
    return part_of(set.rows, kernels_.shape.strip_rows, blocks_, block);
  }

  void run_part(const Work& work, int pass, Index part) const {
    WeightsTask task{.goal = pass == 0 ? WeightsGoal::statistics : WeightsGoal::weights,
                     .kv_head = work.set.kv_head,
                     .all_rows = work.set.rows,
                     .chosen = work.set.chosen,
                     .statistics = work.statistics,
                     .splits = splits_,
                     .split = part % splits_,
                     .keys = keys_of(splits_, part % splits_),
                     .out = work.out,
                     .places = work.set.places,
                     .key_sums = reinterpret_cast<double*>(work.scratch + scratch_bytes_)};
    if (pass == 1 && sums_keys_) {
      task.goal = WeightsGoal::key_sums;
      task.keys = keys_of(key_runs_, part);
      sum_keys(work, task);
      return;
    }
    // Under a causal mask the last rows take longest, so they go first.
    const Range rows = rows_of(work.set, blocks_ - 1 - part / splits_);
    Sequence s = work.s;
    if (task.split > 0) s.sinks = {};
    if (!rows.empty()) kernels_.weights(s, programs_.functions(), task, rows, work.scratch);
  }

  void sum_keys(const Work& work, const WeightsTask& task) const {
    std::fill_n(task.key_sums, task.keys.size(), 0);
    for (Index block = 0; block < blocks_; ++block) {
      const Range rows = rows_of(work.set, block);
      if (rows.empty() || work.s.keys_in_band(work.s.tokens_of(rows)).within(task.keys).empty()) {
        continue;
      }
      kernels_.weights(work.s, programs_.functions(), task, rows, work.scratch);
    }
    for (Index n = 0; n < task.keys.size(); ++n) {
      write_float(work.out.at(task.kv_head, task.keys.begin + n), work.out.dtype, task.key_sums[n]);
    }
  }

  const Kernels& kernels_;
  const Problem& problem_;
  const MutableOperand& out_;
  bool sums_keys_;
  SortedChoice tokens_;
  SortedChoice heads_;
  Programs programs_;
  std::vector<RowSet> sets_;

  Index units_ = 0;
  int workers_ = 1;
  /// With units enough, a worker takes one through both passes while its K is in the cache.
  bool is_fused_ = true;
  Index blocks_ = 1;
  Index splits_ = 1;
  Index key_runs_ = 1;
  std::size_t scratch_bytes_ = 0;
  std::size_t sum_bytes_ = 0;
  std::size_t statistics_bytes_ = 0;  ///< Of one unit.
};

}  // namespace

std::unique_ptr<Job> plan_weights(const Kernels& kernels, const Problem& problem,
                                  const ChosenWeights& chosen, int threads) {
  return std::make_unique<WeightsJob>(kernels, problem, chosen.out, &chosen, threads);
}

std::unique_ptr<Job> plan_key_weights(const Kernels& kernels, const Problem& problem,
                                      const KeyWeights& totals, int threads) {
  return std::make_unique<WeightsJob>(kernels, problem, totals.out, nullptr, threads);
}

}  // namespace rapt::cpu
