#include "emulator/clocks.hpp"

#include <cstddef>

namespace rapt::emulator {
namespace {

using Times = std::vector<std::uint32_t>;

constexpr std::size_t most_steps = 16;

void raise_to(std::uint32_t& time, std::uint32_t least) { time = std::max(time, least); }

__attribute__((target_clones("avx2", "default"))) void raise_each(Times& times,
                                                                  const Times& least) {
  for (std::size_t n = 0; n < times.size(); ++n) raise_to(times[n], least[n]);
}

void lower_each(Times& times, const Times& most) {
  for (std::size_t n = 0; n < times.size(); ++n) times[n] = std::min(times[n], most[n]);
}

void raise_warp(Times& times, int warp, std::uint32_t least) {
  for (int lane = 0; lane < warp_size; ++lane) raise_to(times[warp * warp_size + lane], least);
}

void join(Clock& clock, const Clock& other) {
  raise_each(clock.known, other.known);
  raise_each(clock.fenced, other.fenced);
  raise_each(clock.reached, other.reached);
}

void learn(Clock& clock, const Stamp& delivery) {
  raise_to(clock.known[delivery.group * warp_size + std::countr_zero(delivery.lanes)],
           delivery.time + 1);
}

}  // namespace

Clocks::Clocks(int threads) : threads_(threads), warps_(threads / warp_size) {
  const Times zeros(2 * threads + most_memory_barriers);
  blank_ =
      std::make_shared<const Clock>(Clock{zeros, zeros, Times(threads + most_memory_barriers)});
  for (Thread& thread : threads_) thread.view = blank_;
}

void Clocks::begin_block() {
  if (has_views_) std::fill(threads_.begin(), threads_.end(), Thread{blank_});
  for (Thread& thread : threads_) thread.time = 0;
  std::fill(warps_.begin(), warps_.end(), Warp{});
  last_delivery_ = 0;
  has_views_ = false;
  pass_block_barrier();
}

Party Clocks::party_of_warp(int warp) {
  Warp& own = warps_[warp];
  own.earliest = own.latest;
  const int first = warp * warp_size;
  const Clock* view = threads_[first].view.get();
  for (int thread = first + 1; own.is_split && thread < first + warp_size; ++thread) {
    if (threads_[thread].view == threads_[thread - 1].view) continue;
    if (view != &common_) common_ = *view;
    view = &common_;
    lower_each(common_.known, threads_[thread].view->known);
    lower_each(common_.fenced, threads_[thread].view->fenced);
  }
  return {{own.latest, all_lanes, warp}, view};
}

/// A delivery is made only for a thread that waits for it, so a later `sync_block` does cover it.
Stamp Clocks::stamp_agent(int agent) {
  last_delivery_ = std::max(last_delivery_ + 1, block_barrier_);
  return {last_delivery_, Lanes{1} << agent % warp_size, agent / warp_size};
}

Stamp Clocks::stamp_copies_of(int thread) {
  return stamp_agent(static_cast<int>(threads_.size()) + thread);
}

Stamp Clocks::stamp_loads_of(int barrier) {
  return stamp_agent(2 * static_cast<int>(threads_.size()) + barrier);
}

bool Clocks::any_is_before(const Stamp& stamp, const Times& times) const {
  if (precedes_all(stamp)) return true;
  for (Lanes rest = stamp.lanes; rest != 0; rest &= rest - 1) {
    if (stamp.time < times[stamp.group * warp_size + std::countr_zero(rest)]) return true;
  }
  return false;
}

bool Clocks::any_has_reached(const Stamp& point, const Clock& clock) const {
  return any_is_before(point, clock.reached);
}

bool Clocks::any_precedes(const Stamp& access, const Party& party) const {
  if (access.lanes != all_lanes) return precedes(access, party);
  return access.group == party.group || any_is_before(access, party.view->known);
}

bool Clocks::is_fenced(const Stamp& access, const Party& party) const {
  Lanes lanes = access.lanes;
  if (access.group == party.group && party.lanes != all_lanes &&
      access.time < threads_[party.group * warp_size + std::countr_zero(party.lanes)].fence) {
    lanes &= ~party.lanes;
  }
  return missing_from(party.view->fenced, access, lanes) == 0;
}

void Clocks::share_views(int first, int end) {
  const auto shared = std::make_shared<Clock>(*threads_[first].view);
  for (int thread = first; thread < end; ++thread) {
    if (thread > first && threads_[thread].view != threads_[thread - 1].view) {
      join(*shared, *threads_[thread].view);
    }
    raise_to(shared->fenced[thread], threads_[thread].fence);
  }
  for (int thread = first; thread < end; ++thread) threads_[thread].view = shared;
}

void Clocks::pass_block_barrier() {
  if (has_views_) share_views(0, static_cast<int>(threads_.size()));
  block_barrier_ = last_delivery_ + 1;
  for (const Warp& warp : warps_) raise_to(block_barrier_, warp.latest + 1);
  for (Warp& warp : warps_) warp = {block_barrier_, block_barrier_, block_barrier_, false, {}};
}

void Clocks::pass_warp_barrier(int warp) {
  Warp& own = warps_[warp];
  if (own.is_split) share_views(warp * warp_size, (warp + 1) * warp_size);
  const std::uint32_t time = own.latest + 1;
  own = {time, time, time, false, {}};
}

/// Returns a time that is after all of the thread's accesses so far, and none of its later ones.
std::uint32_t Clocks::tick(int thread) {
  const std::uint32_t time = threads_[thread].time = time_of(thread) + 1;
  raise_to(warps_[thread / warp_size].latest, time);
  return time;
}

void Clocks::take_step(int thread, const View& with, const auto& change) {
  View& view = threads_[thread].view;
  Warp& warp = warps_[thread / warp_size];
  has_views_ = warp.is_split = true;
  for (const Step& step : warp.steps) {
    if (step.from != view || step.with != with) continue;
    view = step.to;
    return;
  }
  const auto next = std::make_shared<Clock>(*view);
  change(*next);
  if (warp.steps.size() == most_steps) warp.steps.erase(warp.steps.begin());
  warp.steps.push_back({view, with, next});
  view = next;
}

void Clocks::pass_proxy_fence(int thread) {
  take_step(thread, nullptr, [&](Clock& clock) {
    raise_each(clock.fenced, clock.known);
    for (std::uint32_t& time : clock.fenced) raise_to(time, block_barrier_);
    raise_warp(clock.fenced, thread / warp_size, warps_[thread / warp_size].barrier);
  });
  threads_[thread].fence = tick(thread);
}

void Clocks::release(int thread, Gathering& into) {
  const Thread& giver = threads_[thread];
  if (into.last_joined != giver.view) {
    join(into.clock, *giver.view);
    into.last_joined = giver.view;
  }
  raise_warp(into.clock.known, thread / warp_size, warps_[thread / warp_size].barrier);
  raise_warp(into.clock.reached, thread / warp_size, warps_[thread / warp_size].barrier);
  into.clock.known[thread] = into.clock.reached[thread] = tick(thread);
  raise_to(into.clock.fenced[thread], giver.fence);
}

void Clocks::signal(int thread, Gathering& into) {
  raise_each(into.clock.reached, threads_[thread].view->reached);
  raise_warp(into.clock.reached, thread / warp_size, warps_[thread / warp_size].barrier);
  into.clock.reached[thread] = tick(thread);
}

void Clocks::release(const Stamp& delivery, Gathering& into) { learn(into.clock, delivery); }

void Clocks::acquire(int thread, const View& from) {
  take_step(thread, from, [&](Clock& clock) { join(clock, *from); });
}

void Clocks::acquire(int thread, const Stamp& delivery) {
  const auto next = std::make_shared<Clock>(*threads_[thread].view);
  learn(*next, delivery);
  threads_[thread].view = next;
  has_views_ = warps_[thread / warp_size].is_split = true;
}

std::string Clocks::name_of(const Stamp& access) const {
  const auto warps = static_cast<int>(warps_.size());
  if (access.group >= 2 * warps) return "TMA";
  if (!std::has_single_bit(access.lanes)) return "lanes of warp " + std::to_string(access.group);
  return (access.group >= warps ? "a copy of thread " : "thread ") +
         std::to_string(access.group % warps * warp_size + std::countr_zero(access.lanes));
}

}  // namespace rapt::emulator
