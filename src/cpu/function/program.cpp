#include "cpu/function/program.hpp"

#include <array>
#include <cstring>

#include "core/score_mod.hpp"
#include "core/sequence.hpp"
#include "expr/evaluate.hpp"

namespace rapt::cpu {

void apply_to_lanes(expr::Op op, expr::Type type, const void* a, const void* b, void* results,
                    int count) noexcept {
  constexpr std::size_t lane_bytes = 8;
  const expr::Node node{.op = op, .type = type};
  const auto in_use = [type](expr::Value& value) {
    return type == expr::Type::integer ? static_cast<void*>(&value.integer) : &value.real;
  };
  for (std::size_t at = 0; at < count * lane_bytes; at += lane_bytes) {
    std::array<expr::Value, 2> operands{};
    std::memcpy(in_use(operands[0]), static_cast<const std::byte*>(a) + at, lane_bytes);
    std::memcpy(in_use(operands[1]), static_cast<const std::byte*>(b) + at, lane_bytes);
    expr::Value result = expr::apply(node, type, operands);
    std::memcpy(static_cast<std::byte*>(results) + at, in_use(result), lane_bytes);
  }
}

void report_fault(const Sequence& s, Index head, Index token, Index key, double score) noexcept {
  s.score_mod->report({.batch = s.number,
                       .head = head,
                       .query = s.first_position + token,
                       .key = s.first_key + key,
                       .score = score});
}

}  // namespace rapt::cpu
