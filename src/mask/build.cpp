#include "mask/build.hpp"

#include "base/allocation.hpp"
#include "base/text.hpp"
#include "mask/grid.hpp"
#include "mask/snapshot.hpp"
#include "mask/survey.hpp"

namespace rapt::mask {
namespace {

/// A grid, and what it refers to.
class Built {
 public:
  Built(const expr::Graph& function, Layout layout, std::size_t cache_bytes, Range diagonals)
      : lines_(survey(function, layout, cache_bytes, diagonals)),
        grid_(std::move(layout), lines_.view(),
              lines_.some_unstored ? with_copied_tables(function) : expr::Graph()) {}

  const Grid& grid() const { return grid_; }

 private:
  expr::Graph with_copied_tables(expr::Graph function) {
    for (TensorView& table : function.tables()) {
      const Snapshot snapshot(table);
      std::byte* copy = tables_.emplace_back(snapshot.bytes()).data();
      snapshot.copy(table, copy);
      table = snapshot.view(copy);
    }
    return function;
  }

  OwnedLines lines_;
  std::vector<std::vector<std::byte>> tables_;  ///< None is copied if the lines hold every answer.
  Grid grid_;
};

std::string describe(const Extent& extent) {
  return text("positions [", extent.positions.begin, ", ", extent.positions.end, ") and keys [0, ",
              extent.keys, ")");
}

}  // namespace

std::shared_ptr<const Grid> build(const expr::Graph& function, Index batch, Index heads,
                                  std::span<const Extent> extents, std::size_t cache_bytes,
                                  Range diagonals) try {
  check_is_mask(function);
  const auto built = std::make_shared<const Built>(
      function, Layout(function.result().uses, batch, heads, extents), cache_bytes, diagonals);
  return {built, &built->grid()};
} catch (const std::bad_alloc&) {
  fail_for_memory("for the blocks of mask");
}

void check_is_mask(const expr::Graph& function) {
  if ((function.result().uses & expr::uses_score) != 0) {
    fail<ArgumentTypeError>(
        "mask uses the score; expected a function of (b, h, p, j). To hide a key by its score, "
        "return -inf from score_mod.");
  }
  if (function.result().type != expr::Type::boolean) {
    fail<ArgumentTypeError>("mask returns ", expr::dtype_of(function.result().type),
                            "; expected bool, true where a key is visible");
  }
}

void check_covers(const Grid& grid, Index batch, Index heads, std::span<const Extent> extents) {
  const Layout& layout = grid.layout();
  if (layout.tells_sequences_apart() && batch > layout.batch()) {
    fail("mask depends on b and was built for a batch of ", layout.batch(),
         ", but the call has a batch of ", batch, ". Build it with batch=", batch, ".");
  }
  if (layout.varies_with_head() && heads > layout.heads()) {
    fail("mask depends on h and was built for ", layout.heads(), " heads, but the call has ", heads,
         " query heads. Build it with heads=", heads, ".");
  }
  const Index sequences = extents.size() == 1 && layout.has_one_extent() ? 1 : batch;
  for (Index sequence = 0; sequence < std::min(sequences, batch); ++sequence) {
    const Extent& wanted = extents[extents.size() == 1 ? 0 : sequence];
    if (wanted.positions.empty()) continue;
    const Extent covered = layout.plane(sequence, 0).extent;
    if (wanted.positions.begin >= covered.positions.begin &&
        wanted.positions.end <= covered.positions.end && wanted.keys <= covered.keys) {
      continue;
    }
    fail("mask covers ", describe(covered), ", but ",
         extents.size() == 1 ? "the call" : text("sequence ", sequence), " has ", describe(wanted),
         ". A query's position is its index plus q_start, which by default is the number of keys "
         "less the number of queries. ",
         wanted.positions.begin < 0
             ? "Pass q_start=0, or pass the mask function itself, which takes any position."
             : text("Build the mask with at least q_len=", wanted.positions.end,
                    " and kv_len=", wanted.keys, "."));
  }
}

}  // namespace rapt::mask
