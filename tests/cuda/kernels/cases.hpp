// The variants that are tested. Each costs a compile, so the list is fixed. What a variant leaves
// open is drawn as for the CPU: lengths, heads, strides, pages, windows, sinks and so on.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "on_gpu.hpp"

namespace rapt::test {

struct Case {
  const char* backend;
  Card card;
  DType dtype;
  HeadSizes sizes;  ///< The largest. Those that are drawn pad to the same.
  /// Words. Storage: `axes`, `packed`, `cache`, `paged`, and with the last two `chunks`, `tree`,
  /// `int8`, `float8` and token `scales`. Masks: `key_mask`, and one of `array`, `function` and
  /// `blocks`. Scores: `softcap`, `alibi`, `bias`, `score_mod` and `dropout`. Also `starts`, for
  /// q_start as an array, and `mixed`, for other types than q's in k, v, out and the gradients.
  /// With `moves` its tangent passes are tested too, in which `still_q` and `still_v` give none.
  std::string_view options;

  bool has(std::string_view option) const;
  bool is_cached() const { return has("cache") || has("paged"); }
};

std::span<const Case> cases();
std::string name_of(const Case& each);

/// How many draws of each case are tested. RAPT_TEST_SEEDS asks for a longer run.
int seeds();

/// With RAPT_TEST_MATRIX set, tests take every variant and every GPU, and not only a sample.
bool is_whole_matrix();

/// The numbers of the cases whose weights are tested.
std::vector<std::size_t> cases_of_weights();

/// The numbers of the cases whose tangents are tested.
std::vector<std::size_t> cases_of_tangents();

/// A cached case has `cached`, and any other has `gradients`.
struct Drawn {
  Call call;
  std::optional<CachedCall> cached{};
  std::optional<Gradients> gradients{};
};

/// Even seeds have enough rows for the tiled kernel, and odd ones mostly decode.
class Draw {
 public:
  Draw(const Case& each, int seed);

  /// For a case that is not cached. Which inputs move is part of a variant, so it follows from the
  /// case alone, except in the whole matrix.
  Tangents direction();

  Factory make;
  Drawn drawn;

 private:
  const Case& case_;
  bool is_first_;
  Factory tables_;  ///< Seeded by the case alone, since a table's type is part of a variant.
};

}  // namespace rapt::test
