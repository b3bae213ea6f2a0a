#include "rapt/block_mask.hpp"

#include "base/allocation.hpp"
#include "base/memory.hpp"
#include "base/text.hpp"
#include "mask/kinds.hpp"
#include "mask/poller.hpp"
#include "mask/saved_form.hpp"
#include "mask/snapshot.hpp"
#include "mask/survey.hpp"

namespace rapt {
namespace {

constexpr Index max_kinds = Index{1} << 33;
constexpr int max_cells = 1024;

void check_at_least(std::string_view name, Index value, Index least) {
  if (value < least) fail(name, " is ", value, ", but must be at least ", least, ".");
}

std::shared_ptr<const mask::SavedForm> build(const Function& function, Index q_len, Index kv_len,
                                             const BlockMaskOptions& options) {
  check_at_least("q_len", q_len, 0);
  check_at_least("kv_len", kv_len, 0);
  check_at_least("batch", options.batch, 0);
  check_at_least("heads", options.heads, 0);
  const expr::Graph& graph = function.graph();
  mask::check_is_mask(graph);
  for (const TensorView& table : graph.tables()) {
    // A table that is too large to copy is refused before the survey has read it all.
    [[maybe_unused]] const mask::Snapshot size(table);
    if (table.device.kind == DeviceKind::cpu) continue;
    fail("a table of the mask is on ", table.device,
         "; expected cpu, where block masks are built. A call on a GPU also takes the function.");
  }
  const mask::Extent extent{{0, q_len}, kv_len};
  const mask::Layout layout(graph.result().uses, options.batch, options.heads, {&extent, 1});
  const mask::OwnedLines lines = mask::survey(graph, layout, mask::default_cache_bytes);
  return std::make_shared<const mask::SavedForm>(mask::save(function, layout, lines.view()));
}

/// Repeats the kinds from `first` on, until there are `size` in all.
void repeat_from(Index first, Index size, std::vector<BlockKind>& kinds) {
  const Index period = std::ssize(kinds) - first;
  mask::Poller poller;
  for (Index done = std::ssize(kinds); done < size; done = std::ssize(kinds)) {
    const Index from = first + (done - first) % period;
    const Index count = std::min({done - from, size - done, Index{1} << 20});
    poller.count(count / 1024);
    kinds.resize(done + count);
    std::copy_n(kinds.begin() + from, count, kinds.begin() + done);
  }
}

}  // namespace

BlockMask::BlockMask(std::shared_ptr<const mask::SavedForm> form) noexcept
    : form_(std::move(form)), grid_(form_, &form_->grid()) {}

BlockMask::BlockMask(const Function& function, Index q_len, Index kv_len,
                     const BlockMaskOptions& options)
    : BlockMask(reporting_allocation("for the block mask",
                                     [&] { return build(function, q_len, kv_len, options); })) {}

BlockMask BlockMask::load(std::span<const std::byte> bytes) {
  return reporting_allocation("for a copy of the block mask", [&] {
    std::vector<std::byte> copy(bytes.begin(), bytes.end());
    mask::check_intact(copy);
    return BlockMask(std::make_shared<const mask::SavedForm>(std::move(copy)));
  });
}

BlockMask BlockMask::view(std::span<const std::byte> bytes) {
  return reporting_allocation("for the block mask", [&] {
    return BlockMask(std::make_shared<const mask::SavedForm>(bytes));
  });
}

BlockMask BlockMask::on_device(Device device, const void* copy) const try {
  if (device.kind == DeviceKind::cpu) fail("a block mask's copy is on cpu; expected a GPU");
  check_memory("a block mask's copy", {copy, DType::u64, {std::ssize(bytes()) / 8}, {1}, device},
               device);
  BlockMask moved = *this;
  moved.device_ = device;
  moved.copy_ = static_cast<const std::byte*>(copy);
  return moved;
} catch (const std::bad_alloc&) {
  fail_for_memory("for the block mask");
}

std::span<const std::byte> BlockMask::bytes() const noexcept {
  return form_ ? form_->bytes() : std::span<const std::byte>();
}

const Function& BlockMask::function() const noexcept { return form_->function(); }

Index BlockMask::q_len() const noexcept { return grid_->layout().plane(0, 0).extent.positions.end; }
Index BlockMask::kv_len() const noexcept { return grid_->layout().plane(0, 0).extent.keys; }
Index BlockMask::batch() const noexcept { return grid_->layout().batch(); }
Index BlockMask::heads() const noexcept { return grid_->layout().heads(); }

std::vector<BlockKind> BlockMask::blocks(Index queries, Index keys) const try {
  check_at_least("a block's number of queries", queries, 1);
  check_at_least("a block's number of keys", keys, 1);
  const Dims shape{batch(), heads(), mask::blocks_in(q_len(), queries),
                   mask::blocks_in(kv_len(), keys)};
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return {};
  Index count = 1;
  for (const Index size : shape) {
    if (size > max_kinds / count) {
      fail("blocks of ", queries, " x ", keys, " would make an array of shape ", shape,
           ", which has more than ", max_kinds, " elements. Ask for larger blocks.");
    }
    count *= size;
  }
  // The array grows as it is found, since even clearing a large one takes seconds.
  std::vector<BlockKind> kinds;
  kinds.reserve(count);
  const mask::Layout& layout = grid_->layout();
  const Index per_sequence = count / batch();
  mask::Poller poller;
  for (Index b = 0; b < (layout.varies_with_batch() ? batch() : 1); ++b) {
    for (Index h = 0; h < (layout.varies_with_head() ? heads() : 1); ++h) {
      poller.count(8);
      mask::find_kinds(*grid_, b, h, queries, keys, kinds);
    }
    repeat_from(b * per_sequence, (b + 1) * per_sequence, kinds);
  }
  repeat_from(0, count, kinds);
  return kinds;
} catch (const std::bad_alloc&) {
  fail_for_memory("for the array of blocks");
}

std::string BlockMask::picture(Index sequence, Index head, int cells) const try {
  if (sequence < 0 || sequence >= batch() || head < 0 || head >= heads()) {
    fail("there is no sequence ", sequence, " and head ", head, " in a mask of ", batch(),
         " sequences and ", heads(), " heads.");
  }
  if (cells < 1 || cells > max_cells) {
    fail("cells is ", cells, ", but must be from 1 to ", max_cells, ".");
  }
  return mask::draw(*grid_, sequence, head, cells);
} catch (const std::bad_alloc&) {
  fail_for_memory("for the picture");
}

}  // namespace rapt
