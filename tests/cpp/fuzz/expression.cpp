// Mask and score functions, from any text or from a list of operations. Evaluation at a point is
// the definition, and everything else that is made of a function is held to it.
#include <bit>
#include <cmath>
#include <deque>
#include <optional>

#include "cuda/jit/function_text.hpp"
#include "expr/derivative.hpp"
#include "expr/text_form.hpp"
#include "fuzz/target.hpp"
#include "rapt/rapt.hpp"
#include "support/bounds.hpp"
#include "support/random_function.hpp"

namespace rapt::test {
namespace {

using expr::Graph;
using expr::Id;
using expr::Op;
using expr::Outcome;
using expr::Type;

/// An input is this many bytes for the tables and the uses, and then the function.
constexpr std::size_t setting_bytes = 48;
constexpr Id most_nodes = 60;

DType computable_type(Choices& choose) {
  return choose.pick({DType::i64, DType::f32, DType::boolean, DType::f64, DType::i32, DType::i16,
                      DType::i8, DType::u8, DType::u16, DType::u32, DType::f16, DType::bf16});
}

struct Tables {
  std::deque<std::vector<std::int64_t>> memory;
  std::vector<TensorView> views;

  explicit Tables(Choices& choose) {
    Random random(choose.byte());
    for (const int rank : {1, 1, 2, 0}) {
      const DType dtype = computable_type(choose);
      Dims shape;
      for (int axis = 0; axis < rank; ++axis) shape.push_back(choose.below(rank == 1 ? 100 : 12));
      const bool is_empty = std::find(shape.begin(), shape.end(), 0) != shape.end();
      views.push_back(is_empty ? TensorView(nullptr, dtype, shape, shape)
                               : random_table(random, dtype, shape, false, memory.emplace_back()));
    }
  }
};

/// Converts operands as it must, so that every list of operations gives a function.
class Composer {
 public:
  Composer(Choices choices, std::span<const TensorView> tables) : choose_(choices) {
    for (const TensorView& table : tables) graph_.add_table(table);
    for (const Op op : {Op::batch, Op::head, Op::query, Op::key}) graph_.argument(op);
  }

  std::string compose() {
    while (!choose_.rest().empty() && graph_.size() < most_nodes)
      add(Op(choose_.below(operations)));
    return expr::print(expr::pruned(graph_, graph_.size() - 1));
  }

 private:
  static constexpr int operations = static_cast<int>(Op::chain) + 1;

  Id earlier() { return graph_.size() - 1 - choose_.below(graph_.size()); }
  Id as(Type type, Id x) {
    return graph_[x].type == type ? x : graph_.convert(x, expr::dtype_of(type));
  }

  Id add(Op op) {
    if (op == Op::score) return graph_.score();
    if (op == Op::constant) return graph_.constant(Type::f64, {.real = choose_.real()});
    if (op == Op::batch) return graph_.integer(choose_.integer());
    if (op < Op::score) return graph_.argument(op);
    if (op == Op::read) {
      const int table = choose_.below(std::ssize(graph_.tables()));
      std::vector<Id> indices(graph_.tables()[table].rank());
      for (Id& index : indices) index = as(Type::integer, earlier());
      return graph_.read(table, indices);
    }
    const Id x = earlier();
    if (op == Op::convert) return graph_.convert(x, computable_type(choose_));
    const expr::Signature& signature = expr::signature_of(op);
    const Type type = nearest(graph_[x].type, signature.takes);
    if (signature.operands == 1) return graph_.apply(op, {as(type, x)});
    if (signature.operands == 2) return graph_.apply(op, {as(type, x), as(type, earlier())});
    return graph_.apply(op, {as(Type::boolean, earlier()), as(type, x), as(type, earlier())});
  }

  static Type nearest(Type type, expr::Takes takes) {
    switch (takes) {
      case expr::Takes::anything: return type;
      case expr::Takes::bits: return expr::is_real(type) ? Type::integer : type;
      case expr::Takes::integers: return Type::integer;
      case expr::Takes::numbers: return type == Type::boolean ? Type::integer : type;
      default: return expr::is_real(type) ? type : Type::f32;
    }
  }

  Choices choose_;
  Graph graph_;
};

Index inside(Random& random, Range range) {
  return range.begin +
         random.pick<Index>({0, range.size() - 1, random.between(0, range.size() - 1)});
}

void check_bounds(const Graph& graph, const expr::Region& region, double score, Random& random) {
  expr::TableExtremes extremes(graph);
  const expr::NormalForm form(graph, region, random.chance(0.7) ? &extremes : nullptr,
                              expr::Faults::tracked);
  for (int sample = 0; sample < 6; ++sample) {
    require(holds(form, {inside(random, region.batches), inside(random, region.heads),
                         inside(random, region.queries), inside(random, region.keys), score}),
            "bounds hold every value and fault");
  }
}

void check_block_mask(const Function& function, Index queries, Index keys, Random& random) {
  std::vector<Outcome> outcomes(function.graph().size());
  const auto answer = [&](Index pair) {
    return expr::evaluate(
        function.graph(),
        {pair / keys / queries / 2, pair / keys / queries % 2, pair / keys % queries, pair % keys},
        outcomes);
  };
  const Index pairs = 4 * queries * keys;
  try {
    const BlockMask built(function, queries, keys, {2, 2});
    const std::vector<BlockKind> kinds = BlockMask::load(built.bytes()).blocks(1, 1);
    for (int sample = 0; sample < 24; ++sample) {
      const Index pair = inside(random, {0, pairs});
      require(answer(pair).fault == Outcome::sound, "a mask with a fault is refused");
      require((kinds[pair] == BlockKind::full) == (answer(pair).value.integer != 0),
              "a block mask has its function's answers");
    }
  } catch (const Error&) {
    Index pair = 0;
    while (pair < pairs && answer(pair).fault == Outcome::sound) ++pair;
    require(pair < pairs, "a mask without a fault is built");
  }
}

std::vector<bool> float_tables(const Graph& graph) {
  std::vector<bool> wanted;
  for (const TensorView& table : graph.tables()) {
    wanted.push_back(expr::is_real(expr::type_of(table.dtype)));
  }
  return wanted;
}

void check_derivative(const Graph& function, const expr::Region& region) {
  const expr::Derivative derivative = expr::differentiate(function, float_tables(function));
  std::vector<Outcome> outcomes(derivative.graph.size());
  // The answer's gradient is a score too, so this point makes it 0.
  expr::evaluate(derivative.graph, {0, 0, region.queries.begin, region.keys.begin, 0}, outcomes);
  const auto is_zero = [&](Id id) { return outcomes[id].value.real == 0; };
  require(is_zero(derivative.by_score), "a gradient of 0 gives the score none");
  for (const expr::Derivative::Term& term : derivative.by_reads) {
    require(is_zero(term.gradient), "a gradient of 0 gives a table none");
  }
}

void check_device_text(Graph graph, bool is_mask) {
  for (TensorView& table : graph.tables()) table.device = {DeviceKind::cuda, 0};
  const cuda::FunctionPlan plan(graph, 0, graph.size() % 2 == 0);
  const std::vector<bool> wanted = float_tables(graph);
  const std::string source =
      is_mask ? cuda::print_mask(graph, plan) : cuda::print_score(graph, plan, &wanted);
  require(std::ranges::count(source, '(') == std::ranges::count(source, ')') &&
              std::ranges::count(source, '{') == std::ranges::count(source, '}'),
          "the source for a GPU is whole");
}

/// Kernels estimate the other operations, and may divide by multiplying.
bool is_exact(const expr::Node& node) {
  return !expr::is_real(node.type) || node.op == Op::chain ||
         (node.op != Op::power && node.op != Op::divide && node.op <= Op::sqrt);
}

/// Kernels flush these to zero.
bool is_subnormal(const Outcome& outcome) {
  return outcome.value.real != 0 && std::abs(outcome.value.real) < 0x1p-126;
}

/// Each row sees one key, whose score is the row's bias, so its lse is the function's answer.
template <class Real>
void check_lowered(const Function& function, const expr::Region& region, double score,
                   const std::string& backend, Random& random) {
  const Index rows = std::min<Index>(region.queries.size(), 27);
  const Index keys = std::min<Index>(region.keys.size(), 66);
  const Graph graph = expr::for_scores_of(expr::type_of(dtype_of<Real>()), function.graph());
  std::vector<Outcome> outcomes(graph.size());
  std::vector<Real> scores(2 * rows);
  std::vector<std::uint8_t> shown(scores.size() * keys);
  std::vector<Outcome> answers;
  bool is_comparable = std::ranges::all_of(graph.nodes(), is_exact);
  for (Index row = 0; row < 2 * rows; ++row) {
    const Index key = inside(random, {0, keys});
    shown[row * keys + key] = 1;
    scores[row] = static_cast<float>(row % 2 == 0 ? score : random.normal());
    answers.push_back(expr::evaluate(
        graph, {0, row / rows, region.queries.begin + row % rows, key, scores[row]}, outcomes));
    is_comparable &= std::ranges::none_of(outcomes, is_subnormal);
  }
  const bool has_fault = std::ranges::any_of(
      answers, [](const Outcome& answer) { return answer.fault != Outcome::sound; });

  const Real zero = 0;
  const TensorView q(&zero, {rows, 2, 1}, {0, 0, 0});
  const TensorView kv(&zero, {keys, 1, 1}, {0, 0, 0});
  std::vector<Real> out(scores.size());
  std::vector<Real> lse(scores.size());
  std::vector<Real> statistics(2 * scores.size());
  const MutableTensorView out_view(out.data(), {rows, 2, 1});
  const MutableTensorView statistics_view(statistics.data(), {2, rows, 2});
  const Options options{
      .q_start = region.queries.begin,
      .mask = TensorView(shown.data(), DType::boolean, {2, rows, keys}, {rows * keys, keys, 1}),
      .bias = {TensorView(scores.data(), {2, rows, 1})},
      .score_mod = function,
      .lse = MutableTensorView(lse.data(), {2, rows}),
      .statistics = statistics_view,
      .backend = backend};
  try {
    attention(q, kv, kv, out_view, options);
  } catch (const Error&) {
    require(has_fault || !is_comparable, "kernels find no fault where there is none");
    return;
  }
  require(!has_fault || !is_comparable, "kernels find a visible fault");
  for (std::size_t row = 0; row < lse.size() && is_comparable; ++row) {
    const double answer = answers[row].value.real;
    require(std::isfinite(answer) ? lse[row] == answer : !std::isfinite(lse[row]),
            "kernels give the function's answer");
  }

  std::deque<std::vector<Real>> memory;
  const auto gradient_like = [&](const TensorView& array) {
    Index count = 1;
    for (const Index size : array.shape) count *= size;
    return MutableTensorView(memory.emplace_back(count).data(), array.shape);
  };
  Gradients gradients{.out = q, .lse = TensorView(scores.data(), {2, rows})};
  gradients.bias.emplace_back(gradient_like(options.bias[0]));
  for (const bool is_wanted : float_tables(graph)) {
    const TensorView& table = graph.tables()[gradients.tables.size()];
    gradients.tables.push_back(is_wanted ? std::optional(gradient_like(table)) : std::nullopt);
  }
  attention_backward(q, kv, kv, {out_view, statistics_view}, gradients, options);
}

Range range_from(Choices& choose, Index least) {
  const Index begin = std::clamp(choose.integer(), least, max_position - 300);
  return {begin, begin + choose.pick<Index>({3, 1, 9, 30, 66, 130})};
}

void check(const Function& function, Choices& choose) {
  const std::string words = function.text();
  require(Function(words, function.tables()).text() == words, "printed text parses to itself");

  const Graph& graph = function.graph();
  const expr::Region region{
      {0, 2}, {0, 2}, range_from(choose, -max_position), range_from(choose, 0)};
  const double score = choose.real();
  Random random(choose.byte());
  check_bounds(graph, region, score, random);

  if (graph.result().type != Type::boolean) {
    const Type type = choose.one_in(4) ? Type::f64 : Type::f32;
    const Graph scoring = expr::for_scores_of(type, graph);
    check_bounds(scoring, region, score, random);
    check_derivative(scoring, region);
    check_device_text(scoring, false);
    if (type == Type::f64) {
      check_lowered<double>(function, region, score, "cpu-generic", random);
    } else {
      check_lowered<float>(function, region, score, kernels_from(choose), random);
    }
  } else if ((graph.result().uses & expr::uses_score) == 0) {
    check_device_text(graph, true);
    check_block_mask(function, std::min<Index>(region.queries.size(), 66), region.keys.size(),
                     random);
  }
}

}  // namespace

void try_input(Choices choices) {
  if (choices.rest().size() < setting_bytes) return;
  const std::span<const std::byte> body = choices.rest().subspan(setting_bytes);
  const bool is_text = choices.one_in(2);
  const Tables tables(choices);
  if (!is_text) {
    check(Function(Composer(Choices(body), tables.views).compose(), tables.views), choices);
    return;
  }
  std::optional<Function> function;
  try {
    function.emplace(std::string_view(reinterpret_cast<const char*>(body.data()), body.size()),
                     tables.views);
  } catch (const Error&) {
    return;
  }
  check(*function, choices);
}

Bytes seed_input(Random& random) {
  Bytes input = random_bytes(random, setting_bytes);
  Bytes body = random_bytes(random, random.between(4, 60), 0.2);
  Choices choices(input);
  if (choices.one_in(2)) {
    const Tables tables(choices);
    const std::string words = Composer(Choices(body), tables.views).compose();
    const std::span<const std::byte> bytes = std::as_bytes(std::span(words));
    body.assign(bytes.begin(), bytes.end());
  }
  input.insert(input.end(), body.begin(), body.end());
  return input;
}

}  // namespace rapt::test
