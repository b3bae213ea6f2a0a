// Each operation's name, and the operands that it takes.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "expr/op.hpp"

namespace rapt::expr {

enum class Takes : std::uint8_t { anything, bits, integers, numbers, floats };

struct Signature {
  Op op;
  std::string_view name;
  int operands;  ///< A read's number depends on its table.
  Takes takes;
};

const Signature& signature_of(Op op) noexcept;
std::optional<Op> op_named(std::string_view name) noexcept;

inline bool is_argument(Op op) noexcept { return op <= Op::score; }
inline bool is_comparison(Op op) noexcept { return op >= Op::equal && op <= Op::less_equal; }
inline bool is_real(Type type) noexcept { return type == Type::f32 || type == Type::f64; }

}  // namespace rapt::expr
