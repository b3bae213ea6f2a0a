#include "emulator/block.hpp"

#include <algorithm>
#include <deque>
#include <numeric>

#include "emulator/fiber.hpp"

namespace rapt::emulator {
namespace {

Stack& stack_of(std::size_t thread) {
  // Never destroyed, since another static object's destructor may still wait for a kernel.
  static auto& stacks = *new std::deque<Stack>;
  while (stacks.size() <= thread) stacks.emplace_back();
  return stacks[thread];
}

const char* name_of(Operation operation) {
  switch (operation) {
    case Operation::exit: return "exit";
    case Operation::sync_block: return "sync_block";
    case Operation::sync_warp: return "sync_warp";
    case Operation::ballot: return "ballot";
    case Operation::from_lane: return "from_lane";
    case Operation::load_matrices: return "load_matrices";
    case Operation::load_matrices_transposed: return "load_matrices_transposed";
    default: return "multiply_add_matrices";
  }
}

}  // namespace

Block::Block(const Launch& launch)
    : launch_(launch),
      random_(launch.seed),
      shared_(launch.shared_bytes, sites_),
      threads_(launch.threads) {}

// The scheduler

std::optional<std::string> Block::run(std::uint32_t index) {
  running_ = this;
  index_ = index;
  shared_.begin_block();
  for (std::size_t thread = 0; thread < threads_.size(); ++thread) {
    threads_[thread].fiber = stack_of(thread).start(run_thread);
    threads_[thread].groups = 0;
  }

  std::vector<int> warps(threads_.size() / warp_size);
  std::iota(warps.begin(), warps.end(), 0);
  while (!warps.empty() && !fault_) {
    std::shuffle(warps.begin(), warps.end(), random_);
    for (const int warp : warps) run_warp(warp);
    // As on a GPU, a barrier does not wait for warps that have exited.
    std::erase_if(warps, [&](int warp) { return first_of(warp).operation == Operation::exit; });
    for (const int warp : warps) require_together(warp * warp_size, warps[0] * warp_size);
    shared_.pass_block_barrier();
  }
  running_ = nullptr;
  return fault_;
}

void Block::run_warp(int warp) {
  warp_ = warp;
  lane_order_ = static_cast<int>(random_() % warp_size);
  const int first = warp * warp_size;
  while (!fault_) {
    lane_ = lane_order_;
    rapt_switch_fiber(&scheduler_, threads_[thread()].fiber);
    for (int lane = 1; lane < warp_size; ++lane) require_together(first + lane, first);
    if (fault_) return;
    const Operation operation = threads_[first].operation;
    perform(operation, threads_[first].line);
    banks_.settle();
    if (operation == Operation::exit || operation == Operation::sync_block) return;
  }
}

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

void Block::perform(Operation operation, const Line& line) {
  switch (operation) {
    case Operation::exit:
    case Operation::sync_block: break;
    case Operation::sync_warp: shared_.pass_warp_barrier(warp_); break;
    case Operation::ballot: {
      std::uint64_t votes = 0;
      for (int lane = 0; lane < warp_size; ++lane) votes |= operands_.offered[lane] << lane;
      operands_.received.fill(votes);
      break;
    }
    case Operation::from_lane:
      for (int lane = 0; lane < warp_size; ++lane) {
        operands_.received[lane] = operands_.offered[operands_.places[lane] & (warp_size - 1)];
      }
      break;
    case Operation::load_matrices: load_matrices(false, line); break;
    case Operation::load_matrices_transposed: load_matrices(true, line); break;
    case Operation::multiply_float16:
    case Operation::multiply_bfloat16:
      multiply_add(operands_.fragments, operation == Operation::multiply_bfloat16,
                   launch_.architecture);
      break;
  }
}

void Block::load_matrices(bool transposed, const Line& line) {
  Rows rows;
  const Site site = sites_.find(line, sizeof(rows[0]));
  const Party whole_warp{static_cast<std::int8_t>(warp_), Party::several};
  for (int lane = 0; lane < warp_size; ++lane) {
    if (!shared_.read(rows[lane].data(), operands_.places[lane], whole_warp, site)) {
      report(line, warp_ * warp_size + lane, shared_.complaint());
      return;
    }
    banks_.note(site, lane, operands_.places[lane]);
  }
  for (int lane = 0; lane < warp_size; ++lane) {
    deal_rows(rows, transposed, lane, operands_.destinations[lane]);
  }
}

void Block::report(const Line& line, int thread, const std::string& complaint) {
  fault_ = text_of(line) + ": thread " + std::to_string(thread) + " of block " +
           std::to_string(index_) + ' ' + complaint;
}

// The threads

void Block::run_thread() {
  Block& block = running();
  block.launch_.entry.body(block.launch_.parameter);
  if (const std::vector<Copy>& copies = block.threads_[block.thread()].copies; !copies.empty()) {
    block.fail(block.sites_.line(copies[0].site), "exits with this copy in flight");
  }
  block.meet(Operation::exit, {});
}

void Block::meet(Operation operation, const Line& line) {
  Thread& arrived = threads_[thread()];
  arrived.operation = operation;
  arrived.line = line;
  // Going straight to the next lane halves the switches, and lets the processor predict its
  // returns.
  void* next = scheduler_;
  if (const int nth = (lane_ ^ lane_order_) + 1; nth < warp_size) {
    lane_ = nth ^ lane_order_;
    next = threads_[thread()].fiber;
  }
  rapt_switch_fiber(&arrived.fiber, next);
}

/// The fiber is never resumed, so its callers must own nothing.
void Block::fail(const Line& line, const char* complaint) {
  report(line, thread(), complaint);
  rapt_switch_fiber(&threads_[thread()].fiber, scheduler_);
}

void Block::load(void* to, int from, int bytes, const Line& line) {
  const Site site = sites_.find(line, bytes);
  if (!shared_.read(to, from, party(), site)) fail(line, shared_.complaint().c_str());
  banks_.note(site, lane_, from);
}

void Block::store(int to, const void* from, int bytes, const Line& line) {
  const Site site = sites_.find(line, bytes);
  if (!shared_.write(to, from, party(), site)) fail(line, shared_.complaint().c_str());
  banks_.note(site, lane_, to);
}

void Block::start_copy(int to, const void* contents, int bytes, const Line& line) {
  const Site site = sites_.find(line, bytes);
  if (!shared_.start_copy(to, party(), site)) fail(line, shared_.complaint().c_str());
  banks_.note(site, lane_, to);
  Thread& copier = threads_[thread()];
  Copy copy{{}, to, copier.groups, site};
  __builtin_memcpy(copy.contents.data(), contents, sizeof(copy.contents));
  copier.copies.push_back(copy);
}

void Block::await_copies(int pending) {
  Thread& copier = threads_[thread()];
  auto copy = copier.copies.begin();
  for (; copy != copier.copies.end() && copy->group < copier.groups - pending; ++copy) {
    shared_.land_copy(copy->to, copy->contents.data(), copy->site);
  }
  copier.copies.erase(copier.copies.begin(), copy);
}

}  // namespace rapt::emulator
