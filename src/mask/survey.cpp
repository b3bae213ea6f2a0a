// Range analysis judges ever smaller regions, and only single blocks that it cannot decide are
// evaluated. The rows are halved, and each half inherits what is known of the columns, so regions
// stay about square while the rows come out in order.
#include "mask/survey.hpp"

#include <bit>
#include <limits>
#include <memory>

#include "base/float_mode.hpp"
#include "expr/evaluate.hpp"
#include "mask/equalities.hpp"
#include "mask/evaluator.hpp"
#include "mask/line_writer.hpp"
#include "mask/poller.hpp"

namespace rapt::mask {
namespace {

constexpr Content undecided = std::numeric_limits<Content>::max();

/// At a power of two, where the edges of real masks tend to lie.
std::array<Range, 2> halves(Range range) {
  const auto half = std::bit_floor(static_cast<std::uint64_t>(range.size() - 1));
  const Index middle = range.begin + static_cast<Index>(half);
  return {Range{range.begin, middle}, Range{middle, range.end}};
}

/// The part of `keys`, which start at a block, whose blocks cross `diagonals` at these positions.
Range keys_on(Range diagonals, Range positions, Range keys) {
  const Range met =
      Range{positions.begin + diagonals.begin, positions.end - 1 + diagonals.end}.within(keys);
  if (met.empty()) return met;
  return {met.begin - met.begin % block_size, std::min(blocks_in(met.end) * block_size, keys.end)};
}

class Survey {
 public:
  Survey(const expr::Graph& function, const expr::Region& hull, std::size_t cache_bytes,
         Range diagonals)
      : function_(function),
        diagonals_(diagonals),
        extremes_(function),
        evaluator_({function, hull, &extremes_, expr::Faults::tracked}),
        equalities_(evaluator_.form().graph),
        bounds_(evaluator_.form().graph.size()),
        scratch_(new std::byte[evaluator_.scratch_bytes()]),
        cache_(cache_bytes),
        cache_bytes_(cache_bytes) {}

  Index lines() const { return writer_.lines(); }

  void add_plane(Index batch, Index head, const Plane& plane) {
    batch_ = batch;
    head_ = head;
    plane_ = plane;
    writer_.begin_plane(plane);
    const Index whole_rows = plane.extent.positions.size() / block_size;
    keys_ = keys_on(diagonals_, plane.extent.positions, {0, plane.extent.keys});
    equalities_.begin_plane({{batch, batch + 1}, {head, head + 1}, plane.extent.positions, keys_});
    if (plane.columns() == 0) {
      for (Index row = 0; row < plane.rows(); ++row) writer_.add_row({});
    } else if (evaluator_.slides() && whole_rows > 1 && plane.extent.keys >= block_size) {
      add_rows({0, 1});
      for (Index row = 1; row < whole_rows; ++row) add_shifted_row(row);
      add_rows({whole_rows, plane.rows()});
    } else {
      add_rows({0, plane.rows()});
    }
    writer_.end_plane();
  }

  OwnedLines take() && {
    OwnedLines lines = std::move(writer_).take();
    lines.patterns = std::move(cache_).take();
    lines.evaluated_blocks = evaluated_blocks_;
    return lines;
  }

 private:
  void add_rows(Range rows) {
    if (rows.empty()) return;
    // Tables are not even read for the columns that no row meets, as in a step of decoding.
    const Range met{keys_.begin / block_size, blocks_in(keys_.end)};
    std::vector<Run>& line = known_[0];
    line.clear();
    if (met.begin > 0) extend(line, met.begin, hidden_block);
    if (!met.empty()) judge(rows, met, line);
    if (met.end < plane_.columns()) extend(line, plane_.columns(), hidden_block);
    descend(rows, 0);
  }

  /// `known_[depth]` is what has been found of these rows as a whole.
  void descend(Range rows, std::size_t depth) {
    if (rows.size() == 1) {
      poller_.count();
      writer_.add_row(known_[depth]);
      return;
    }
    for (const Range half : halves(rows)) {
      std::vector<Run>& line = known_[depth + 1];
      line.clear();
      Index begin = 0;
      for (const Run& run : known_[depth]) {
        if (run.content == undecided) {
          divide(half, {begin, run.end}, line);
        } else {
          extend(line, run.end, run.content);
        }
        begin = run.end;
      }
      descend(half, depth + 1);
    }
  }

  void divide(Range rows, Range columns, std::vector<Run>& line) {
    if (columns.size() <= rows.size()) {
      judge(rows, columns, line);
    } else {
      for (const Range half : halves(columns)) judge(rows, half, line);
    }
  }

  /// Leaves nothing undecided that is wider than it is high, or that is a single block.
  void judge(Range rows, Range columns, std::vector<Run>& line) {
    poller_.count();
    const auto& [positions, keys] = plane_.extent;
    const expr::Region region{
        {batch_, batch_ + 1},
        {head_, head_ + 1},
        {positions.begin + rows.begin * block_size,
         std::min(positions.begin + rows.end * block_size, positions.end)},
        {columns.begin * block_size, std::min(columns.end * block_size, keys)}};
    if (keys_on(diagonals_, region.queries, region.keys).empty()) {
      extend(line, columns.end, hidden_block);
      return;
    }
    const expr::NormalForm& form = evaluator_.form();
    expr::find_bounds(form.graph, region, &extremes_, bounds_);
    const expr::Bounds& answer = bounds_[form.answer];
    const auto is_decided = [&] {
      return is_settled(expr::Type::boolean, answer) && !form.may_fault(bounds_);
    };
    if (!is_decided()) equalities_.tighten(region, extremes_, bounds_);
    if (is_decided()) {
      extend(line, columns.end, answer.low.integer != 0 ? full_block : hidden_block);
    } else if (columns.size() > rows.size()) {
      divide(rows, columns, line);
    } else if (rows.size() > 1) {
      line.push_back({static_cast<std::uint32_t>(columns.end), undecided});
    } else {
      extend(line, columns.end, evaluate(region));
    }
  }

  /// Evaluates one block, for which `bounds_` has just been found.
  Content evaluate(const expr::Region& region) {
    const Block block{batch_, head_, region.queries, region.keys.begin};
    const auto [seen, faults] = evaluator_.evaluate(block, bounds_, scratch_.get());
    ++evaluated_blocks_;
    const Index rows = region.queries.size();
    const Pattern wanted = pairs_that_matter(region);
    for (Index row = 0; faults != nullptr && row < rows; ++row) {
      if ((faults[row] & wanted[row]) == 0) continue;
      const Index key = block.first_key + std::countr_zero(faults[row] & wanted[row]);
      expr::raise_fault("mask", function_, {batch_, head_, block.positions.begin + row, key});
    }
    Pattern pattern{};
    Word some = 0;
    Word missing = 0;
    for (Index row = 0; row < rows; ++row) {
      pattern[row] = seen[row] & wanted[row];
      some |= pattern[row];
      missing |= pattern[row] ^ wanted[row];
    }
    if (some != 0 && missing != 0) return names_patterns() ? cache_.add(pattern) : unstored_block;
    equalities_.note_waste(bounds_);
    return some == 0 ? hidden_block : full_block;
  }

  /// Gives a word for each position of one block.
  Pattern pairs_that_matter(const expr::Region& block) const {
    Pattern pairs;
    pairs.fill(first_bits(block.keys.size()));
    const Index lead = block.queries.begin - block.keys.begin;
    const Range top{lead + diagonals_.begin, lead + diagonals_.end};
    if (top.begin <= -block_size && top.end >= block_size) return pairs;
    for (Index row = 0; row < block_size; ++row) {
      pairs[row] &= first_bits(top.end + row) & ~first_bits(top.begin + row);
    }
    return pairs;
  }

  /// Where the answer depends on p - j alone, a whole block is the one above and to the left.
  void add_shifted_row(Index row) {
    const Index whole_columns = plane_.extent.keys / block_size;
    std::vector<Run>& line = known_[0];
    line.clear();
    judge({row, row + 1}, {0, 1}, line);
    for (const Run& run : writer_.last_row()) {
      if (line.back().end == whole_columns) break;
      extend(line, std::min<Index>(run.end + 1, whole_columns),
             names_patterns() ? run.content : std::min(run.content, unstored_block));
    }
    if (whole_columns < plane_.columns()) {
      judge({row, row + 1}, {whole_columns, plane_.columns()}, line);
    }
    writer_.add_row(line);
  }

  /// A few patterns that alternate take a run for every block, whereas unstored blocks join up.
  bool names_patterns() const { return writer_.run_bytes() < cache_bytes_; }

  const expr::Graph& function_;
  Range diagonals_;
  expr::TableExtremes extremes_;
  Evaluator evaluator_;
  Equalities equalities_;
  std::vector<expr::Bounds> bounds_;
  std::unique_ptr<std::byte[]> scratch_;
  PatternCache cache_;
  std::size_t cache_bytes_;
  LineWriter writer_;
  /// A line for each time that a 32-bit number of rows can be halved.
  std::array<std::vector<Run>, 33> known_;

  Poller poller_;
  Index evaluated_blocks_ = 0;
  Index batch_ = 0;
  Index head_ = 0;
  Plane plane_{};
  Range keys_{};  ///< The plane's, in the blocks that the diagonals cross.
};

}  // namespace

OwnedLines survey(const expr::Graph& function, const Layout& layout, std::size_t cache_bytes,
                  Range diagonals) {
  expr::Region hull = layout.hull();
  hull.keys = keys_on(diagonals, hull.queries, hull.keys);
  if (hull.queries.empty() || hull.keys.empty() || layout.lines() == 0) {
    OwnedLines nothing;
    nothing.starts.resize(layout.lines() + 1);
    return nothing;
  }
  const FloatMode mode(Subnormals::keep);
  Survey survey(function, hull, cache_bytes, diagonals);
  const Index sequences = layout.tells_sequences_apart() ? layout.batch() : 1;
  const Index heads = layout.varies_with_head() ? layout.heads() : 1;
  for (Index batch = 0; batch < sequences; ++batch) {
    for (Index head = 0; head < heads; ++head) {
      const Plane plane = layout.plane(batch, head);
      const bool is_shared = plane.first_line < survey.lines();
      if (is_shared || plane.lines() == 0) break;
      survey.add_plane(batch, head, plane);
    }
  }
  return std::move(survey).take();
}

}  // namespace rapt::mask
