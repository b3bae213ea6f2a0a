// The running sums of the gradients. dK and dV sum over rows, so their channels lie across the
// lanes. dQ sums over keys, so there a strip's rows do.
#pragma once

#include "cpu/kernel/loops/long_sums.hpp"
#include "cpu/kernel/loops/strip.hpp"
#include "cpu/kernel/products/register_tile.hpp"
#include "cpu/kernel/score/key_set.hpp"
#include "cpu/kernel/simd/prefetch.hpp"

namespace rapt::cpu::RAPT_ISA {

/// Cuts a row's vectors into chunks that fit a register tile. They are as even as can be, since a
/// tile one vector wide loads more than it multiplies.
struct Chunks {
  int vectors;
  int count;

  explicit Chunks(int channels)
      : vectors(ceil_div(channels, lanes)), count(ceil_div(vectors, register_vectors)) {}

  int first(int chunk) const { return chunk * vectors / count; }
  int width(int chunk) const { return first(chunk + 1) - first(chunk); }
};

/// Hands put(chunk, row, v, channels) each vector of the strip's rows of an array.
template <class Put>
void read_rows(const Strip& strip, const Slice& from, int channels, const Put put) {
  with_access(from, [&, chunks = Chunks(channels)](const auto access) {
    for (int chunk = 0; chunk < chunks.count; ++chunk) {
      const int first = chunks.first(chunk) * lanes;
      const int count = min(chunks.width(chunk) * lanes, channels - first);
      for (int r = 0; r < strip.rows; ++r) {
        const std::byte* row = from.at(strip.head[r], strip.token[r], first);
        for (int c = 0; c < count; c += lanes) {
          put(chunk, r, c / lanes,
              access.load(row + c * access.column_stride, min(lanes, count - c)));
        }
      }
    }
  });
}

/// The sums of one tile's keys.
struct TileSums {
  Vec* first;
  Chunks chunks;

  /// A function that adds to vector `v` of a key's chunk, unless the key lies outside `run`.
  auto adder(int chunk, KeyRun run) const {
    return [to = first + chunks.first(chunk), stride = Index{chunks.vectors}, run](int key, int v,
                                                                                   Vec term) {
      if (key >= run.begin && key < run.end) to[key * stride + v] += term;
    };
  }
};

/// The running sums of dK or dV for all the keys of one KV head. They outlive a cell, and are
/// parked in the gradient's own array.
class KeyGradients {
 public:
  KeyGradients(Arena& arena, const MutableSlice& target, Index keys, int channels)
      : target_(target),
        channels_(channels),
        chunks_(channels),
        sums_(arena, keys, chunks_.vectors),
        tallies_(arena, ceil_div(keys, tile_keys), 1) {}

  bool wanted() const { return static_cast<bool>(target_); }

  void clear(Range keys) const {
    if (!wanted()) return;
    sums_.cleared(keys.begin, keys.size());
    tallies_.cleared(keys.begin / tile_keys, ceil_div(keys.size(), tile_keys));
  }

  /// The sums of a tile, for one strip to be added to.
  TileSums for_term(const KeyTile& tile) const {
    tally_of(tile.first).count(gradient_terms_per_parking, [&] {
      settle(tile.kv_head, tile.keys(), false);
    });
    return {sums_[tile.first], chunks_};
  }

  void expect_sums(Prefetcher& ahead, Range keys) const {
    const Index row_bytes = sums_.length() * Index{sizeof(Vec)};
    const Slice sums{reinterpret_cast<const std::byte*>(sums_[0]), {}, 0, row_bytes, sizeof(Real)};
    if (wanted()) ahead.add(sums, 0, keys, channels_);
  }

  void expect_store(Prefetcher& ahead, Index kv_head, Range keys) const {
    if (wanted()) ahead.add(target_, kv_head, keys, channels_);
  }

  [[gnu::noinline]] void store(Index kv_head, Range keys) const {
    if (!wanted()) return;
    for (Index first = keys.begin; first < keys.end; first += tile_keys) {
      const Range tile{first, min(first + tile_keys, keys.end)};
      if (tally_of(first).has_parked) settle(kv_head, tile, true);
    }
    with_access(target_, [=, *this](const auto access) {
      for (Index key = keys.begin; key < keys.end; ++key) {
        for (int c = 0; c < channels_; c += lanes) {
          access.store(target_.at(kv_head, key, c), sums_[key][c / lanes],
                       min(lanes, channels_ - c));
        }
      }
    });
  }

 private:
  Tally& tally_of(Index key) const { return *tallies_[key / tile_keys]; }

  /// Parks a tile's sums, or at the last takes their parked parts back.
  [[gnu::noinline]] void settle(Index kv_head, Range keys, bool is_last) const {
    const bool has_parked = tally_of(keys.begin).has_parked;
    with_access(target_, [=, *this]<class Access>(const Access access) {
      for (Index key = keys.begin; key < keys.end; ++key) {
        for (int c = 0; c < channels_; c += lanes) {
          std::byte* const at = target_.at(kv_head, key, c);
          const int width = min(lanes, channels_ - c);
          const Vec parked = has_parked ? access.load(at, width) : Vec{};
          Vec& recent = sums_[key][c / lanes];
          if (is_last) {
            recent += parked;
          } else {
            access.store(at, park(parked, recent, Access::rounded), width);
          }
        }
      }
    });
  }

  MutableSlice target_;
  int channels_;
  Chunks chunks_;
  Table<Vec> sums_;
  Table<Tally> tallies_;  ///< One for each tile.
};

/// The running sums of dQ for a cell's strips, not yet scaled. They outlive the cell, and are
/// parked in the gradient's own array.
class QueryGradients {
 public:
  QueryGradients(Arena& arena, const MutableSlice& target, const Cell& cell, int channels)
      : target_(target),
        channels_(channels),
        first_((cell.rows.begin - cell.summed_rows.begin) / strip_rows),
        sums_(arena, ceil_div(cell.summed_rows.size(), strip_rows), padded(channels)),
        tallies_(arena, ceil_div(cell.summed_rows.size(), strip_rows), 1) {}

  void clear(Index strips) const {
    sums_.cleared(first_, strips);
    tallies_.cleared(first_, strips);
  }

  /// The sums of strip `n`, for one tile to be added to.
  PerRow* for_term(Index n, const Strip& strip) const {
    tallies_[first_ + n]->count(gradient_terms_per_parking, [&] { settle(n, strip, false); });
    return sums_[first_ + n];
  }

  void store(Index n, const Strip& strip, double scale) const {
    if (tallies_[first_ + n]->has_parked) settle(n, strip, true);
    strip.write_columns(target_, channels_, splat_rows(scale), sums_[first_ + n]);
  }

 private:
  /// Parks a strip's sums, or at the last takes their parked parts back.
  [[gnu::noinline]] void settle(Index n, const Strip& strip, bool is_last) const {
    constexpr int most_columns = 64;
    for (int first = 0; first < channels_; first += most_columns) {
      const int count = min(most_columns, channels_ - first);
      PerRow* const recent = sums_[first_ + n] + first;
      PerRow parked[most_columns] = {};
      if (tallies_[first_ + n]->has_parked) {
        strip.read_columns(as_constant(target_), first, count, splat_rows(1), parked);
      }
      with_access(target_, [&]<class Access>(Access /*access*/) {
        for (int c = 0; c < count; ++c) {
          for (int v = 0; v < strip.vectors; ++v) {
            if (is_last) {
              recent[c][v] += parked[c][v];
            } else {
              parked[c][v] = park(parked[c][v], recent[c][v], Access::rounded);
            }
          }
        }
      });
      if (!is_last) strip.write_columns(target_, first, count, parked);
    }
  }

  MutableSlice target_;
  int channels_;
  Index first_;  ///< The cell's first strip among those that are summed.
  Table<PerRow> sums_;
  Table<Tally> tallies_;
};

}  // namespace rapt::cpu::RAPT_ISA
