#include "support/twins.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "support/random_call.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

Index modulo(Index a, Index b) { return (a % b + b) % b; }
Index quotient(Index a, Index b) { return (a - modulo(a, b)) / b; }

TensorView integers(Factory& make, const Dims& shape, Index low, Index high) {
  const DType dtype = make.random().pick({DType::i16, DType::i32, DType::i64});
  const auto draw = [&](const Dims&) { return make.random().between(low, high); };
  return make.array(dtype, shape, draw, Strides::broadcast);
}

MutableTensorView floats(Factory& make, const Reach& reach, const Dims& shape) {
  if (reach.is_perturbed) return make.normal(DType::f64, shape, Strides::tangled);
  return make.normal(float_type(make.random()), shape, Strides::broadcast);
}

TensorView gains(Factory& make, const Reach& reach, const Dims& shape) {
  const MutableTensorView table = floats(make, reach, shape);
  for_each_index(shape,
                 [&](const Dims& at) { set(table, at, 0.5 + make.random().fraction() / 2); });
  return table;
}

MaskTwin prefix(Factory& make, const Reach& reach) {
  const TensorView lengths = integers(make, {reach.batch}, 0, reach.tokens / 2);
  return {"prefix", [=](const auto& at) { return at.j <= at.p || at.j < Table(lengths)[at.b]; },
          [=](const Pair& at) {
            return at.j <= at.p || at.j < static_cast<Index>(get(lengths, {at.b}));
          }};
}

MaskTwin chunks(Factory& make, const Reach& /*reach*/) {
  const auto size = make.random().pick<Index>({10, 64, 100});
  return {"chunks", [=](const auto& at) { return floor_div(at.p, size) == floor_div(at.j, size); },
          [=](const Pair& at) { return quotient(at.p, size) == quotient(at.j, size); }};
}

MaskTwin documents(Factory& make, const Reach& reach) {
  const double chance = make.random().pick({0.01, 0.1});
  double document = 0;
  const auto next = [&](const Dims&) { return document += make.random().chance(chance) ? 1 : 0; };
  const TensorView ids =
      make.array(DType::i32, {reach.batch, reach.tokens}, next, Strides::tangled);
  return {"documents",
          [table = Table(ids)](const auto& at) { return table(at.b, at.p) == table(at.b, at.j); },
          [=](const Pair& at) {
            return get(ids, {at.b, modulo(at.p, reach.tokens)}) == get(ids, {at.b, at.j});
          }};
}

MaskTwin window_by_head(Factory& make, const Reach& /*reach*/) {
  const auto step = make.random().pick<Index>({3, 40});
  return {"a window for each head",
          [=](const auto& at) { return abs(at.p - at.j) < step * (at.h + 1); },
          [=](const Pair& at) { return std::abs(at.p - at.j) < step * (at.h + 1); }};
}

MaskTwin scatter(Factory& make, const Reach& reach) {
  const auto draw = [&](const Dims&) { return make.random().chance(0.6); };
  const TensorView bits =
      make.array(DType::boolean, {reach.batch, reach.heads, 7, 13}, draw, Strides::broadcast);
  return {"scatter", [=](const auto& at) { return Table(bits)(at.b, at.h, at.p % 7, at.j % 13); },
          [=](const Pair& at) { return get(bits, {at.b, at.h, modulo(at.p, 7), at.j % 13}) != 0; }};
}

/// Whole tiles are hidden between others that are seen.
MaskTwin checkers(Factory& /*make*/, const Reach& /*reach*/) {
  return {"checkers", [](const auto& at) { return (floor_div(at.p, 50) + (at.j >> 6)) % 2 == 0; },
          [](const Pair& at) { return (quotient(at.p, 50) + at.j / 64) % 2 == 0; }};
}

ScoreTwin relative_bias(Factory& make, const Reach& reach) {
  const auto most = make.random().pick<Index>({3, 20, 100});
  const TensorView bias = floats(make, reach, {reach.heads, 2 * most + 1});
  return {"a relative bias",
          [=](const Expr& s, const auto& at) {
            return s + Table(bias)(at.h, clamp(at.j - at.p, -most, most) + most);
          },
          [=](double s, const Pair& at) {
            const Dims index{at.h, std::clamp(at.j - at.p, -most, most) + most};
            return Modified{s + get(bias, index), 1, {{bias.data, index, 1}}};
          }};
}

ScoreTwin cap(Factory& /*make*/, const Reach& /*reach*/) {
  return {"a cap", [](const Expr& s, const auto& /*at*/) { return 3 * tanh(s / 3); },
          [](double s, const Pair& /*at*/) {
            const double slope = std::pow(std::cosh(s / 3), -2);
            return Modified{3 * std::tanh(s / 3), slope, {}, -2 * std::tanh(s / 3) * slope / 3};
          }};
}

ScoreTwin gain_and_key_bias(Factory& make, const Reach& reach) {
  const TensorView gain = gains(make, reach, {reach.heads});
  const TensorView bias = floats(make, reach, {reach.batch, reach.tokens});
  return {"a gain and a key's bias",
          [=](const Expr& s, const auto& at) {
            return s * Table(gain)[at.h] + Table(bias)(at.b, at.j);
          },
          [=](double s, const Pair& at) {
            const double g = get(gain, {at.h});
            return Modified{s * g + get(bias, {at.b, at.j}),
                            g,
                            {{gain.data, {at.h}, s, 1}, {bias.data, {at.b, at.j}, 1}}};
          }};
}

ScoreTwin hiding(Factory& /*make*/, const Reach& /*reach*/) {
  return {"hiding",
          [](const Expr& s, const auto& at) {
            return where(at.j % 5 == 0 || (at.p + at.h) % 7 == 0, -infinity, s);
          },
          [](double s, const Pair& at) {
            return Modified{at.j % 5 == 0 || (at.p + at.h) % 7 == 0 ? -infinity : s};
          }};
}

/// A scalar, and a table that is read through another, whose entries may be negative.
ScoreTwin kinds_of_key(Factory& make, const Reach& reach) {
  const TensorView gain = gains(make, reach, {});
  const TensorView kinds = integers(make, {reach.tokens}, -4, 3);
  const TensorView bias = floats(make, reach, {4, 4});
  return {"kinds of key",
          [=, kind = Table(kinds)](const Expr& s, const auto& at) {
            return s * Table(gain)() + Table(bias)(kind[at.p], kind[at.j]);
          },
          [=](double s, const Pair& at) {
            const auto kind = [&](Index token) {
              return modulo(static_cast<Index>(get(kinds, {modulo(token, reach.tokens)})), 4);
            };
            const double g = get(gain, {});
            const Dims index{kind(at.p), kind(at.j)};
            return Modified{
                s * g + get(bias, index), g, {{gain.data, {}, s, 1}, {bias.data, index, 1}}};
          }};
}

/// One table read twice, once by the row alone, and not always needed.
ScoreTwin gate(Factory& make, const Reach& reach) {
  const TensorView gates = floats(make, reach, {11});
  return {"a gate",
          [table = Table(gates)](const Expr& s, const auto& at) {
            return s + sigmoid(s) * where(at.j < 11, table[at.j], table[at.p % 11]);
          },
          [=](double s, const Pair& at) {
            const Dims index{at.j < 11 ? at.j : modulo(at.p, 11)};
            const double open = 1 / (1 + std::exp(-s));
            const double g = get(gates, index);
            const double rise = open * (1 - open);
            return Modified{s + open * g,
                            1 + g * rise,
                            {{gates.data, index, open, rise}},
                            g * rise * (1 - 2 * open)};
          }};
}

/// Its arithmetic apart from the score is exact in float32.
ScoreTwin distance(Factory& /*make*/, const Reach& /*reach*/) {
  return {
      "distance",
      [](const Expr& s, const auto& at) { return s - abs(at.p - at.j) / (8 << (at.h + at.b) % 4); },
      [](double s, const Pair& at) {
        const auto halvings = static_cast<int>(3 + (at.h + at.b) % 4);
        return Modified{s - std::ldexp(std::abs(at.p - at.j), -halvings)};
      }};
}

}  // namespace

// NOLINTBEGIN(misc-const-correctness): the check cannot see through the function pointers.
MaskTwin mask_twin(Factory& make, int kind, const Reach& reach) {
  constexpr std::array kinds = {prefix, chunks, documents, window_by_head, scatter, checkers};
  static_assert(kinds.size() == mask_kinds);
  return kinds.at(kind)(make, reach);
}

ScoreTwin score_twin(Factory& make, int kind, const Reach& reach) {
  constexpr std::array kinds = {relative_bias, cap,  gain_and_key_bias, hiding,
                                kinds_of_key,  gate, distance};
  static_assert(kinds.size() == score_kinds);
  return kinds.at(kind)(make, reach);
}
// NOLINTEND(misc-const-correctness)

}  // namespace rapt::test
