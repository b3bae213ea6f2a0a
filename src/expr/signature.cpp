#include "expr/signature.hpp"

#include <array>
#include <cstddef>

namespace rapt::expr {
namespace {

constexpr auto signatures = std::to_array<Signature>({
    {Op::batch, "batch", 0, Takes::anything},
    {Op::head, "head", 0, Takes::anything},
    {Op::query, "query", 0, Takes::anything},
    {Op::key, "key", 0, Takes::anything},
    {Op::score, "score", 0, Takes::anything},
    {Op::constant, "constant", 0, Takes::anything},
    {Op::read, "read", 0, Takes::anything},
    {Op::convert, "convert", 1, Takes::anything},
    {Op::detach, "detach", 1, Takes::anything},
    {Op::where, "where", 3, Takes::anything},
    {Op::equal, "equal", 2, Takes::anything},
    {Op::not_equal, "not_equal", 2, Takes::anything},
    {Op::less, "less", 2, Takes::anything},
    {Op::less_equal, "less_equal", 2, Takes::anything},
    {Op::bit_not, "bit_not", 1, Takes::bits},
    {Op::bit_and, "bit_and", 2, Takes::bits},
    {Op::bit_or, "bit_or", 2, Takes::bits},
    {Op::bit_xor, "bit_xor", 2, Takes::bits},
    {Op::shift_left, "shift_left", 2, Takes::integers},
    {Op::shift_right, "shift_right", 2, Takes::integers},
    {Op::negate, "negate", 1, Takes::numbers},
    {Op::abs, "abs", 1, Takes::numbers},
    {Op::add, "add", 2, Takes::numbers},
    {Op::subtract, "subtract", 2, Takes::numbers},
    {Op::multiply, "multiply", 2, Takes::numbers},
    {Op::floor_divide, "floor_divide", 2, Takes::numbers},
    {Op::remainder, "remainder", 2, Takes::numbers},
    {Op::power, "power", 2, Takes::numbers},
    {Op::minimum, "minimum", 2, Takes::numbers},
    {Op::maximum, "maximum", 2, Takes::numbers},
    {Op::divide, "divide", 2, Takes::floats},
    {Op::floor, "floor", 1, Takes::floats},
    {Op::round, "round", 1, Takes::floats},
    {Op::sqrt, "sqrt", 1, Takes::floats},
    {Op::exp, "exp", 1, Takes::floats},
    {Op::exp2, "exp2", 1, Takes::floats},
    {Op::expm1, "expm1", 1, Takes::floats},
    {Op::log, "log", 1, Takes::floats},
    {Op::log2, "log2", 1, Takes::floats},
    {Op::log1p, "log1p", 1, Takes::floats},
    {Op::tanh, "tanh", 1, Takes::floats},
    {Op::sigmoid, "sigmoid", 1, Takes::floats},
    {Op::erf, "erf", 1, Takes::floats},
    {Op::sin, "sin", 1, Takes::floats},
    {Op::cos, "cos", 1, Takes::floats},
    {Op::atan, "atan", 1, Takes::floats},
    {Op::chain, "chain", 2, Takes::floats},
});

constexpr bool lists_each_op_in_order() {
  for (std::size_t n = 0; n < signatures.size(); ++n) {
    if (signatures[n].op != static_cast<Op>(n)) return false;
  }
  return signatures.back().op == Op::chain;
}
static_assert(lists_each_op_in_order());

}  // namespace

const Signature& signature_of(Op op) noexcept { return signatures[static_cast<std::size_t>(op)]; }

std::optional<Op> op_named(std::string_view name) noexcept {
  for (const Signature& signature : signatures) {
    if (signature.name == name) return signature.op;
  }
  return std::nullopt;
}

}  // namespace rapt::expr
