#include "core/validate_functions.hpp"

#include <algorithm>
#include <vector>

#include "core/argument.hpp"
#include "mask/build.hpp"

namespace rapt {
namespace {

void check_tables(std::string_view name, const Function& function, Device device) {
  int number = 0;
  for (const TensorView& table : function.tables()) {
    check_memory_or_number(text("table ", number++, " of ", name), table, device);
  }
}

/// One for all the sequences, or one each, or none if no query meets a key. A sequence without
/// pairs asks nothing of a mask, wherever it lies.
std::vector<mask::Extent> extents_of(const Problem& problem) {
  const Batch& batch = problem.batch;
  if (problem.q.tensor.empty() || problem.k.tensor.empty()) return {};
  // An empty extent asks only for the sequences and heads. The kernels check the rest.
  if (problem.device_metadata && (batch.ragged() || problem.device_metadata->starts))
    return {mask::Extent{}};
  const bool are_alike = !batch.ragged() && problem.masking.starts.empty();
  std::vector<mask::Extent> extents(are_alike ? 1 : batch.entries());
  for (Index b = 0; b < std::ssize(extents); ++b) {
    const Placement placement = batch.placement(b);
    if (!placement.has_pairs()) continue;
    const Index first = problem.masking.first_position(placement);
    extents[b] = {{first, first + placement.queries.size()},
                  problem.first_key.value_or(0) + placement.keys.size()};
  }
  if (std::ranges::all_of(extents, [](const mask::Extent& each) { return each.keys == 0; })) {
    return {};
  }
  return extents;
}

}  // namespace

void check_mask_function(const Function& function, const Problem& problem) {
  mask::check_is_mask(function.graph());
  check_tables("mask", function, problem.device());
}

std::shared_ptr<const mask::Grid> build_blocks(const expr::Graph& function,
                                               const Problem& problem) {
  const std::vector<mask::Extent> extents = extents_of(problem);
  if (extents.empty()) return {};
  const Band band = problem.masking.band;
  return mask::build(function, problem.batch.entries(), problem.heads.query, extents,
                     mask::default_cache_bytes, {-band.left, band.right + 1});
}

std::shared_ptr<const mask::Grid> describe_blocks(const BlockMask& blocks, const Problem& problem) {
  if (problem.device_metadata && blocks.device() != problem.device()) {
    fail("mask is on ", blocks.device(), ", but q is on ", problem.device(),
         "; expected one device. Copy its bytes there, and pass mask.on_device(device, copy).");
  }
  const std::vector<mask::Extent> extents = extents_of(problem);
  if (extents.empty()) return {};
  if (problem.device_metadata) problem.device_metadata->block_mask = blocks;
  mask::check_covers(*blocks.grid(), problem.batch.entries(), problem.heads.query, extents);
  return blocks.grid();
}

std::shared_ptr<ScoreMod> describe_score_mod(const Function& function, const Problem& problem) {
  if (function.graph().result().type == expr::Type::boolean) {
    fail<ArgumentTypeError>(
        "score_mod returns bool; expected a number. Pass a function that hides keys as mask.");
  }
  check_tables("score_mod", function, problem.device());
  auto score_mod = std::make_shared<ScoreMod>();
  score_mod->graph = expr::for_scores_of(expr::type_of(problem.sum_type()), function.graph());
  return score_mod;
}

}  // namespace rapt
