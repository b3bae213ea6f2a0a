// What is decided about a mask or score function before it is printed: which numbers are passed at
// run time and where, which integers fit in 32 bits, and which floats must be exact.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cuda/plan/arguments.hpp"
#include "expr/graph.hpp"

namespace rapt::cuda {

class FunctionPlan {
 public:
  /// A node that folds to a number. Its value shows here only if the source spells it out.
  struct Constant {
    std::optional<int> word;  ///< Where it is passed at run time, if it is.
    Index literal = 0;        ///< Otherwise, the number's bits, as word_of gives them.
  };

  /// The function's kernel arguments begin at `first_word`. The tables may lie on the GPU, or be
  /// one number on the CPU.
  FunctionPlan(const expr::Graph& function, int first_word, bool has_wide_positions);

  /// For a derivative, whose arguments follow those of `earlier`. It has that one's tables, and
  /// perhaps more after them.
  FunctionPlan(const expr::Graph& derivative, const FunctionPlan& earlier, bool has_wide_positions);

  /// The tables, where they lie now, and the constants. `sums` has one address for each table's
  /// gradient, or none.
  void add_arguments(Arguments& arguments, std::span<const TensorView> tables,
                     std::span<void* const> sums = {}) const;
  int end_word() const { return end_word_; }

  int word_of_table(int table) const { return table_words_[table]; }

  /// Whether a read's value is in its table's first word. An empty table has no entry to load.
  static bool is_passed_by_value(const TensorView& table) {
    return table.empty() || table.device.kind == DeviceKind::cpu;
  }

  // These also take the nodes that a derivative adds, of which nothing is known.
  const Constant* constant(expr::Id id) const {
    const std::optional<Constant>& known = facts_of(id).constant;
    return known ? &*known : nullptr;
  }
  bool is_narrow(expr::Id id) const { return facts_of(id).is_narrow; }
  bool is_decisive(expr::Id id) const { return facts_of(id).is_decisive; }
  bool may_divide_by_zero(expr::Id id) const { return facts_of(id).may_divide_by_zero; }

  /// All that a printer may read of the function and of this plan, as bytes. Functions of one form
  /// have one source, whatever their tables hold and whatever constants are passed at run time.
  const std::string& form() const { return form_; }

 private:
  /// `find_form` writes down each of these.
  struct Facts {
    std::optional<Constant> constant;
    bool is_narrow = false;
    bool is_decisive = false;
    bool may_divide_by_zero = false;
  };

  const Facts& facts_of(expr::Id id) const {
    return facts_[std::min<std::size_t>(id, facts_.size() - 1)];
  }

  void lay_out(const expr::Graph& function, bool has_wide_positions);
  std::vector<expr::Value> fold_constants(const expr::Graph& function);
  void place_constants(const expr::Graph& function, std::span<const expr::Value> values);
  void find_narrow(const expr::Graph& function, std::span<const expr::Value> values,
                   bool has_wide_positions);
  void find_form(const expr::Graph& function);

  int end_word_;
  std::vector<int> table_words_;
  std::size_t earlier_tables_ = 0;  ///< Those that another plan passes.
  bool is_derivative_ = false;
  std::vector<Index> constant_words_;
  std::vector<Facts> facts_;  ///< One for each node, and a blank one for any that are added.
  std::string form_;
};

/// As device/score/function.hpp reads it.
Index word_of(expr::Type type, expr::Value value);

}  // namespace rapt::cuda
