// Collects steps, and gives each its level and its register.
#pragma once

#include <array>
#include <initializer_list>
#include <map>
#include <tuple>
#include <vector>

#include "cpu/function/program.hpp"

namespace rapt::cpu {

constexpr bool is_wide(Lane lane) { return lane == Lane::i64 || lane == Lane::f64; }
constexpr bool is_real(Lane lane) { return lane == Lane::f32 || lane == Lane::f64; }
constexpr Lane integers_like(Lane lane) { return is_wide(lane) ? Lane::i64 : Lane::i32; }

/// A step's result. Registers have no type, so the same bits may be read as another kind of lane.
struct Value {
  int step;
  Lane lane;

  Value read_as(Lane other) const { return {step, other}; }
  Value bits() const { return read_as(integers_like(lane)); }
};

/// The steps of a program, by level.
struct Listing {
  std::array<std::vector<Step>, computed_levels> steps;
  std::array<int, computed_levels> registers{};
  bool reads_score = false;
};

/// A step that is asked for twice is made once, and one that no effect needs is dropped.
class Assembler {
 public:
  /// A value that has no operands.
  Value source(Code code, Level level, Lane lane);
  Value integer(std::int64_t x, Lane lane);
  Value real(double x, Lane lane);

  Value emit(Code code, Lane result, std::initializer_list<Value> operands, std::int64_t detail = 0,
             expr::Op op = {});
  /// A step whose result is of its first operand's kind.
  Value emit(Code code, Value a) { return emit(code, a.lane, {a}); }
  Value emit(Code code, Value a, Value b) { return emit(code, a.lane, {a, convert(b, a.lane)}); }
  Value emit(Code code, Value a, std::int64_t b) { return emit(code, a, integer(b, a.lane)); }

  Value convert(Value x, Lane lane);
  Value compare(Code code, Value a, Value b) { return emit(code, a, b).bits(); }
  Value select(Value condition, Value a, Value b);

  /// A step that runs for every pair, and has no result.
  void effect(Code code, std::initializer_list<Value> operands, std::int64_t detail = 0);

  Level level_of(Value x) const { return pending_[x.step].level; }

  /// Ends the program by storing `answer`.
  Listing finish(Value answer) &&;

 private:
  struct Pending {
    Code code;
    expr::Op op;
    Level level;
    Lane lane;
    std::vector<Value> operands;
    std::int64_t detail;
    bool is_effect = false;
  };

  Value add(const Pending& step);

  /// For each step, the last one that reads it: -1 if it is not needed, and past the end if a step
  /// of another level reads it, which it may do many times.
  std::vector<int> last_readers() const;

  using Key = std::tuple<Code, expr::Op, Level, Lane, std::int64_t, std::array<int, 6>>;
  std::vector<Pending> pending_;
  std::map<Key, int> known_;
};

}  // namespace rapt::cpu
