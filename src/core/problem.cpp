#include "core/problem.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "mask/lookup.hpp"

namespace rapt {
namespace {

Index longest(const std::vector<Index>& offsets) {
  Index most = 0;
  for (std::size_t b = 1; b < offsets.size(); ++b) {
    most = std::max(most, offsets[b] - offsets[b - 1]);
  }
  return most;
}

void find_rows(const Operand& stored, const Batch& batch, const Placement& placement,
               PagedSlice& keys) {
  const bool paged = batch.cached && batch.cached->paged();
  static_cast<Slice&>(keys) =
      stored.slice(batch.shape, paged ? 0 : placement.entry, placement.keys.begin);
  if (paged && !placement.keys.empty()) {
    keys.pages = batch.cached->pages.data() + batch.cached->first_pages[placement.entry];
    keys.page_size = stored.size(stored.axes.row);
    keys.page_stride = stored.stride(0);
  }
}

void find_keys(const Operand& stored, const std::vector<double>& scales,
               const Operand& token_scales, const Batch& batch, const Placement& placement,
               KeySlice& keys) {
  // A cache has a batch axis even where packed queries have no sequence.
  if (batch.cached && placement.padding) return;
  find_rows(stored, batch, placement, keys);
  if (token_scales) find_rows(token_scales, batch, placement, keys.token_scales);
  if (!scales.empty()) {
    keys.scale = {reinterpret_cast<const std::byte*>(scales.data()), DType::f64, sizeof(double), 0,
                  0};
  }
}

}  // namespace

Index Batch::entries() const {
  return std::accumulate(shape.begin(), shape.end(), Index{1}, std::multiplies{});
}

Index Batch::longest_query() const {
  return query_offsets.empty() ? query_tokens : longest(query_offsets);
}
Index Batch::longest_key() const { return key_offsets.empty() ? key_tokens : longest(key_offsets); }

Placement Batch::placement(Index index) const {
  const Index sequences = packed() ? std::ssize(query_offsets) - 1 : index + 1;
  const bool padding = index >= sequences;
  const auto tokens = [&](const std::vector<Index>& offsets, Index count) -> Range {
    if (offsets.empty()) return {0, count};
    if (!padding) return {offsets[index], offsets[index + 1]};
    return index == sequences ? Range{0, offsets.front()} : Range{offsets.back(), count};
  };
  return {padding ? 0 : index, tokens(query_offsets, query_tokens),
          cached ? Range{0, padding ? 0 : cached->lengths[index]} : tokens(key_offsets, key_tokens),
          padding};
}

Index Masking::first_position(const Placement& placement) const {
  if (!starts.empty()) return starts[placement.entry];
  return common_start.value_or(placement.keys.size() - placement.queries.size());
}

std::span<const TensorView> Scoring::tables() const {
  return score_mod ? score_mod->graph.tables() : std::span<const TensorView>();
}

Dims Problem::out_shape() const {
  Dims shape = q.tensor.shape;
  shape[q.axes.column] = sizes.value;
  return shape;
}

Dims Problem::lse_shape() const {
  Dims shape = batch.packed() ? Dims{} : batch.shape;
  shape.push_back(heads.query);
  shape.push_back(batch.query_tokens);
  return shape;
}

Dims Problem::statistics_shape() const {
  Dims shape = lse_shape();
  shape.push_back(2);
  return shape;
}

Sequence Problem::sequence(const Placement& placement) const {
  const Index b = placement.entry;
  Sequence s{};
  s.heads = heads;
  s.sizes = sizes;
  s.queries = placement.queries.size();
  s.keys = placement.keys.size();
  s.q = q.slice(batch.shape, b, placement.queries.begin);
  find_keys(k, k_scales, k_token_scales, batch, placement, s.k);
  find_keys(v, v_scales, v_token_scales, batch, placement, s.v);
  if (placement.padding) {
    s.band = {.left = -Band::open, .right = -Band::open};
    return s;
  }

  s.number = b;
  s.dropout = dropout;
  s.first_position = masking.first_position(placement);
  s.first_key = first_key.value_or(0);
  s.lacks_keys = first_key.has_value();
  s.band = masking.band;
  for_each_array_option(*this, [&](const ArrayOption& option, const Operand& array) {
    if (array) s.*option.slice = array.slice(batch.shape, b);
  });
  if (placement.has_pairs()) s.blocks = masking.blocks.get();
  s.scale = scoring.scale;
  s.softcap = scoring.softcap;
  for (const Operand& bias : scoring.biases) s.biases[s.bias_count++] = bias.slice(batch.shape, b);
  s.score_mod = scoring.score_mod.get();
  return s;
}

bool Problem::may_see_keys() const {
  if (q.tensor.empty() || k.tensor.empty()) return false;
  if (device_metadata && (batch.ragged() || device_metadata->starts)) return true;
  for (Index b = 0; b < batch.entries(); ++b) {
    const Sequence s = sequence(batch.placement(b));
    const Range band = s.keys_in_band({0, s.queries});
    if (s.queries == 0 || band.empty()) continue;
    if (s.blocks == nullptr) return true;
    const mask::Rows rows{b, {0, heads.query}, {s.first_position, s.first_position + s.queries}};
    const Range keys{s.first_key + band.begin, s.first_key + band.end};
    if (mask::count_keys(*s.blocks, rows, keys) > 0) return true;
  }
  return false;
}

void Problem::raise_fault() const {
  if (scoring.score_mod) scoring.score_mod->raise_fault();
}

void Problem::forget_fault() const noexcept {
  if (scoring.score_mod) scoring.score_mod->take_fault();
}

SequenceOutputs Outputs::sequence(const Batch& batch, const Placement& placement) const {
  const auto rows = [&](const MutableOperand& operand) {
    return operand.slice(batch.shape, placement.entry, placement.queries.begin);
  };
  return {.out = rows(out), .lse = rows(lse), .statistics = rows(statistics)};
}

}  // namespace rapt
