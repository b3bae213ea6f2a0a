// What is decided about a mask or score function before it is printed: which numbers are passed at
// run time and where, which integers fit in 32 bits, and which floats must be exact.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cuda/plan/arguments.hpp"
#include "expr/graph.hpp"

namespace rapt::cuda {

class FunctionPlan {
 public:
  struct Constant {
    expr::Value value;
    std::optional<int> word;  ///< Absent if it is written into the source.
  };

  /// Its words begin at `first_word`. The tables may lie on the GPU, or be one number on the CPU.
  FunctionPlan(const expr::Graph& function, int first_word, bool has_wide_positions);

  /// The tables, where they lie now, and the constants. `sums` has one address for each table's
  /// gradient, or none.
  void add_words(Arguments& arguments, std::span<const TensorView> tables,
                 std::span<void* const> sums = {}) const;
  int end_word() const { return end_word_; }

  int word_of_table(int table) const { return table_words_[table]; }

  /// Whether a read's value is in its table's first word. An empty table has no entry to load.
  static bool is_passed_by_value(const TensorView& table) {
    return table.empty() || table.device.kind == DeviceKind::cpu;
  }

  // These also take the nodes that a derivative adds, of which nothing is known.
  const Constant* constant(expr::Id id) const {
    if (id >= std::ssize(constants_)) return nullptr;
    const std::optional<Constant>& known = constants_[id];
    return known ? &*known : nullptr;
  }
  bool is_narrow(expr::Id id) const { return id < std::ssize(is_narrow_) && is_narrow_[id]; }
  bool is_decisive(expr::Id id) const { return id < std::ssize(is_decisive_) && is_decisive_[id]; }

 private:
  void fold_constants(const expr::Graph& function);
  void place_constants(const expr::Graph& function);
  void find_narrow(const expr::Graph& function, bool has_wide_positions);

  int end_word_;
  std::vector<int> table_words_;
  std::vector<Index> constant_words_;
  std::vector<std::optional<Constant>> constants_;
  std::vector<bool> is_narrow_;
  std::vector<bool> is_decisive_;
};

/// As device/score/function.hpp reads it.
Index word_of(expr::Type type, expr::Value value);

}  // namespace rapt::cuda
