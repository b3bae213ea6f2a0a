#include "mask/pass.hpp"

#include "expr/evaluate.hpp"
#include "mask/lanes.hpp"

namespace rapt::mask {
namespace {

using expr::Id;
using expr::Node;
using expr::Op;
using expr::Type;
using expr::Value;

/// A node at work, with integers of type Int.
template <class Int>
class Work {
 public:
  Work(const Pass& pass, Id id) : pass_(pass), node_(pass.function[id]), out_(pass.values[id]) {}

  void set_constant(Value value) {
    if (node_.type == Type::boolean) {
      out_.bits[0] = all_bits_if(value.integer != 0);
    } else if (node_.type == Type::integer) {
      *out_.lanes_of<Int>(0) = static_cast<Int>(value.integer);
    } else {
      *out_.lanes_of<double>(0) = value.real;
    }
  }

  void compute(Range lines) {
    switch (node_.op) {
      case Op::constant: return set_constant(node_.value);
      case Op::batch: return set_constant({.integer = pass_.block.batch});
      case Op::head: return set_constant({.integer = pass_.block.head});
      case Op::query: return count(left_edge, pass_.block.positions.begin + corner_lane, -1);
      case Op::key: return count(0, pass_.block.first_key, 1);
      default: break;
    }
    if (is_logic()) {
      compute_logic(lines);
    } else if (node_.op == Op::read) {
      TableRead table(pass_.function.tables()[node_.table]);
      compute_lines(lines, [&](Index line) { read(table, line); });
    } else {
      compute_lines(lines, [&](Index line) { compute_line(line); });
    }
  }

 private:
  int operand_count() const { return static_cast<int>(node_.operands.size()); }
  /// A number past the last operand's names the last again.
  Id operand_id(int n) const {
    return n < operand_count() ? node_.operands[n] : node_.operands.back();
  }
  const NodeValues& operand(int n) const { return pass_.values[operand_id(n)]; }
  Type type_of_operand(int n) const { return pass_.function[operand_id(n)].type; }

  void count(Index line, Index first, int step) {
    using Bits = std::make_unsigned_t<Int>;
    lanes::fill(out_.lanes_of<Int>(line), [=](int lane) {
      return static_cast<Bits>(first) + static_cast<Bits>(step * lane);
    });
  }

  bool is_logic() const {
    return node_.type == Type::boolean && node_.op != Op::read &&
           type_of_operand(0) == Type::boolean;
  }

  void compute_logic(Range lines) {
    const LineWords& a = operand(0).bits;
    const LineWords& b = operand(1).bits;
    const LineWords& c = operand(2).bits;
    const auto each = [&](const auto& compute) {
      for (Index line = lines.begin; line < lines.end; ++line) out_.bits[line] = compute(line);
    };
    switch (node_.op) {
      case Op::bit_not: return each([&](Index n) { return ~a[n]; });
      case Op::bit_and: return each([&](Index n) { return a[n] & b[n]; });
      case Op::bit_or: return each([&](Index n) { return a[n] | b[n]; });
      case Op::bit_xor:
      case Op::not_equal: return each([&](Index n) { return a[n] ^ b[n]; });
      case Op::equal: return each([&](Index n) { return ~(a[n] ^ b[n]); });
      case Op::less: return each([&](Index n) { return ~a[n] & b[n]; });
      case Op::less_equal: return each([&](Index n) { return ~a[n] | b[n]; });
      case Op::where: return each([&](Index n) { return (a[n] & b[n]) | (~a[n] & c[n]); });
      default: return each([&](Index n) { return a[n]; });  // convert and detach
    }
  }

  /// The rows, after the first of `rows`, on which an operand is as on the row above.
  Word repeats_of(int n, Range rows) const {
    const NodeValues& values = operand(n);
    const Type type = type_of_operand(n);
    const auto rows_where = [=](const auto& test) {
      Word found = 0;
      for (Index row = rows.begin + 1; row < rows.end; ++row) found |= Word{test(row)} << row;
      return found;
    };
    if (values.variation == Variation::none || values.variation == Variation::by_key) {
      return ~Word{0};
    }
    if (type == Type::boolean) {
      return rows_where([&](Index row) { return values.bits[row] == values.bits[row - 1]; });
    }
    if (values.variation == Variation::by_pair) return values.repeats;
    if (values.variation == Variation::by_diagonal || type != Type::integer) return 0;
    const Int* top = values.lanes_of<Int>(0);
    return rows_where([=](Index row) { return top[-row] == top[1 - row]; });
  }

  /// Rows often repeat, as in doc[p] == doc[j] or table[p // 16, j // 16], and are then copied.
  template <class Compute>
  void compute_lines(Range lines, const Compute& compute) {
    Word repeats = 0;
    if (out_.variation == Variation::by_pair) {
      repeats = ~first_bits(lines.begin + 1);
      for (int n = 0; n < operand_count() && repeats != 0; ++n) repeats &= repeats_of(n, lines);
      out_.repeats = repeats;
    }
    for (Index line = lines.begin; line < lines.end; ++line) {
      if (line <= 0 || ((repeats >> line) & 1) == 0) {
        compute(line);
        continue;
      }
      if (node_.type == Type::boolean) {
        out_.bits[line] = out_.bits[line - 1];
      } else if (node_.type == Type::integer) {
        copy_line(out_.lanes_of<Int>(line - 1), line);
      } else {
        copy_line(out_.lanes_of<double>(line - 1), line);
      }
    }
  }

  template <class T>
  void copy_line(const T* from, Index line) {
    lanes::fill(out_.lanes_of<T>(line), [=](int lane) { return from[lane]; });
  }

  void compute_line(Index line) {
    const Type type = type_of_operand(node_.op == Op::where ? 1 : 0);
    if (type == Type::boolean) {
      return node_.type == Type::integer ? convert_bits<Int>(line) : convert_bits<double>(line);
    }
    const bool done = type == Type::integer ? compute_from<Int>(line) : compute_from<double>(line);
    if (!done) compute_by_definition(line);
  }

  template <class T>
  void convert_bits(Index line) {
    const Word bits = operand(0).bits[line];
    lanes::fill(out_.lanes_of<T>(line), [=](int lane) { return (bits >> lane & 1) != 0; });
  }

  template <class T>
  const T* lanes_of_operand(int n, Index line, std::array<T, lanes::count>& spare) const {
    const auto [values, is_single] = operand(n).template operand<T>(line);
    if (!is_single) return values;
    spare.fill(*values);
    return spare.data();
  }

  /// Takes operands of type T. Returns false if the operation has no loop for them.
  template <class T>
  bool compute_from(Index line) {
    std::array<T, lanes::count> spare_a;
    std::array<T, lanes::count> spare_b;
    const int first = node_.op == Op::where ? 1 : 0;
    const T* a = lanes_of_operand(first, line, spare_a);
    const T* b = first + 1 < operand_count() ? lanes_of_operand(first + 1, line, spare_b) : a;
    if (node_.op == Op::convert) return convert(a, line);
    if (is_comparison(node_.op)) {
      out_.bits[line] = lanes::compare(node_.op, a, b);
      return true;
    }
    T* out = out_.lanes_of<T>(line);
    if (node_.op == Op::where) {
      lanes::select(operand(0).bits[line], a, b, out);
      return true;
    }
    // In float64, pow need not round as the product does.
    const bool is_square = node_.op == Op::power && node_.type != Type::f64 &&
                           operand(1).variation == Variation::none && b[0] == 2;
    if (!(is_square ? lanes::apply(Op::multiply, a, a, out) : lanes::apply(node_.op, a, b, out))) {
      return false;
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (node_.type == Type::f32) lanes::round_to_float32(out);
    }
    return true;
  }

  template <class T>
  bool convert(const T* from, Index line) {
    if (node_.dtype == DType::boolean) {
      out_.bits[line] = ~lanes::zeros(from);
    } else if (node_.dtype == DType::f32) {
      lanes::fill(out_.lanes_of<double>(line),
                  [=](int lane) { return static_cast<float>(from[lane]); });
    } else if (node_.dtype == DType::f64) {
      lanes::fill(out_.lanes_of<double>(line), [=](int lane) { return from[lane]; });
    } else if (std::is_integral_v<T> && node_.dtype == DType::i64) {
      copy_line(from, line);
    } else if (std::is_integral_v<T> && node_.dtype == DType::i32) {
      lanes::fill(out_.lanes_of<T>(line),
                  [=](int lane) { return static_cast<std::int32_t>(from[lane]); });
    } else {
      return false;
    }
    return true;
  }

  void read(TableRead& entries, Index line) {
    std::array<Operand<Int>, Dims::capacity> indices;
    for (int n = 0; n < operand_count(); ++n) indices[n] = operand(n).template operand<Int>(line);
    entries.read(indices.data());
    if (node_.type == Type::boolean) {
      out_.bits[line] = entries.bits();
    } else if (node_.type == Type::integer) {
      entries.numbers(out_.lanes_of<Int>(line));
    } else {
      entries.numbers(out_.lanes_of<double>(line));
    }
  }

  Value value_of_operand(int n, Index line, int lane) const {
    const auto at = [=](auto numbers) { return numbers.values[numbers.is_single ? 0 : lane]; };
    if (type_of_operand(n) == Type::integer) {
      return {.integer = at(operand(n).template operand<Int>(line))};
    }
    return {.real = at(operand(n).template operand<double>(line))};
  }

  /// Serves the operations on numbers that masks rarely use.
  void compute_by_definition(Index line) {
    const int lanes_read = out_.variation == Variation::none ? 1 : lanes::count;
    for (int lane = 0; lane < lanes_read; ++lane) {
      std::array<Value, 2> operands{};
      for (int n = 0; n < operand_count(); ++n) operands[n] = value_of_operand(n, line, lane);
      const Value value =
          expr::apply(node_, type_of_operand(0), std::span(operands).first(operand_count()));
      if (node_.type == Type::integer) {
        out_.lanes_of<Int>(line)[lane] = static_cast<Int>(value.integer);
      } else {
        out_.lanes_of<double>(line)[lane] = value.real;
      }
    }
  }

  const Pass& pass_;
  const Node& node_;
  NodeValues& out_;
};

}  // namespace

void set_constant(const Pass& pass, Id id, Value value) noexcept {
  if (pass.is_narrow) {
    Work<std::int32_t>(pass, id).set_constant(value);
  } else {
    Work<std::int64_t>(pass, id).set_constant(value);
  }
}

void compute(const Pass& pass, Id id, Range lines) noexcept {
  if (pass.is_narrow) {
    Work<std::int32_t>(pass, id).compute(lines);
  } else {
    Work<std::int64_t>(pass, id).compute(lines);
  }
}

}  // namespace rapt::mask
