// What a call refuses of its functions before it runs, and the faults that only running finds.
#include <gtest/gtest.h>

#include <cstring>

#include "base/element.hpp"
#include "support/accuracy.hpp"
#include "support/fixtures.hpp"
#include "support/gradients.hpp"
#include "support/views.hpp"

namespace rapt::test {
namespace {

using Arg = const Expr&;

Expr up_to_diagonal(Arg /*b*/, Arg /*h*/, Arg p, Arg j) { return j <= p; }

class FunctionValidation : public testing::Test {
 protected:
  template <class Expected = ArgumentError>
  testing::AssertionResult refuses(const Options& options, std::string_view words) {
    call.options = options;
    const Result result = outputs_for(make, call);
    const auto verdict = throws<Expected>(words, [&] { run_into(result, call, "cpu-generic"); });
    if (is_untouched(result.out)) return verdict;
    return testing::AssertionFailure() << "out was written";
  }

  void explain_with(const Options& options) const { explain(call.q, call.k, call.v, options); }

  Factory make;
  Call call = plain_call(make, {.batch = {2}, .queries = 5, .keys = 7, .heads = {4, 2}});
  const MutableTensorView table = make.normal(DType::f32, {6});
};

TEST_F(FunctionValidation, AMaskIsWrittenInAnyWayThatAnOptionalArrayIs) {
  const MutableTensorView array = make.filled(DType::boolean, {5, 7}, 1);
  for (const Mask& none : {Mask{}, Mask(std::nullopt), Mask(std::optional<TensorView>())}) {
    EXPECT_FALSE(none);
  }
  for (const Options& options : {Options{.mask = array}, Options{.mask = TensorView(array)},
                                 Options{.mask = std::optional(array)}}) {
    EXPECT_EQ(std::get<TensorView>(options.mask).data, array.data);
  }
}

TEST_F(FunctionValidation, RefusesAFunctionOfTheWrongKind) {
  using Wrong = ArgumentTypeError;
  EXPECT_TRUE(refuses<Wrong>({.mask = [](Arg s, Arg, Arg, Arg, Arg) { return s > 0; }}, "score"));
  EXPECT_TRUE(refuses<Wrong>({.mask = [](Arg, Arg, Arg p, Arg j) { return p - j; }}, "int64"));
  EXPECT_TRUE(refuses<Wrong>({.score_mod = &up_to_diagonal}, "score_mod returns bool"));
}

TEST_F(FunctionValidation, RefusesATableOnAnotherDevice) {
  TensorView elsewhere = table;
  elsewhere.device = {DeviceKind::cuda, 0};
  const auto read = [&](Arg j) { return Table(elsewhere)[j % 6]; };
  EXPECT_TRUE(throws<Error>(
      "cuda", [&] { explain_with({.mask = [&](Arg, Arg, Arg, Arg j) { return read(j) > 0; }}); }));
  EXPECT_TRUE(throws<Error>("cuda", [&] {
    explain_with({.score_mod = [&](Arg s, Arg, Arg, Arg, Arg j) { return s + read(j); }});
  }));
}

TEST_F(FunctionValidation, RefusesABlockMaskThatDoesNotCoverTheCall) {
  const auto sized = [](Index positions, Index keys) {
    return BlockMask(&up_to_diagonal, positions, keys);
  };
  EXPECT_TRUE(refuses({.mask = sized(5, 7)}, "q_len=7"));
  EXPECT_TRUE(refuses({.mask = sized(7, 6)}, "kv_len=7"));
  EXPECT_TRUE(refuses({.q_start = Index{-1}, .mask = sized(7, 7)}, "mask covers"));
  const TensorView starts = make.of(DType::i32, {2}, {0, 3});
  EXPECT_TRUE(refuses({.q_start = starts, .mask = sized(7, 7)}, "sequence 1"));
  EXPECT_TRUE(throws<ArgumentError>("mask covers", [&] { explain_with({.mask = sized(5, 7)}); }));

  const Function all = [](Arg b, Arg h, Arg p, Arg j) { return j <= b + h + p; };
  EXPECT_TRUE(refuses({.mask = BlockMask(all, 7, 7, {.batch = 1, .heads = 4})}, "batch of 2"));
  EXPECT_TRUE(refuses({.mask = BlockMask(all, 7, 7, {.batch = 2, .heads = 2})}, "4 query heads"));
}

TEST_F(FunctionValidation, AsksOfAMaskOnlyThePairsThatPackedSequencesHave) {
  call = plain_call(make, {.queries = 12, .keys = 30});
  call.offsets = {make.of(DType::i32, {5}, {0, 4, 4, 9, 11}),
                  make.of(DType::i32, {5}, {0, 6, 26, 26, 29})};
  const Function function = [&](Arg, Arg, Arg p, Arg j) {
    return Table(table)[p] > Table(table)[j];
  };
  call.options.mask = function;
  const Result expected = run(make, call, "cpu-generic");
  call.options.mask = BlockMask(function, 6, 6);
  EXPECT_TRUE(same_bits(run(make, call, "cpu-generic"), expected));
  EXPECT_TRUE(refuses({.mask = BlockMask(function, 6, 5)}, "sequence 0"));
}

TEST_F(FunctionValidation, FindsAMasksFaultBeforeWritingButNotToExplain) {
  const Options options{.mask = [&](Arg, Arg, Arg, Arg j) { return Table(table)[j] > 0; }};
  EXPECT_TRUE(refuses<IndexError>(options, "mask reads index 6 of a table of shape (6"));
  EXPECT_NO_THROW(explain_with(options));
}

TEST_F(FunctionValidation, RefusesAnOutputOverATableOrABlockMask) {
  const Result result = outputs_for(make, call);
  const auto running = [&] { run_into(result, call, "cpu-generic"); };
  call.options.score_mod = [&](Arg s, Arg b, Arg h, Arg, Arg) {
    return s + Table(result.lse)(b, h, 0);
  };
  EXPECT_TRUE(throws<ArgumentError>("lse overlaps a table of score_mod", running));

  const BlockMask built(&up_to_diagonal, 7, 7);
  const std::span memory(static_cast<std::byte*>(result.out.data), built.bytes().size());
  ASSERT_LE(memory.size(), bytes_of(result.out).size());
  std::memcpy(memory.data(), built.bytes().data(), memory.size());
  call.options = {.mask = BlockMask::view(memory)};
  EXPECT_TRUE(throws<ArgumentError>("out overlaps mask", running));
}

TEST_F(FunctionValidation, RefusesWrongGradientsOfTables) {
  const TensorView kinds = make.filled(DType::i32, {7}, 1);
  call.options.score_mod = [&](Arg s, Arg, Arg, Arg, Arg j) {
    return s + Table(table)[Table(kinds)[j]];
  };
  const Saved saved = save(make, call, "cpu-generic");
  Gradients gradients = all_gradients(make, call);
  const std::size_t floats = is_float(call.tables()[0].dtype) ? 0 : 1;
  const auto with = [&](std::size_t number, const MutableTensorView& gradient) {
    return [=, this] {
      Gradients spoilt = gradients;
      spoilt.tables.resize(std::max<std::size_t>(number + 1, 2));
      spoilt.tables[number] = gradient;
      differentiate_into(spoilt, saved, call, "cpu-generic");
    };
  };
  const MutableTensorView fresh = make.poisoned(DType::f32, {7});
  const auto first_six_of = [](void* data, Index stride = 1) {
    return MutableTensorView(data, DType::f32, {6}, {stride});
  };
  EXPECT_TRUE(
      throws<ArgumentError>("3 entries; expected none, or one for each of the 2", with(2, fresh)));
  EXPECT_TRUE(throws<ArgumentError>("has shape (7,); expected (6,)", with(floats, fresh)));
  EXPECT_TRUE(throws<ArgumentTypeError>("only float tables", with(1 - floats, fresh)));
  EXPECT_TRUE(throws<ArgumentTypeError>("is int32", with(floats, make.poisoned(DType::i32, {6}))));
  EXPECT_TRUE(throws<ArgumentError>("may overlap", with(floats, first_six_of(fresh.data, 0))));
  EXPECT_TRUE(throws<ArgumentError>("overlaps a table of score_mod", with(floats, table)));
  EXPECT_TRUE(throws<ArgumentError>("overlaps the gradient of q",
                                    with(floats, first_six_of(present(gradients.q).data))));
  EXPECT_TRUE(is_untouched(present(gradients.q)));
}

/// Its score function reads past its table where p + j + 30 (b + h) reaches `limit()`.
class Faults : public OnEachBackend {
 protected:
  Faults() {
    call.options = {.q_start = Index{0}, .score_mod = [&](Arg s, Arg b, Arg h, Arg p, Arg j) {
                      return s + table[minimum(p + j + 30 * (b + h) + 200 - Table(limit)(), 200)];
                    }};
  }

  static constexpr std::string_view first =
      "score_mod reads index 200 of a table of shape (200,), which is out of range, at (batch, "
      "head, query, key) = (0, 1, 51, 69)";

  const Table table{make.normal(DType::f32, {200})};
  const MutableTensorView limit = make.filled(DType::i64, {}, 150);
  Call call =
      plain_call(make, {.batch = {2}, .queries = 60, .keys = 70, .heads = {2, 1}, .head = {2, 2}});
};
INSTANTIATE_TEST_SUITE_P(, Faults, testing::ValuesIn(cpu_backends()), name_of_backend);

TEST_P(Faults, NameTheFirstVisiblePairWithAnyNumberOfThreads) {
  EXPECT_TRUE(throws<IndexError>(first, [&] { run(make, call, backend()); }));
  for (const int threads : {1, 2, 7}) {
    EXPECT_TRUE(throws<IndexError>(first, [&] { run_planned(make, call, backend(), threads); }));
  }
}

TEST_P(Faults, AreRaisedByTheBackwardPass) {
  const Gradients asked = all_gradients(make, call);
  fill(limit, 300);
  const Saved saved = save(make, call, backend());
  fill(limit, 150);
  EXPECT_TRUE(
      throws<IndexError>(first, [&] { differentiate_into(asked, saved, call, backend()); }));
}

TEST_P(Faults, AreDiscardedByEachWayOfHiding) {
  fill(limit, 160);
  const auto first_keys = [](const Dims& at) { return at[1] < 41; };
  const Function guard = [](Arg b, Arg h, Arg p, Arg j) { return p + j + 30 * (b + h) < 160; };
  for (Options options :
       {Options{.window = {.right = 0}, .q_start = Index{-10}},
        Options{.q_start = Index{0}, .key_mask = make.array(DType::boolean, {1, 70}, first_keys)},
        Options{.q_start = Index{0}, .mask = make.array(DType::boolean, {1, 70}, first_keys)},
        Options{.q_start = Index{0}, .mask = guard}}) {
    options.score_mod = call.options.score_mod;
    call.options = options;
    EXPECT_NO_THROW(differentiate(make, call, all_gradients(make, call), backend()));
  }
}

TEST_P(Faults, AreNotHiddenByABiasOfMinusInfinityNorByDropout) {
  call.options.bias = {make.filled(DType::f32, {1, 1}, -infinity)};
  call.options.dropout = 1;
  call.options.seed = 0;
  EXPECT_TRUE(throws<IndexError>(first, [&] { run(make, call, backend()); }));
}

TEST_P(Faults, AreDiscardedWhereTheAnswerDoesNotNeedThem) {
  const auto both_passes = [&](const std::function<Expr(Arg)>& read) {
    call.options.score_mod = [&](Arg s, Arg, Arg, Arg p, Arg j) {
      const Expr at = 2 * (p + j);
      return where(at < 200 && read(at) > 0, s * read(at), s) +
             where(at >= 200 || read(at) < 1, 0, read(at));
    };
    Factory same_numbers;
    return values_of(
        present(differentiate(make, call, all_gradients(same_numbers, call), backend()).q));
  };
  EXPECT_EQ(both_passes([&](Arg at) { return table[at]; }),
            both_passes([&](Arg at) { return table[at % 200]; }));
}

TEST_P(Faults, IncludeAnIntegerDividedByZero) {
  call.options.score_mod = [](Arg s, Arg, Arg, Arg p, Arg j) { return s + 7 % (p + j - 100); };
  EXPECT_TRUE(throws<ArgumentError>("7 by zero at (batch, head, query, key) = (0, 0, 31, 69)",
                                    [&] { run(make, call, backend()); }));
}

TEST_P(Faults, OfPiecesRunByHandWaitForOneCheckAndNeverReachALaterRun) {
  Plan plan = plan_into(outputs_for(make, call), call, backend(), 3);
  const auto workspace = make.poisoned_bytes(plan.workspace_bytes());
  const auto run_by_hand = [&] {
    fill(limit, 150);
    for (int phase = 0; phase < plan.phases(); ++phase) {
      for (const Index piece : make.random().permutation(plan.pieces(phase))) {
        plan.run_piece(phase, piece, 0, workspace);
      }
    }
  };
  run_by_hand();
  EXPECT_TRUE(throws<IndexError>(first, [&] { plan.check(); }));
  EXPECT_NO_THROW(plan.check());

  run_by_hand();
  plan.bind({});
  EXPECT_NO_THROW(plan.check());

  run_by_hand();
  fill(limit, 300);
  EXPECT_NO_THROW(plan.run(workspace));
}

}  // namespace
}  // namespace rapt::test
