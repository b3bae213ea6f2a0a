// The bookkeeping of a paged cache: which pages each sequence holds. It touches no key or value.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/index.hpp"
#include "rapt/options.hpp"
#include "rapt/threads.hpp"

namespace rapt {

/// Any thread may call any function, and each takes effect whole or, if it throws, not at all.
///
/// The owner of the memory reads and writes it in callbacks, which run without the lock. They may
/// therefore take long, throw, or call the manager. A page that a callback is using is held, as if
/// by one more sequence, so nothing overwrites it and no call waits for another's callback.
class PageManager {
 public:
  struct Growth {
    Index sequence;
    Index tokens;
  };

  /// The first `slots` slots of a shared page, which a sequence needs before it adds to them.
  struct PageCopy {
    Index from;
    Index to;
    Index slots;
  };

  /// Room for some new tokens. Its public members never change once a callback has seen it.
  class Step {
   public:
    Index number = 0;  ///< No other step of its manager has it.
    std::vector<Index> sequences;
    std::vector<Index> lengths;  ///< With the new tokens.
    std::vector<Index> offsets;  ///< Of each sequence's first new token, and then their total.
    std::vector<Index> pages;    ///< The packed page table.
    std::vector<Index> positions;
    std::vector<Index> slots;

    /// The axes of an array other than its heads and channels: (tokens), or (sequences, L) if each
    /// has L new tokens. It throws for any others.
    Dims token_axes(std::string_view name, const Dims& shape, Layout layout) const;

   private:
    friend PageManager;
    enum class Layer : std::uint8_t { unwritten, being_written, written };

    std::vector<bool> progress() const;

    std::vector<Layer> layers_;
    int users_ = 0;                 ///< Callbacks that are running.
    const char* ending_ = nullptr;  ///< What became of `ended_by_`, or null while the step serves.
    Index ended_by_ = 0;
  };

  struct SequenceState {
    std::vector<Index> pages;
    Index length = 0;
    Index written = 0;  ///< How many of its tokens every layer has.
  };

  /// All that a copy of the cache needs.
  struct State {
    std::map<Index, SequenceState> sequences;
    Index next_sequence = 0;
    /// The progress of each step that serves a sequence, by its number. Asked for later, it could
    /// include a layer that the copy lacks.
    std::map<Index, std::vector<bool>> steps{};
  };

  using Prepare = FunctionRef<void(const std::shared_ptr<Step>&, std::span<const PageCopy>)>;

  /// The sizes are positive. It throws if `state` is not one that they allow.
  PageManager(Index layers, Index pages, Index page_size, State state);

  Index free_pages() const;
  Index length(Index sequence) const;

  Index add();
  Index fork(Index sequence, std::optional<Index> length);
  void truncate(Index sequence, Index length);
  void free(Index sequence);

  /// `prepare` makes the copies, and whatever else may fail, before the step takes effect. If one
  /// of the sequences changes meanwhile, it is called again with another step.
  void reserve(std::span<const Growth> growths, Prepare prepare);

  /// `store` fills the step's slots in one layer, which then counts as written.
  void write(Step& step, Index layer, FunctionRef<void()> store);
  /// `load` reads the step's pages in one layer, which has been written.
  void read(Step& step, Index layer, FunctionRef<void()> load);

  /// While `copy` runs, the written tokens of the state that it is given stay as they are.
  void save(FunctionRef<void(const State&)> copy);
  /// Which layers the step has written, or nothing if it is stale.
  std::optional<std::vector<bool>> progress(const Step& step) const;
  /// For a cache that was made from a State: the step that covers the last tokens of some
  /// sequences, and has made this progress.
  std::shared_ptr<Step> resume(std::span<const Growth> growths, const std::vector<bool>& progress);

 private:
  struct Entry : SequenceState {
    std::weak_ptr<Step> step{};  ///< Its latest, until it is truncated.
    Index changes = 0;
  };
  struct Reservation;

  // The functions below are called with the lock held.
  Index pages_for(Index tokens) const noexcept;
  const Entry& entry_of(Index sequence) const;
  Entry& entry_of(Index sequence);
  void check_prefix(Index sequence, Index length) const;
  void check_written(Index sequence, Index length) const;
  void check_layer(const Step& step, Index layer) const;
  Index insert(Entry entry);

  void hold(std::span<const Index> pages) noexcept;
  void release(std::span<const Index> pages) noexcept;
  void end_step(Entry& entry, Index sequence, const char* ending) noexcept;
  void leave(Step& step) noexcept;
  void mark_if_finished(const Step& step) noexcept;

  std::shared_ptr<Step> empty_step();
  void append(Step& step, Growth growth, Index length, std::span<const Index> pages) const;
  std::vector<bool> find_copiers(std::span<const Growth> growths) const;
  Reservation begin(std::span<const Growth> growths);
  bool commit(const Reservation& reservation) noexcept;
  void cancel(const Reservation& reservation) noexcept;

  const Index layers_;
  const Index page_size_;

  mutable std::mutex mutex_;
  std::vector<Index> holders_;  ///< For each page.
  std::vector<Index> free_;     ///< Taken from the end. It has capacity for every page.
  std::map<Index, Entry> entries_;
  Index next_sequence_;
  Index next_step_ = 0;
};

}  // namespace rapt
