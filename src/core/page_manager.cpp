// Each operation first does all that can fail, which includes allocating, and then changes the
// state in steps that cannot.
#include "core/page_manager.hpp"

#include <algorithm>
#include <utility>

#include "core/argument.hpp"

namespace rapt {
namespace {

void check_growths(std::span<const PageManager::Growth> growths) {
  std::vector<Index> sequences;
  sequences.reserve(growths.size());
  for (const auto [sequence, tokens] : growths) {
    if (tokens < 0) fail("tokens[", sequence, "] is ", tokens, "; expected 0 or more");
    sequences.push_back(sequence);
  }
  std::ranges::sort(sequences);
  if (const auto twice = std::ranges::adjacent_find(sequences); twice != sequences.end()) {
    fail("tokens names sequence ", *twice, " twice; expected each once");
  }
}

/// Calls `body` without the lock, and takes the lock again. If `body` throws, `undo` then runs.
void call_unlocked(std::unique_lock<std::mutex>& lock, FunctionRef<void()> body,
                   FunctionRef<void()> undo) {
  lock.unlock();
  try {
    body();
  } catch (...) {
    lock.lock();
    undo();
    throw;
  }
  lock.lock();
}

}  // namespace

/// A step that has not yet taken effect. It holds its fresh pages, and those that it copies from.
struct PageManager::Reservation {
  std::shared_ptr<Step> step;
  std::vector<Index> changes{};  ///< Of each sequence, when the step was planned.
  std::vector<Index> fresh{};
  std::vector<PageCopy> copies{};
};

Dims PageManager::Step::token_axes(std::string_view name, const Dims& shape, Layout layout) const {
  const Index tokens = offsets.back();
  const Index count = std::ssize(sequences);
  const auto is_unequal = [&](Index begin, Index end) { return end - begin != offsets[1]; };
  const bool is_batch =
      count > 0 && std::ranges::adjacent_find(offsets, is_unequal) == offsets.end();
  const Dims batch{count, is_batch ? offsets[1] : 0};
  if (const int rank = shape.size(); rank >= 3) {
    const Index length = shape[layout == Layout::bshd ? rank - 3 : rank - 2];
    const Dims axes = joined(leading(shape, rank - 3), {length});
    if (axes == Dims{tokens} || (is_batch && axes == batch)) return axes;
  }
  fail(name, " has shape ", shape, " in layout ", layout == Layout::bshd ? "'bshd'" : "'bhsd'",
       "; expected the step's ", tokens, " tokens, on one axis",
       is_batch ? text(" or as a batch of ", batch) : "");
}

std::vector<bool> PageManager::Step::progress() const {
  std::vector<bool> written;
  written.reserve(layers_.size());
  for (const Layer layer : layers_) written.push_back(layer == Layer::written);
  return written;
}

PageManager::PageManager(Index layers, Index pages, Index page_size, State state)
    : layers_(layers), page_size_(page_size), holders_(pages), next_sequence_(state.next_sequence) {
  const auto is_page = [&](Index page) { return page >= 0 && page < pages; };
  for (auto& [sequence, own] : state.sequences) {
    if (sequence < 0 || sequence >= next_sequence_ || own.written < 0 || own.written > own.length ||
        std::ssize(own.pages) != pages_for(own.length) ||
        !std::ranges::all_of(own.pages, is_page)) {
      fail("sequence ", sequence, " of the saved cache is damaged; expected tokens in its pages");
    }
    hold(own.pages);
    entries_.emplace(sequence, Entry{std::move(own)});
  }
  // In this order, a sequence's pages start out in the order of their addresses.
  free_.reserve(pages);
  for (Index page = pages - 1; page >= 0; --page) {
    if (holders_[page] == 0) free_.push_back(page);
  }
}

Index PageManager::free_pages() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(free_);
}

Index PageManager::length(Index sequence) const {
  const std::scoped_lock lock(mutex_);
  return entry_of(sequence).length;
}

Index PageManager::add() {
  const std::scoped_lock lock(mutex_);
  return insert({});
}

Index PageManager::fork(Index sequence, std::optional<Index> length) {
  const std::scoped_lock lock(mutex_);
  const Entry& parent = entry_of(sequence);
  const Index tokens = length.value_or(parent.length);
  check_prefix(sequence, tokens);
  check_written(sequence, tokens);
  const auto shared = std::span(parent.pages).first(pages_for(tokens));
  const Index child = insert({{{shared.begin(), shared.end()}, tokens, tokens}});
  hold(shared);
  return child;
}

void PageManager::truncate(Index sequence, Index length) {
  const std::scoped_lock lock(mutex_);
  check_prefix(sequence, length);
  Entry& entry = entry_of(sequence);
  end_step(entry, sequence, "truncated");
  release(std::span(entry.pages).subspan(pages_for(length)));
  entry.pages.resize(pages_for(length));
  entry.length = length;
  entry.written = std::min(entry.written, length);
}

void PageManager::free(Index sequence) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = entry_of(sequence);
  end_step(entry, sequence, "freed");
  release(entry.pages);
  entries_.erase(sequence);
}

void PageManager::reserve(std::span<const Growth> growths, Prepare prepare) {
  check_growths(growths);
  std::unique_lock lock(mutex_);
  while (true) {
    const Reservation reservation = begin(growths);
    call_unlocked(
        lock, [&] { prepare(reservation.step, reservation.copies); }, [&] { cancel(reservation); });
    if (commit(reservation)) return;
    cancel(reservation);
  }
}

void PageManager::write(Step& step, Index layer, FunctionRef<void()> store) {
  std::unique_lock lock(mutex_);
  check_layer(step, layer);
  Step::Layer& state = step.layers_[layer];
  if (state != Step::Layer::unwritten) {
    fail("layer ", layer, " has been written in this step; expected each layer once. ",
         "To replace tokens, truncate their sequence and reserve again.");
  }
  state = Step::Layer::being_written;
  ++step.users_;
  call_unlocked(lock, store, [&] {
    state = Step::Layer::unwritten;
    leave(step);
  });
  state = Step::Layer::written;
  mark_if_finished(step);
  leave(step);
}

void PageManager::read(Step& step, Index layer, FunctionRef<void()> load) {
  std::unique_lock lock(mutex_);
  check_layer(step, layer);
  if (step.layers_[layer] != Step::Layer::written) {
    fail("layer ", layer, " has not been written in this step; expected write before attend");
  }
  ++step.users_;
  call_unlocked(lock, load, [&] { leave(step); });
  leave(step);
}

void PageManager::save(FunctionRef<void(const State&)> copy) {
  std::unique_lock lock(mutex_);
  State state{.sequences = {}, .next_sequence = next_sequence_};
  for (const auto& [sequence, entry] : entries_) {
    state.sequences.emplace(sequence, entry);
    const std::shared_ptr<Step> step = entry.step.lock();
    if (step && step->ending_ == nullptr) state.steps.try_emplace(step->number, step->progress());
  }
  for (const auto& [sequence, own] : state.sequences) hold(own.pages);
  const auto release_all = [&] {
    for (const auto& [sequence, own] : state.sequences) release(own.pages);
  };
  call_unlocked(lock, [&] { copy(state); }, release_all);
  release_all();
}

std::optional<std::vector<bool>> PageManager::progress(const Step& step) const {
  const std::scoped_lock lock(mutex_);
  if (step.ending_ != nullptr) return {};
  return step.progress();
}

std::shared_ptr<PageManager::Step> PageManager::resume(std::span<const Growth> growths,
                                                       const std::vector<bool>& progress) {
  check_growths(growths);
  const std::scoped_lock lock(mutex_);
  const bool is_finished = std::ranges::find(progress, false) == progress.end();
  std::shared_ptr<Step> step = empty_step();
  for (const Growth growth : growths) {
    const Entry& entry = entry_of(growth.sequence);
    if (std::ssize(progress) != layers_ || growth.tokens > entry.length ||
        entry.written != entry.length - (is_finished ? 0 : growth.tokens)) {
      fail("the saved step does not fit sequence ", growth.sequence,
           "; expected one that was saved with its cache");
    }
    append(*step, growth, entry.length, entry.pages);
  }
  for (Index layer = 0; layer < std::min(layers_, std::ssize(progress)); ++layer) {
    if (progress[layer]) step->layers_[layer] = Step::Layer::written;
  }
  for (const Index sequence : step->sequences) {
    Entry& entry = entry_of(sequence);
    end_step(entry, sequence, "reserved again");
    entry.step = step;
  }
  return step;
}

Index PageManager::pages_for(Index tokens) const noexcept {
  return tokens == 0 ? 0 : (tokens - 1) / page_size_ + 1;
}

const PageManager::Entry& PageManager::entry_of(Index sequence) const {
  const auto found = entries_.find(sequence);
  if (found != entries_.end()) return found->second;
  fail("sequence ", sequence,
       sequence >= 0 && sequence < next_sequence_ ? " has been freed" : " is not in this cache",
       "; expected a live one, from add or fork");
}

PageManager::Entry& PageManager::entry_of(Index sequence) {
  return const_cast<Entry&>(std::as_const(*this).entry_of(sequence));
}

void PageManager::check_prefix(Index sequence, Index length) const {
  const Index most = entry_of(sequence).length;
  if (length >= 0 && length <= most) return;
  fail("length is ", length, "; expected 0 to ", most, ", the length of sequence ", sequence);
}

void PageManager::check_written(Index sequence, Index length) const {
  const Index written = entry_of(sequence).written;
  if (written >= length) return;
  fail("sequence ", sequence, " has tokens from ", written, " on that some layer has not written; ",
       "expected a finished step, or truncate(", sequence, ", ", written, ")");
}

void PageManager::check_layer(const Step& step, Index layer) const {
  if (step.ending_ != nullptr) {
    fail("this step is stale, since sequence ", step.ended_by_, " has been ", step.ending_,
         "; expected a new one from reserve");
  }
  if (layer < 0 || layer >= layers_) fail("layer is ", layer, "; expected 0 to ", layers_ - 1);
}

Index PageManager::insert(Entry entry) {
  entries_.emplace(next_sequence_, std::move(entry));
  return next_sequence_++;
}

void PageManager::hold(std::span<const Index> pages) noexcept {
  for (const Index page : pages) ++holders_[page];
}

void PageManager::release(std::span<const Index> pages) noexcept {
  for (Index n = std::ssize(pages) - 1; n >= 0; --n) {
    if (--holders_[pages[n]] == 0) free_.push_back(pages[n]);
  }
}

/// While a step serves, its sequences hold its pages. If it ends while in use, it holds them itself
/// until its last user leaves. So a use that nothing disturbs costs the same at any length.
void PageManager::end_step(Entry& entry, Index sequence, const char* ending) noexcept {
  ++entry.changes;
  const std::shared_ptr<Step> step = std::exchange(entry.step, {}).lock();
  if (!step || step->ending_ != nullptr) return;
  step->ending_ = ending;
  step->ended_by_ = sequence;
  if (step->users_ > 0) hold(step->pages);
}

void PageManager::leave(Step& step) noexcept {
  if (--step.users_ == 0 && step.ending_ != nullptr) release(step.pages);
}

/// One of the sequences may have been truncated or freed during the last write.
void PageManager::mark_if_finished(const Step& step) noexcept {
  if (std::ranges::count(step.layers_, Step::Layer::written) < layers_) return;
  for (const Index sequence : step.sequences) {
    const auto found = entries_.find(sequence);
    if (found == entries_.end() || found->second.step.lock().get() != &step) continue;
    found->second.written = found->second.length;
  }
}

std::shared_ptr<PageManager::Step> PageManager::empty_step() {
  auto step = std::make_shared<Step>();
  step->number = next_step_++;
  step->offsets.push_back(0);
  step->layers_.resize(layers_, Step::Layer::unwritten);
  return step;
}

/// `length` and `pages` include the new tokens.
void PageManager::append(Step& step, Growth growth, Index length,
                         std::span<const Index> pages) const {
  step.sequences.push_back(growth.sequence);
  step.lengths.push_back(length);
  step.offsets.push_back(step.offsets.back() + growth.tokens);
  step.pages.insert(step.pages.end(), pages.begin(), pages.end());
  for (Index position = length - growth.tokens; position < length; ++position) {
    step.positions.push_back(position);
    step.slots.push_back(pages[position / page_size_] * page_size_ + position % page_size_);
  }
}

/// Which sequences must copy their last page before they add to it. If all the holders of a page
/// add to it, the longest keeps it, since that one overwrites nothing that the others have read.
std::vector<bool> PageManager::find_copiers(std::span<const Growth> growths) const {
  struct Adders {
    Index count = 0;
    Index longest = 0;
    std::size_t keeper = 0;
  };
  std::map<Index, Adders> of_pages;
  std::vector<bool> copies(growths.size());
  for (std::size_t n = 0; n < growths.size(); ++n) {
    const Entry& entry = entry_of(growths[n].sequence);
    if (growths[n].tokens == 0 || entry.length % page_size_ == 0) continue;
    if (holders_[entry.pages.back()] == 1) continue;
    copies[n] = true;
    Adders& adders = of_pages[entry.pages.back()];
    ++adders.count;
    if (entry.length > adders.longest) adders = {adders.count, entry.length, n};
  }
  for (const auto& [page, adders] : of_pages) {
    if (adders.count == holders_[page]) copies[adders.keeper] = false;
  }
  return copies;
}

PageManager::Reservation PageManager::begin(std::span<const Growth> growths) {
  const std::vector<bool> copies = find_copiers(growths);
  Index needed = 0;
  for (std::size_t n = 0; n < growths.size(); ++n) {
    const auto [sequence, tokens] = growths[n];
    const Entry& entry = entry_of(sequence);
    check_written(sequence, entry.length);
    const Index pages = pages_for(entry.length + std::min(tokens, max_position));
    needed = std::min(needed + pages - std::ssize(entry.pages) + (copies[n] ? 1 : 0), max_position);
  }
  if (needed > std::ssize(free_)) {
    fail<OutOfMemoryError>("the step needs ", needed, " more pages, and ", free_.size(),
                           " are free; expected fewer tokens, or a sequence to be freed first");
  }

  Reservation reservation{empty_step()};
  reservation.fresh.assign(free_.rbegin(), free_.rbegin() + needed);
  auto fresh = reservation.fresh.begin();
  std::vector<Index> pages;
  for (std::size_t n = 0; n < growths.size(); ++n) {
    Entry& entry = entry_of(growths[n].sequence);
    const Index length = entry.length + growths[n].tokens;
    pages = entry.pages;
    if (copies[n]) {
      reservation.copies.push_back({pages.back(), *fresh, entry.length % page_size_});
      pages.back() = *fresh++;
    }
    while (std::ssize(pages) < pages_for(length)) pages.push_back(*fresh++);
    append(*reservation.step, growths[n], length, pages);
    reservation.changes.push_back(entry.changes);
    entry.pages.reserve(pages.size());  // Then `commit` allocates nothing.
  }

  free_.resize(free_.size() - needed);
  hold(reservation.fresh);
  for (const PageCopy& copy : reservation.copies) hold({&copy.from, 1});
  return reservation;
}

/// A commit changes nothing, and returns false, if a sequence has changed since `begin`.
bool PageManager::commit(const Reservation& reservation) noexcept {
  const Step& step = *reservation.step;
  for (std::size_t n = 0; n < step.sequences.size(); ++n) {
    const auto found = entries_.find(step.sequences[n]);
    if (found == entries_.end() || found->second.changes != reservation.changes[n]) return false;
  }
  auto pages = step.pages.begin();
  for (std::size_t n = 0; n < step.sequences.size(); ++n) {
    Entry& entry = entries_.find(step.sequences[n])->second;
    end_step(entry, step.sequences[n], "reserved again");
    entry.step = reservation.step;
    entry.length = step.lengths[n];
    entry.pages.assign(pages, pages + pages_for(entry.length));
    pages += std::ssize(entry.pages);
  }
  for (const PageCopy& copy : reservation.copies) {
    // Both the reservation and the sequence held the original.
    release({&copy.from, 1});
    release({&copy.from, 1});
  }
  return true;
}

void PageManager::cancel(const Reservation& reservation) noexcept {
  release(reservation.fresh);
  for (const PageCopy& copy : reservation.copies) release({&copy.from, 1});
}

}  // namespace rapt
