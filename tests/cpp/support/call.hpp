// A call as a value, dense or packed, that any back end can be asked to run.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/validate.hpp"
#include "rapt/rapt.hpp"
#include "support/factory.hpp"
#include "support/twins.hpp"

namespace rapt::test {

/// Here q, k, v and out are always (batch..., tokens, heads, channels). If the options ask for the
/// other layout, their axes are swapped as they are passed.
struct Call {
  MutableTensorView q;
  MutableTensorView k;
  MutableTensorView v;
  Options options{};
  std::optional<Offsets> offsets{};
  std::optional<DType> out_type{};  ///< By default q's.
  /// The formula reads these in place of the options' functions.
  MaskTwin mask_twin{};
  ScoreTwin score_twin{};

  void set_mask(MaskTwin twin);
  void set_score_mod(ScoreTwin twin);
  /// The mask, unless it is a function or a block mask.
  std::optional<TensorView> mask_array() const;
  bool has_mask_function() const { return options.mask && !mask_array(); }
  std::span<const TensorView> tables() const;

  Index heads() const { return q.shape[q.rank() - 2]; }
  Index kv_heads() const { return k.shape[k.rank() - 2]; }
  Index query_tokens() const { return q.shape[q.rank() - 3]; }
  Index key_tokens() const { return k.shape[k.rank() - 3]; }
  Index key_size() const { return k.shape[k.rank() - 1]; }
  Index value_size() const { return v.shape[v.rank() - 1]; }
  DType sum_type() const { return q.dtype == DType::f64 ? DType::f64 : DType::f32; }

  /// The batch axes; for packed sequences, their number.
  Dims batch() const;
  Dims out_shape() const;
  Dims lse_shape() const;
};

/// An array with the axes of a call's q, as the API takes it.
template <class Void>
BasicTensorView<Void> in_layout(BasicTensorView<Void> array, Layout layout) {
  if (layout == Layout::bshd) return array;
  const int tokens = array.rank() - 3;
  std::swap(array.shape[tokens], array.shape[tokens + 1]);
  std::swap(array.strides[tokens], array.strides[tokens + 1]);
  return array;
}

Inputs inputs_of(const Call& call);
Problem problem_of(const Call& call);

struct Result {
  MutableTensorView out;
  MutableTensorView lse;
};

struct Sizes {
  Dims batch{};
  Index queries = 1;
  Index keys = 1;
  Heads heads{1, 1};
  HeadSizes head{16, 16};
};

/// Unit-normal q, k and v, and no options.
Call plain_call(Factory& make, const Sizes& sizes, DType dtype = DType::f32);

/// The same numbers in float64, in and out.
Call widened(Factory& make, Call call);

/// One sequence of a call. Its tokens are counted along the token axis of its batch entry.
struct Member {
  Dims entry;
  Range queries;
  Range keys;
  Index start;  ///< The position of the first query.
  Index number;
};

std::vector<Member> members_of(const Call& call);

/// Enough for every pair of the call.
Reach reach_of(const Call& call);

/// Replaces the call's mask function with a block mask that has `spare` more of everything than
/// the call needs. The call's positions must not be negative.
void build_block_mask(Call& call, Index spare = 0);

/// Those that run on this machine, without any for a GPU.
std::vector<std::string> cpu_backends();

/// The back ends that run on this machine and take this call.
std::vector<std::string> backends_for(const Call& call);

/// The same for a type of q, without the reference.
std::vector<std::string> kernels_for(DType dtype);

/// Poisoned arrays for a call's results.
Result outputs_for(Factory& make, const Call& call, Strides strides = Strides::contiguous);

/// The one-line call.
void run_into(const Result& result, const Call& call, const std::string& backend);
Result run(Factory& make, const Call& call, const std::string& backend);

Plan plan_into(const Result& result, const Call& call, const std::string& backend, int threads);

/// Through a plan, with a dirty workspace of just the size that it asks for.
Result run_planned(Factory& make, const Call& call, const std::string& backend, int threads);

/// The call in one line, for the message of a failure.
std::string summary_of(const Call& call);

}  // namespace rapt::test
