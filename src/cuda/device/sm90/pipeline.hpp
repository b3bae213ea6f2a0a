// What passes from the producer to the consumers. A block is persistent: its producer claims one
// work item after another, and runs ahead of the consumers by as many steps as there are stages.
#pragma once

#include "cuda/device/layout/work_item.hpp"
#include "cuda/device/score/stage.hpp"
#include "cuda/device/sm90/call.hpp"
#include "cuda/device/sm90/channel.hpp"
#include "cuda/device/sm90/products.hpp"

namespace rapt::gpu {

/// The note that goes with a block's own rows.
struct alignas(16) Item : WorkItem {
  RAPT_INLINE static Item none() { return {{.place = -1, .kv_head = 0, .piece = 0, .chunk = 0}}; }
  RAPT_INLINE bool exists() const { return place >= 0; }
};

/// The note that goes with a step's tiles.
struct alignas(16) Step {
  enum : std::uint32_t { partial_tiles = 3, last_of_sum = 4, last_of_item = 8, blank = 16 };

  int first[2];  ///< Each tile's first column.
  int head;      ///< For a block that owns keys.
  std::uint32_t flags;

  /// This step brings no tiles, and ends its item.
  RAPT_INLINE static Step none() { return {{}, 0, blank}; }
  RAPT_INLINE bool exists() const { return (flags & blank) == 0; }

  RAPT_INLINE bool is_partial(int tile) const { return (flags >> tile & 1) != 0; }
  RAPT_INLINE bool ends_sum() const { return (flags & last_of_sum) != 0; }
  RAPT_INLINE bool ends_item() const { return (flags & last_of_item) != 0; }

  /// Whether some pair may be hidden, so that the loaders scrub what weights multiply.
  RAPT_INLINE bool may_hide() const {
    return ScoreStage::scores_may_hide || (flags & partial_tiles) != 0;
  }
};

/// `own` and `keys` have the channels of a key, and the other two those of a value. A block that
/// owns keys has K and V as its own rows, and visits tiles of Q and dO.
class Pipeline {
  static constexpr bool widens = size_of(variant::key_type) == 1;
  static constexpr Copier of_queries = variant::maps_queries ? Copier::tma : Copier::threads;
  static constexpr Copier of_keys = widens               ? Copier::widening
                                    : variant::maps_keys ? Copier::tma
                                                         : Copier::threads;

  /// Whether a box can hold the rows of a group follows from its size, which is no part of a
  /// variant.
  template <int width>
  using Own = Channel<SharedMatrix<block_rows, width, variant::query_type>, 1,
                      variant::owns_keys ? of_keys : Copier::either>;

  template <int width, Element type>
  using Tiles = Channel<SharedMatrix<step_tiles * tile_columns, width, type>, variant::stages,
                        variant::owns_keys ? of_queries : of_keys>;

 public:
  /// Keys must have the type of the queries. Values widen to float16, which is the cheaper way.
  static constexpr Element value_type = widens ? Element::f16 : variant::query_type;

  Own<variant::key_width> own;
  Own<variant::is_backward ? variant::value_width : 0> own_values;
  Tiles<variant::key_width, variant::query_type> keys;
  Tiles<variant::value_width, value_type> values;

  RAPT_INLINE Pipeline(Arena& arena, const Hopper& hopper)
      : own(arena, hopper.maps_queries),
        own_values(arena, hopper.maps_queries),
        keys(arena),
        values(arena),
        claim_(arena.take_control(16)) {}

  /// Every thread of the block calls this, after it has prepared any other shared memory.
  RAPT_INLINE void start() const {
    if (thread_index() == 0) {
      own.init(variant::warps + adder_warps);
      own_values.init(variant::warps);
      keys.init(variant::warps);
      values.init(variant::warps);
    }
    fence_shared_proxy();
    sync_block();
  }

  /// For the loaders: calls send(n) for each of the `count` items that this block claims.
  template <class Send>
  RAPT_INLINE void claim_items(const HopperCall& both, Index count, const Send& send) {
    std::uint64_t* const counter = both.hopper.claims.counter;
    for (Index n = counter == nullptr ? block_number(both.call) : claim(counter); n < count;
         n = counter == nullptr ? count : claim(counter)) {
      send(n);
    }
    own.reserve(Item::none());
    own.skip();
    commit_copies();
    await_copies<0>();
  }

  /// For the others: calls take(item) for each, which must release `own`.
  template <class Take>
  RAPT_INLINE void take_items(const Take& take) const {
    for (auto item = own.await_note<Item>(); item.exists(); item = own.await_note<Item>())
      take(item);
  }

 private:
  RAPT_INLINE Index claim(std::uint64_t* counter) const {
    if (is_leader()) store_shared(claim_, add_atomically(counter, 1));
    sync_loaders();
    const auto claimed = load_shared<Index>(claim_);
    sync_loaders();
    return claimed;
  }

  Shared claim_;
};

/// Where the nth item to be claimed lies in the grid. Each line of the grid has its longest items
/// first. The lines of a section take turns, so its longest items all come before its short ones,
/// while its keys stay in the L2 cache. A section that is not whole comes first.
RAPT_INLINE Index longest_first(const HopperCall& both, Index n) {
  const Claims& claims = both.hopper.claims;
  const Index each = both.call.grid.slots * both.call.grid.chunks;
  const Index line = n / each;
  const bool is_whole = line >= claims.odd_lines;
  const Index lines = is_whole ? claims.section : claims.odd_lines;
  const Index first = is_whole ? line - (line - claims.odd_lines) % lines : 0;
  const Index within = n - first * each;
  return (first + within % lines) * each + within / lines;
}

/// The spans of a block's own rows.
RAPT_INLINE auto boxes_of(Range own) {
  return [own](int n) { return Span{own.begin + n * box_rows, own.end}; };
}

template <class Rows>
RAPT_INLINE Source<Rows> source_of(const Sequence& s, const Rows& rows, const TensorMap& map) {
  return {s, rows, map, s.kv_head, s.key_slot};
}

template <Element type>
RAPT_INLINE Source<GroupRows<type>> source_of(const Sequence& s, const GroupRows<type>& rows,
                                              const TensorMap& map) {
  return {s, rows, map, s.first_head(), s.query_slot};
}

}  // namespace rapt::gpu
