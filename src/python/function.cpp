// Traced functions cross from Python as text, with their tables beside it.
#include "python/function.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <utility>

#include "base/element.hpp"
#include "base/text.hpp"
#include "base/walk.hpp"
#include "expr/evaluate.hpp"

namespace rapt::python {
namespace {

/// The element that is number `flat` in row-major order.
const std::byte* element(const TensorView& array, Index flat) {
  Index offset = 0;
  for (int axis = array.rank() - 1; axis >= 0; --axis) {
    offset += flat % array.shape[axis] * array.strides[axis];
    flat /= array.shape[axis];
  }
  return static_cast<const std::byte*>(array.data) + offset * size_of(array.dtype);
}

void check_signals() {
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// A function's answers at many points. Without scores, it is a mask. Python has broadcast all the
/// arrays to one shape.
void evaluate(const HeldFunction& held, const Array* scores, const std::array<Array, 4>& indices,
              const Array& out) {
  const bool is_mask = scores == nullptr;
  const std::string_view name = is_mask ? "mask" : "score_mod";
  for (const Array& table : held.tables) table.on_host("a table");
  const expr::Graph graph =
      is_mask ? held.function.graph()
              : expr::for_scores_of(expr::type_of(out.view.dtype), held.function.graph());
  if (is_mask && graph.result().type != expr::Type::boolean) {
    fail<ArgumentTypeError>(name, " gives ", expr::dtype_of(graph.result().type),
                            "; expected bool");
  }

  const WithoutGil unlocked;
  const Index points_between_checks = (Index{1} << 24) / graph.size();
  std::vector<expr::Outcome> outcomes(graph.size());
  Index flat = 0;
  for_each_address(out.writable(), out.view.rank(), [&](std::byte* to) {
    const auto index = [&](int which) {
      return read_integer(element(indices[which].view, flat), indices[which].view.dtype);
    };
    const expr::Point point{
        .batch = index(0),
        .head = index(1),
        .query = index(2),
        .key = index(3),
        .score = is_mask ? 0 : read_float(element(scores->view, flat), scores->view.dtype)};
    const expr::Outcome answer = expr::evaluate(graph, point, outcomes);
    if (answer.fault != expr::Outcome::sound) expr::raise_fault(name, graph, point);
    if (is_mask) {
      *to = static_cast<std::byte>(answer.value.integer);
    } else {
      write_float(to, out.view.dtype, answer.value.real);
    }
    if (++flat % points_between_checks == 0) check_signals();
  });
}

}  // namespace

HeldFunction::HeldFunction(std::string_view text, std::vector<Array> arrays)
    : tables(std::move(arrays)), function(text, views_of(tables)) {}

void bind_function(nb::module_& module) {
  nb::class_<HeldFunction>(module, "Function")
      .def(nb::init<std::string_view, std::vector<Array>>());
  module.def("evaluate", evaluate, nb::arg(), nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace rapt::python
