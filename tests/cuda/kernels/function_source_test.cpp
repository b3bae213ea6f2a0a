// A function's source is printed once for each form, and what is kept is never stale.

#include <gtest/gtest.h>

#include <set>

#include "base/element.hpp"
#include "cuda/jit/function_text.hpp"
#include "rapt/error.hpp"
#include "support/factory.hpp"
#include "support/random_function.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;
using cuda::FunctionPlan;
using expr::Graph;
using expr::Id;
using expr::Node;
using expr::Op;

void mutate(Node& node, Id id, Index tables, Random& random) {
  if (node.op == Op::constant) {
    node.value = {random.pick<Index>({0, 1, -3, Index{1} << 32, Index{1} << 40}),
                  random.pick({0.0, -0.0, 2.5})};
  } else if (node.op == Op::convert) {
    node.dtype = is_float(node.dtype) ? DType::bf16 : DType::i16;
  } else if (!node.operands.empty() && random.chance(0.5)) {
    *(node.operands.end() - 1) = static_cast<Id>(random.between(0, id - 1));
  } else if (node.op == Op::read) {
    node.table = static_cast<int>(random.between(0, tables - 1));
  } else if (node.op < Op::chain) {
    node.op = static_cast<Op>(static_cast<int>(node.op) + 1);
  }
}

/// The same function with one small change, or none. It throws if the result is ill typed.
Graph mutated(const Graph& function, Random& random) {
  Graph result;
  for (TensorView table : function.tables()) {
    if (random.chance(0.8)) table.device = {DeviceKind::cuda, 0};
    if (random.chance(0.1)) table.dtype = is_float(table.dtype) ? DType::f16 : DType::i8;
    result.add_table(table);
  }
  const Index changed = random.between(0, function.size());
  for (Id id = 0; id < function.size(); ++id) {
    Node node = function[id];
    if (id == changed) mutate(node, id, std::ssize(function.tables()), random);
    result.copy(node, node.operands);
  }
  return result;
}

/// Near twins are what a key that leaves something out would confuse.
TEST(FunctionSources, AreWhatThePrinterWouldGiveNow) {
  Random random(0);
  std::set<const std::string*> sources;
  for (int n = 0; n < 60; ++n) {
    const bool is_mask = n % 2 == 0;
    const RandomFunction original = random_function(
        random, {.kind = is_mask ? FunctionRecipe::Kind::mask : FunctionRecipe::Kind::score,
                 .may_fault = true,
                 .depth = 2});
    for (int turn = 0; turn < 100; ++turn) {
      Graph function;
      try {
        function = mutated(original.graph(), random);
      } catch (const Error&) {
        continue;
      }
      if (!is_mask) function = for_scores_of(expr::Type::f32, function);
      const FunctionPlan plan(function, random.pick({0, 0, 0, 4}), random.chance(0.2));
      std::vector<bool> tables;
      for (const TensorView& table : function.tables()) {
        tables.push_back(is_float(table.dtype) && random.chance(0.5));
      }
      const std::vector<bool>* const wanted = random.chance(0.5) ? &tables : nullptr;
      const std::string& kept =
          is_mask ? mask_source(function, plan) : score_source(function, plan, wanted);
      ASSERT_EQ(kept, is_mask ? print_mask(function, plan) : print_score(function, plan, wanted));
      sources.insert(&kept);
    }
  }
  std::set<std::string> texts;
  for (const std::string* source : sources) texts.insert(*source);
  EXPECT_EQ(texts.size(), sources.size());
  EXPECT_GT(sources.size(), 500U);
}

TEST(FunctionSources, HaveOneFormWhateverTheirLengthsAndTables) {
  Factory make;
  const auto form_for = [&](Index length, Strides strides) {
    TensorView ids = make.normal(DType::i32, {length + 2}, strides);
    ids.device = {DeviceKind::cuda, 0};
    const Function function = [&](Arg, Arg, Arg p, Arg j) {
      return p - j < Expr(length) * 2 - 1 && Table(ids)[j] != length;
    };
    return FunctionPlan(function.graph(), 0, false).form();
  };
  for (const Index length : {0, 77, 5000}) {
    EXPECT_EQ(form_for(length, Strides::tangled), form_for(9, Strides::contiguous));
  }
}

}  // namespace
}  // namespace rapt::test
