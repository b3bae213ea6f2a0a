#include "cuda/jit/function_source.hpp"

#include <functional>

#include "cuda/jit/function_text.hpp"
#include "cuda/runtime/memo.hpp"

namespace rapt::cuda {
namespace {

/// Forms may differ where the text does not, and then they must still share their kernels.
const std::string& source_for(const std::string& form, const std::function<std::string()>& print) {
  // These are never destroyed, since other threads may still be in a call while the process exits.
  static auto* const by_form = new Memo<std::string, const std::string*>();
  static auto* const by_text = new Memo<std::string, std::string>();
  return *by_form->get(form, [&] {
    const std::string printed = print();
    return &by_text->get(printed, [&]() -> const std::string& { return printed; });
  });
}

}  // namespace

const std::string& mask_source(const expr::Graph& function, const FunctionPlan& plan) {
  return source_for(plan.form() + 'm', [&] { return print_mask(function, plan); });
}

const std::string& score_source(const expr::Graph& function, const FunctionPlan& plan,
                                const std::vector<bool>* wanted) {
  std::string form = plan.form() + (wanted == nullptr ? 's' : 'd');
  if (wanted != nullptr) form.append(wanted->begin(), wanted->end());
  return source_for(form, [&] { return print_score(function, plan, wanted); });
}

}  // namespace rapt::cuda
