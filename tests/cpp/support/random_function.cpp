#include "support/random_function.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "base/element.hpp"
#include "expr/graph.hpp"
#include "expr/text_form.hpp"

namespace rapt::test {
namespace {

using expr::Id;
using expr::Op;
using expr::Type;

Index extreme_integer(Random& random) {
  const auto edge =
      random.pick<Index>({INT64_MAX - 2, INT64_MIN + 2, Index{1} << 62, Index{1} << 32, INT32_MAX,
                          INT32_MIN, Index{1} << 24, 0x5555555555555555, 63});
  return edge + random.between(-2, 2);
}

double extreme_real(Random& random) {
  using Limits = std::numeric_limits<double>;
  return random.pick({1.0, -1.0}) * random.pick({0.0, Limits::infinity(), Limits::quiet_NaN(),
                                                 1e308, 3e38, 0x1p63, 65504.0, 1e-40, 1e-310});
}

/// Unless it is `extreme`, an integer entry is `usual`.
std::array<std::byte, 8> random_entry(Random& random, DType dtype, Index usual, bool extreme) {
  std::array<std::byte, 8> entry{};
  if (is_float(dtype)) {
    write_float(entry.data(), dtype, extreme ? extreme_real(random) : random.normal());
  } else {
    const Index value = dtype == DType::boolean ? usual & 1
                        : extreme               ? extreme_integer(random)
                                                : usual;
    std::memcpy(entry.data(), &value, entry.size());  // The low bytes come first.
  }
  return entry;
}

class Generator {
 public:
  Generator(Random& random, const FunctionRecipe& recipe) : random_(random), recipe_(recipe) {}

  RandomFunction generate() {
    Id answer = 0;
    if (recipe_.kind == FunctionRecipe::Kind::mask) {
      answer = any(Type::boolean, recipe_.depth);
    } else {
      answer = graph_.apply(Op::add, {any(Type::f32, recipe_.depth), graph_.score()});
    }
    const expr::Graph graph = expr::pruned(graph_, answer);
    return {Function(expr::print(graph), graph.tables()),
            std::make_shared<const std::vector<std::vector<std::int64_t>>>(std::move(memory_))};
  }

 private:
  /// Operands are drawn within braces, which fix their order for every compiler.
  Id any(Type type, int depth) {
    std::vector<Id>& known = known_[static_cast<std::size_t>(type)];
    if (depth < recipe_.depth && !known.empty() && random_.chance(0.12)) {
      return known[random_.between(0, std::ssize(known) - 1)];
    }
    known.push_back(fresh(type, depth));
    return known.back();
  }

  Id fresh(Type type, int depth) {
    if (depth <= 0) return leaf(type);
    if (random_.chance(0.15)) return read(type, depth - 1);
    if (random_.chance(0.08)) {
      return graph_.apply(
          Op::where, {any(Type::boolean, depth - 1), any(type, depth - 1), any(type, depth - 1)});
    }
    if (random_.chance(0.1)) return conversion(type, depth - 1);
    if (type == Type::boolean) return truth(depth - 1);
    if (type == Type::integer) return integer(depth - 1);
    return recipe_.smooth ? smooth_real(type, depth - 1) : real(type, depth - 1);
  }

  Id leaf(Type type) {
    if (type == Type::boolean) return truth(0);
    if (random_.chance(0.2)) return constant(type);
    if (type == Type::integer) {
      return graph_.argument(random_.pick(
          {Op::batch, Op::head, Op::query, Op::query, Op::query, Op::key, Op::key, Op::key}));
    }
    if (recipe_.kind == FunctionRecipe::Kind::score && random_.chance(0.5)) {
      return type == Type::f32 ? graph_.score() : graph_.convert(graph_.score(), DType::f64);
    }
    return from_integer(type, leaf(Type::integer));
  }

  Id constant(Type type) {
    const bool extreme = random_.chance(0.12);
    if (type == Type::integer) {
      if (extreme) return graph_.integer(extreme_integer(random_));
      return graph_.integer(random_.chance(0.5)
                                ? random_.between(-3, 8)
                                : random_.between(-recipe_.length / 4, recipe_.length));
    }
    if (recipe_.smooth) return number(type, 4 * random_.fraction() - 2);
    if (extreme) return number(type, extreme_real(random_));
    return number(type, random_.chance(0.5) ? static_cast<double>(random_.between(-6, 8)) / 2
                                            : 30 * random_.normal());
  }

  Id number(Type type, double value) {
    const Id wide = graph_.constant(Type::f64, {.real = value});
    return type == Type::f64 ? wide : graph_.convert(wide, DType::f32);
  }

  Id from_integer(Type type, Id x) {
    if (!recipe_.smooth) return graph_.convert(x, expr::dtype_of(type));
    const Id small =
        graph_.convert(graph_.apply(Op::remainder, {x, graph_.integer(13)}), expr::dtype_of(type));
    return graph_.apply(Op::multiply, {small, number(type, 0.125)});
  }

  /// The type of a value that is compared, or made an integer.
  Type stepped_type() {
    if (recipe_.smooth || random_.chance(0.7)) return Type::integer;
    return random_.pick({Type::f32, Type::f32, Type::f64, Type::boolean});
  }

  DType dtype_for(Type type) {
    if (type == Type::f32) return random_.pick({DType::f32, DType::f32, DType::f16, DType::bf16});
    if (type != Type::integer) return expr::dtype_of(type);
    return random_.pick({DType::i64, DType::i64, DType::i32, DType::i32, DType::i16, DType::i8,
                         DType::u8, DType::u16, DType::u32});
  }

  Id conversion(Type type, int depth) {
    const Type from = expr::is_real(type)
                          ? random_.pick({Type::boolean, Type::integer, Type::f32, Type::f64})
                          : stepped_type();
    const Id x = any(from, depth);
    if (!recipe_.smooth || !expr::is_real(type)) return graph_.convert(x, dtype_for(type));
    return from == Type::integer ? from_integer(type, x) : graph_.convert(x, expr::dtype_of(type));
  }

  /// A second operand, which in real functions is often a constant.
  Id second(Type type, int depth) {
    return type != Type::boolean && random_.chance(0.45) ? constant(type) : any(type, depth);
  }

  Id truth(int depth) {
    if (depth > 0 && random_.chance(0.45)) {
      const Op op = random_.pick(
          {Op::bit_and, Op::bit_and, Op::bit_or, Op::bit_or, Op::bit_xor, Op::bit_not});
      return operation(op, Type::boolean, depth);
    }
    const Op op = random_.pick(
        {Op::less, Op::less, Op::less_equal, Op::less_equal, Op::equal, Op::not_equal});
    return operation(op, stepped_type(), depth);
  }

  Id operation(Op op, Type type, int depth) {
    const Id first = any(type, depth);
    if (expr::signature_of(op).operands == 1) return graph_.apply(op, {first});
    return graph_.apply(op, {first, second(type, depth)});
  }

  Id integer(int depth) {
    if (random_.chance(0.25)) {
      const Id dividend = any(Type::integer, depth);
      Id divisor = second(Type::integer, depth);
      if (!recipe_.may_fault) {
        const Id is_zero = graph_.apply(Op::equal, {divisor, graph_.integer(0)});
        divisor = graph_.apply(Op::where, {is_zero, graph_.integer(1), divisor});
      }
      return graph_.apply(random_.pick({Op::floor_divide, Op::remainder}), {dividend, divisor});
    }
    const Op op = random_.chance(0.5)
                      ? random_.pick({Op::add, Op::subtract, Op::subtract, Op::multiply, Op::abs})
                      : random_.pick({Op::negate, Op::minimum, Op::maximum, Op::power, Op::bit_not,
                                      Op::bit_and, Op::bit_or, Op::bit_xor, Op::shift_left,
                                      Op::shift_right, Op::detach});
    return operation(op, Type::integer, depth);
  }

  Id real(Type type, int depth) {
    const Op last = random_.chance(0.5) ? Op::divide : Op::chain;
    const auto op =
        static_cast<Op>(random_.between(static_cast<Index>(Op::negate), static_cast<Index>(last)));
    return operation(op, type, depth);
  }

  /// Each function gets an operand from a part of its domain where it is not steep.
  Id smooth_real(Type type, int depth) {
    const Id x = any(type, depth);
    const auto bounded = [&](Id y) { return graph_.apply(Op::tanh, {y}); };
    const auto positive = [&](Id y) {
      return graph_.apply(Op::add, {bounded(y), number(type, 2)});
    };
    switch (random_.between(0, 7)) {
      case 0:
      case 1: return graph_.apply(random_.pick({Op::add, Op::subtract}), {x, second(type, depth)});
      case 2: return graph_.apply(Op::multiply, {x, bounded(second(type, depth))});
      case 3: return graph_.apply(Op::divide, {x, positive(second(type, depth))});
      case 4: return graph_.apply(Op::power, {positive(x), bounded(second(type, depth))});
      case 5: return graph_.apply(random_.pick({Op::exp, Op::exp2, Op::expm1}), {bounded(x)});
      case 6:
        return graph_.apply(random_.pick({Op::sqrt, Op::log, Op::log2, Op::log1p}), {positive(x)});
      default:
        return graph_.apply(
            random_.pick({Op::negate, Op::tanh, Op::sigmoid, Op::erf, Op::sin, Op::cos, Op::atan}),
            {x});
    }
  }

  Id index_into(Index size, int depth) {
    const Id index = any(Type::integer, random_.chance(0.6) ? 0 : depth);
    if (recipe_.may_fault && random_.chance(0.5)) return index;
    if (random_.chance(0.5)) return graph_.apply(Op::remainder, {index, graph_.integer(size)});
    const Id raised = graph_.apply(Op::maximum, {index, graph_.integer(-size)});
    return graph_.apply(Op::minimum, {raised, graph_.integer(size - 1)});
  }

  Id read(Type type, int depth) {
    const int rank = random_.pick({0, 1, 1, 1, 1, 2, 2, 3});
    const Index longest = rank == 1   ? recipe_.length * 3 / 2
                          : rank == 2 ? std::min<Index>(recipe_.length, 80)
                                      : 12;
    Dims shape;
    std::vector<Id> indices;
    for (int axis = 0; axis < rank; ++axis) {
      shape.push_back(random_.between(1, std::max<Index>(longest, 1)));
      indices.push_back(index_into(shape[axis], depth));
    }
    const bool tame = recipe_.smooth || random_.chance(0.7);
    const TensorView table =
        random_table(random_, dtype_for(type), shape, tame, memory_.emplace_back());
    return graph_.read(graph_.add_table(table), indices);
  }

  Random& random_;
  FunctionRecipe recipe_;
  expr::Graph graph_;
  std::array<std::vector<Id>, 4> known_;
  std::vector<std::vector<std::int64_t>> memory_;
};

}  // namespace

RandomFunction random_function(Random& random, const FunctionRecipe& recipe) {
  return Generator(random, recipe).generate();
}

TensorView random_table(Random& random, DType dtype, const Dims& shape, bool tame,
                        std::vector<std::int64_t>& memory) {
  Dims strides = shape;
  Index count = 1;
  Index origin = 0;
  const bool row_major = random.chance(0.8);
  for (int n = 0; n < shape.size(); ++n) {
    const int axis = row_major ? shape.size() - 1 - n : n;
    const auto step = random.pick<Index>({1, 1, 1, 1, 1, 1, 1, 2, -1, 0});
    strides[axis] = step * count;
    if (step < 0) origin += (shape[axis] - 1) * count;
    if (step != 0) count *= std::abs(step) * shape[axis];
  }
  const Index bytes = size_of(dtype);
  memory.assign((count * bytes + 7) / 8, 0);
  auto* entries = reinterpret_cast<std::byte*>(memory.data());
  const auto longest_run = random.pick<Index>({1, 10, 150});
  const bool rises = random.chance(0.5);
  Index integer = 0;
  for (Index n = 0; n < count;) {
    const bool extreme = !tame && random.chance(0.05);
    integer = rises ? integer + 1 : random.between(-20, 100);
    const std::array<std::byte, 8> entry = random_entry(random, dtype, integer, extreme);
    for (const Index end = std::min(n + random.between(1, longest_run), count); n < end; ++n) {
      std::memcpy(entries + n * bytes, entry.data(), bytes);
    }
  }
  return {entries + origin * bytes, dtype, shape, strides};
}

}  // namespace rapt::test
