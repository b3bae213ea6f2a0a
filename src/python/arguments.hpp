// A call as Python gives it: a dict of the arguments that were passed, which is read in one step.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "core/append.hpp"
#include "core/validate.hpp"
#include "python/block_mask.hpp"
#include "python/lender.hpp"
#include "python/queue.hpp"

namespace rapt::python {

/// What the entries of a call come to. rapt/_calls/parameters.py says what each means.
struct Given {
  std::optional<TensorView> q, k, v, k_cache, v_cache, kv_lengths, slots;
  std::optional<TensorView> out, lse, statistics, mask_bytes;
  std::optional<TensorView> result, grad_out, grad_lse;
  std::vector<TensorView> offsets, outputs, lses, mask_tables, score_tables;
  Options options;
  CacheOptions cache;
  AppendOptions append;
  std::optional<std::string_view> backend, mask_text, score_text, out_type;
  std::optional<Index> first_key;
  nb::handle blocks;  ///< A block mask that has been built for this call.
  bool has_mask_sizes = false;
  bool returns_lse = false;
  bool transposes_out = false;
};

/// An array without which its operation is never called.
inline const TensorView& required(const std::optional<TensorView>& view) {
  if (!view) throw nb::type_error("an operation lacks one of its arrays");
  return *view;
}

/// It keeps alive all that it views. Only a value that is not plain, such as a function, a list or
/// another library's array, takes it back to Python.
class Arguments : public Given {
 public:
  /// `operation` is a rapt._calls.Operation. The results are of the kind of `first`, and on its
  /// device.
  Arguments(const Lender& lender, nb::handle operation, nb::handle first, nb::dict call);

  const Lender& lender() const { return lender_; }
  nb::handle first() const { return first_; }
  const TensorView& first_view() const;
  const nb::dict& call() const { return call_; }
  const Queue* queue() const { return queue_ ? nb::cast<const Queue*>(queue_) : nullptr; }

  /// The HeldBlockMask that Python has given or chosen, or null.
  const nb::object& mask_owner() const { return mask_owner_; }

  Inputs inputs() const;

  /// Whether any of its arrays requires a gradient.
  bool needs_gradient() const;

  /// Views the array of an entry, or the nth of its list if `n` is not negative.
  TensorView view(nb::handle key, nb::handle array, int n, bool may_be_float8 = false);

  /// Views an array of the call's kind that is no entry of it.
  TensorView view(const char* name, nb::handle array);

 private:
  bool read(bool is_prepared);
  void join_functions();

  const Lender& lender_;
  nb::object operation_;
  nb::object first_;
  nb::dict call_;
  std::vector<Array> held_;
  nb::object mask_owner_;
  nb::object queue_;  ///< Null on the CPU.
};

}  // namespace rapt::python
