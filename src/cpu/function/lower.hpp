// From an expression to steps.
#pragma once

#include "cpu/function/assembler.hpp"
#include "cpu/kernels.hpp"
#include "expr/bounds.hpp"
#include "expr/derivative.hpp"
#include "expr/normal_form.hpp"

namespace rapt::cpu {

/// Regular rows run through consecutive tokens, and through all the heads of a group.
enum class RowOrder : std::uint8_t { regular, scattered };

/// What a program may take for granted. None of it changes a bit of the result but `shape`.
struct Setting {
  expr::Region region;
  Index group;
  KernelShape shape;
  RowOrder order = RowOrder::regular;
};

/// A program that turns scores into answers, and reports faults if they are tracked.
Listing lower(const expr::Graph& function, const Setting& setting,
              expr::Faults faults = expr::Faults::tracked);

/// A program that turns the answers' gradients into the scores', and adds to the tables'.
Listing lower(const expr::Derivative& derivative, const Setting& setting);

}  // namespace rapt::cpu
