// Which thread runs next. operations.cpp has what is done where threads meet.
#include "emulator/block.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>
#include <utility>

namespace rapt::emulator {

Block::Block(const Launch& launch, int slot, Sites& sites, Banks& banks)
    : launch_(launch),
      slot_(slot),
      random_(launch.seed + (slot << 20)),
      sites_(sites),
      banks_(banks),
      threads_(launch.threads),
      requests_(launch.threads),
      warps_(launch.threads / warp_size) {
  for (int group = 0; launch.is_sm_90a && group < launch.threads / warpgroup_size; ++group) {
    products_.emplace_back(group, sites_, clocks_, shared_, complaint_);
  }
}

Stack& Block::stack_of(int thread) const {
  // Never destroyed, since another static object's destructor may still wait for a kernel.
  static auto& stacks = *new std::deque<Stack>;
  const std::size_t index = slot_ * threads_.size() + thread;
  while (stacks.size() <= index) stacks.emplace_back();
  return stacks[index];
}

// The scheduler

void Block::begin(std::uint32_t index) {
  index_ = index;
  clocks_.begin_block();
  shared_.begin_block();
  copies_.begin_block();
  barriers_.begin_block();
  named_barriers_.begin_block();
  registers_.begin_block();
  for (Products& products : products_) products.begin_block();
  for (int thread = 0; thread < launch_.threads; ++thread) {
    threads_[thread].fiber = stack_of(thread).start(run_thread);
  }
  for (Warp& warp : warps_) warp.ready = all_lanes;
  live_warps_.resize(warps_.size());
  std::iota(live_warps_.begin(), live_warps_.end(), 0);
}

bool Block::advance() {
  if (fault_ || has_ended()) return false;
  running_ = this;
  bool has_moved = false;
  std::shuffle(live_warps_.begin(), live_warps_.end(), random_);
  for (const int warp : live_warps_) {
    wake_lanes(warp);
    if (warps_[warp].ready == 0) continue;
    has_moved = true;
    // A warp that sits a round out lets others overtake it.
    if (random_() % 4 != 0) run_warp(warp);
    if (fault_) return true;
  }
  std::erase_if(live_warps_, [&](int warp) { return held_at(warp) == Operation::exit; });
  if (has_ended()) {
    require_nothing_in_flight();
    return true;
  }
  return pass_block_barrier() || has_moved;
}

std::optional<Operation> Block::held_at(int warp) const {
  if ((warps_[warp].ready | warps_[warp].waiting) != 0) return std::nullopt;
  return first_of(warp).operation;
}

void Block::wake_lanes(int warp) {
  Warp& own = warps_[warp];
  for (Lanes rest = own.waiting; rest != 0; rest &= rest - 1) {
    const int lane = std::countr_zero(rest);
    const Request& wait = requests_[warp * warp_size + lane];
    if (wait.counter != nullptr ? *wait.counter == wait.count
                                : barriers_.has_ended(wait.barrier, static_cast<int>(wait.count))) {
      own.ready |= Lanes{1} << lane;
    }
  }
  own.waiting &= ~own.ready;
}

void Block::run_warp(int warp) {
  Warp& own = warps_[warp];
  warp_ = warp;
  first_lane_ = static_cast<int>(random_() % warp_size);
  const int first = warp * warp_size;
  while (own.ready != 0 && !fault_) {
    to_run_ = std::rotr(std::exchange(own.ready, 0), first_lane_);
    rapt_switch_fiber(&scheduler_, take_next_lane());
    if (own.waiting == 0) {
      for (int lane = 1; lane < warp_size; ++lane) require_together(first + lane, first);
      if (!fault_) perform(threads_[first].operation, threads_[first].line);
    }
    banks_.settle();
  }
}

void* Block::take_next_lane() {
  if (to_run_ == 0) return scheduler_;
  lane_ = (std::countr_zero(to_run_) + first_lane_) & (warp_size - 1);
  to_run_ &= to_run_ - 1;
  return threads_[thread()].fiber;
}

/// As on a GPU, it does not wait for warps that have exited.
bool Block::pass_block_barrier() {
  for (const int warp : live_warps_) {
    if (held_at(warp) != Operation::sync_block) return false;
  }
  for (const int warp : live_warps_) {
    require_together(warp * warp_size, live_warps_[0] * warp_size);
    warps_[warp].ready = all_lanes;
  }
  clocks_.pass_block_barrier();
  shared_.pass_block_barrier();
  return true;
}

// Faults

void Block::require_together(int a, int b) {
  if (threads_[a].operation == threads_[b].operation && threads_[a].line == threads_[b].line)
    return;
  if (fault_) return;
  if (threads_[a].operation == Operation::exit) std::swap(a, b);
  const Thread& other = threads_[b];
  const std::string elsewhere =
      other.operation == Operation::exit
          ? "has exited"
          : std::string("is at ") + name_of(other.operation) + " at " + text_of(other.line);
  report(threads_[a].line, a,
         std::string("waits at ") + name_of(threads_[a].operation) + ", but thread " +
             std::to_string(b) + ' ' + elsewhere);
}

void Block::require_nothing_in_flight() {
  if (const std::optional<Site> site = barriers_.in_flight()) {
    fault_ = text_of(sites_.line(*site)) + ": block " + std::to_string(index_) +
             " exits with this copy in flight";
  }
}

std::string Block::sentence(const Line& line, int thread, const std::string& predicate) const {
  return text_of(line) + ": thread " + std::to_string(thread) + " of block " +
         std::to_string(index_) + ' ' + predicate;
}

void Block::report(const Line& line, int thread, const std::string& complaint) {
  fault_ = sentence(line, thread, complaint);
}

std::string Block::awaited_by(int thread) const {
  const Request& wait = requests_[thread];
  switch (threads_[thread].operation) {
    case Operation::await_phase: return " for " + barriers_.state_of(wait.barrier);
    case Operation::await_counter:
      return " for " + std::to_string(wait.count) + ", and finds " + std::to_string(*wait.counter);
    case Operation::sync_named: return " for " + named_barriers_.state_of(wait.barrier);
    case Operation::grow_registers: return " for " + registers_.state_of(thread / warpgroup_size);
    default: return "";
  }
}

std::vector<std::string> Block::waiters() const {
  std::vector<std::string> sentences;
  std::set<std::string> told;
  for (int thread = 0; thread < launch_.threads; ++thread) {
    const Thread& waiter = threads_[thread];
    if (waiter.operation == Operation::exit) continue;
    const std::string predicate =
        std::string("waits at ") + name_of(waiter.operation) + awaited_by(thread);
    if (told.insert(text_of(waiter.line) + predicate).second) {
      sentences.push_back(sentence(waiter.line, thread, predicate));
    }
  }
  return sentences;
}

// The threads

void Block::run_thread() {
  Block& block = running();
  block.launch_.entry.body(block.launch_.parameter);
  const auto require_none = [&](std::optional<Site> site, const char* complaint) {
    if (site) block.fail(block.sites_.line(*site), complaint);
  };
  const int thread = block.thread();
  require_none(block.copies_.unannounced(thread), "exits with this copy in flight");
  require_none(block.bulk_stores_.exit(thread), "exits with this copy in flight");
  if (const int group = thread / warpgroup_size; group < std::ssize(block.products_)) {
    require_none(block.products_[group].in_flight(), "exits with this product in flight");
  }
  block.meet(Operation::exit, {});
}

void Block::meet(Operation operation, const Line& line) {
  Thread& arrived = threads_[thread()];
  arrived.operation = operation;
  arrived.line = line;
  if (is_of_one_lane(operation)) warps_[warp_].waiting |= Lanes{1} << lane_;
  // Going straight to the next lane halves the switches, and lets the processor predict its
  // returns.
  rapt_switch_fiber(&arrived.fiber, take_next_lane());
}

/// The fiber is never resumed, so its callers must own nothing.
void Block::fail(const Line& line, const char* complaint) {
  report(line, thread(), complaint);
  rapt_switch_fiber(&threads_[thread()].fiber, scheduler_);
}

void Block::load(void* to, int from, int bytes, const Line& line) {
  const Site site = sites_.find(line, bytes);
  check(shared_.read(to, from, clocks_.party_of_thread(thread()), site), line);
  banks_.note(site, lane_, from);
}

void Block::store(int to, const void* from, int bytes, const Line& line) {
  const Site site = sites_.find(line, bytes);
  check(shared_.write(to, from, clocks_.party_of_thread(thread()), site), line);
  banks_.note(site, lane_, to);
}

void Block::start_copy(int to, const void* contents, int bytes, const Line& line) {
  const Site site = sites_.find(line, bytes);
  check(copies_.start(thread(), to, contents, site), line);
  banks_.note(site, lane_, to);
}

}  // namespace rapt::emulator
