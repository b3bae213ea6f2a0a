// The one place where arguments are checked. What leaves here is safe for any back end to run.
#pragma once

#include <cstdint>
#include <optional>

#include "core/backward.hpp"
#include "core/problem.hpp"
#include "core/tangent.hpp"
#include "rapt/backward.hpp"
#include "rapt/cache.hpp"
#include "rapt/options.hpp"
#include "rapt/tangent.hpp"

namespace rapt {

/// The offsets of packed sequences.
struct Offsets {
  TensorView queries;
  TensorView keys;
};

/// What makes k and v a cache.
struct Cached {
  TensorView lengths;
  CacheOptions options{};
};

/// The arrays that every call has. At most one of `offsets`, `cached` and `first_key` is given.
struct Inputs {
  TensorView q;
  TensorView k;
  TensorView v;
  std::optional<Offsets> offsets{};
  std::optional<Cached> cached{};
  std::optional<Index> first_key{};  ///< See Problem::first_key.
  bool lacks_values = false;         ///< If so, v is k again, and no error speaks of v.
};

/// A problem that is only to be explained cannot run as it is: its mask function is left unbuilt.
enum class Purpose : std::uint8_t { run, explain };

Problem describe(const Inputs& inputs, const Options& options, Purpose purpose = Purpose::run);

/// This second half of `describe` takes a problem whose q, k, v and batch are already described.
void describe_options(const Inputs& inputs, const Options& options, Purpose purpose,
                      Problem& problem);

/// Builds a mask function into blocks, or gives null for a problem without a single pair. The
/// blocks answer only inside the problem's band, so they serve no call with a wider one.
std::shared_ptr<const mask::Grid> build_blocks(const expr::Graph& function, const Problem& problem);

Outputs describe_outputs(const Problem& problem, const MutableTensorView& out,
                         const std::optional<MutableTensorView>& lse,
                         const std::optional<MutableTensorView>& statistics = {});

/// `out` of a pass that writes nothing else, and gives it a shape of its own.
MutableOperand describe_sole_output(const Problem& problem, const MutableTensorView& out,
                                    const Dims& shape, const Axes& axes);

/// Results of such a problem that are to be read.
Operand describe_like_out(std::string_view name, const TensorView& tensor, const Problem& problem);
Operand describe_lse(std::string_view name, const TensorView& tensor, const Problem& problem);
Operand describe_statistics(const TensorView& tensor, const Problem& problem);

BackwardArrays describe_backward(const Problem& problem, const Saved& saved,
                                 const Gradients& gradients);

TangentArrays describe_tangents(const Problem& problem, const Saved& saved,
                                const Tangents& tangents);

BackwardTangentArrays describe_backward_tangents(const Problem& problem, const Saved& saved,
                                                 const Tangents& tangents,
                                                 const Gradients& gradients);

/// Throws if an output shares memory with an input or with another output.
void check_apart(const Problem& problem, const Outputs& outputs);

}  // namespace rapt
