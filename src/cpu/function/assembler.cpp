#include "cpu/function/assembler.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace rapt::cpu {
namespace {

constexpr int unread = -1;

bool is_computed(Level level) { return static_cast<int>(level) < computed_levels; }

Level join(Level a, Level b) {
  if (b == Level::uniform) return a;
  return (a == Level::uniform || a == b) && is_computed(b) ? b : Level::pair;
}

/// Hands out one level's registers, the last freed first, as it is the likeliest to be in the
/// cache.
struct RegisterPool {
  int count = 0;
  std::vector<int> free;

  int take() {
    if (free.empty()) return count++;
    const int number = free.back();
    free.pop_back();
    return number;
  }
};

}  // namespace

Value Assembler::add(const Pending& step) {
  std::array<int, 6> operands{};
  for (std::size_t n = 0; n < step.operands.size(); ++n) {
    operands[2 * n] = step.operands[n].step;
    operands[2 * n + 1] = static_cast<int>(step.operands[n].lane);
  }
  const auto [entry, is_new] = known_.try_emplace(
      Key{step.code, step.op, step.level, step.lane, step.detail, operands}, pending_.size());
  if (is_new) pending_.push_back(step);
  return {entry->second, step.lane};
}

Value Assembler::source(Code code, Level level, Lane lane) {
  return add({code, {}, level, lane, {}, 0});
}

Value Assembler::integer(std::int64_t x, Lane lane) {
  return add({Code::constant, {}, Level::uniform, lane, {}, x});
}

Value Assembler::real(double x, Lane lane) {
  const std::int64_t bits = is_wide(lane) ? std::bit_cast<std::int64_t>(x)
                                          : std::bit_cast<std::int32_t>(static_cast<float>(x));
  return integer(bits, integers_like(lane)).read_as(lane);
}

Value Assembler::emit(Code code, Lane result, std::initializer_list<Value> operands,
                      std::int64_t detail, expr::Op op) {
  Level level = Level::uniform;
  for (const Value operand : operands) level = join(level, level_of(operand));
  return add({code, op, level, result, operands, detail});
}

Value Assembler::convert(Value x, Lane lane) {
  return x.lane == lane ? x : emit(Code::convert, lane, {x});
}

Value Assembler::select(Value condition, Value a, Value b) {
  const Lane bits = integers_like(a.lane);
  return emit(Code::select, bits, {convert(condition, bits), a.bits(), convert(b, a.lane).bits()})
      .read_as(a.lane);
}

void Assembler::effect(Code code, std::initializer_list<Value> operands, std::int64_t detail) {
  pending_.push_back({code, {}, Level::pair, operands.begin()->lane, operands, detail, true});
}

std::vector<int> Assembler::last_readers() const {
  const auto end = static_cast<int>(pending_.size());
  std::vector<int> last(end, unread);
  for (int n = end - 1; n >= 0; --n) {
    if (pending_[n].is_effect) last[n] = n;
    if (last[n] == unread) continue;
    for (const Value operand : pending_[n].operands) {
      const int until = level_of(operand) == pending_[n].level ? n : end;
      last[operand.step] = std::max(last[operand.step], until);
    }
  }
  return last;
}

Listing Assembler::finish(Value answer) && {
  // The answer may overwrite the score or the answer's gradient, so it must be the last step. If
  // it is computed for each pair and nothing else reads it, that step moves; otherwise it is
  // copied.
  if (level_of(answer) == Level::pair && last_readers()[answer.step] == unread) {
    Pending moved = pending_[answer.step];
    moved.is_effect = true;
    pending_.push_back(std::move(moved));
  } else {
    effect(Code::bit_or, {answer.bits(), answer.bits()});
  }

  Listing listing;
  const std::vector<int> last = last_readers();
  std::array<RegisterPool, computed_levels> pools;
  std::vector<int> numbers(pending_.size());
  for (int n = 0; n < std::ssize(pending_); ++n) {
    const Pending& from = pending_[n];
    if (last[n] == unread) continue;
    listing.reads_score |= from.level == Level::score;
    if (!is_computed(from.level)) continue;

    const auto level = static_cast<std::size_t>(from.level);
    if (!from.is_effect) numbers[n] = pools[level].take();
    Step step{from.code, from.op, {from.level, from.lane, numbers[n]}, {}, from.detail};
    std::vector<int>& free = pools[level].free;
    for (std::size_t side = 0; side < from.operands.size(); ++side) {
      const Value operand = from.operands[side];
      const int number = numbers[operand.step];
      step.operands[side] = {level_of(operand), operand.lane, number};
      if (last[operand.step] == n && std::ranges::find(free, number) == free.end()) {
        free.push_back(number);
      }
    }
    listing.steps[level].push_back(step);
    listing.registers[level] = pools[level].count;
  }
  listing.steps[static_cast<std::size_t>(Level::pair)].back().result.level = Level::answer;
  return listing;
}

}  // namespace rapt::cpu
