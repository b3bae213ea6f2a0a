#include "python/arguments.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "base/text.hpp"
#include "python/gil.hpp"

namespace rapt::python {
namespace {

/// Which values of a parameter are plain, so that they can be read as they are.
enum class Form : std::uint8_t {
  flag,
  layout,
  text,
  real,
  integer,
  sides,
  array,   ///< Of the call's own library.
  arrays,  ///< One, or a list.
  integer_or_array,
  real_or_array,
  cache,  ///< As `any`, and it may hold float8.
  any,    ///< The lender refuses what it cannot take.
  none,   ///< Python must see it first.
};

bool is_integer(nb::handle value) {
  int overflow = 1;
  if (PyLong_CheckExact(value.ptr())) PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  return overflow == 0;
}

bool is_real(nb::handle value) { return PyFloat_CheckExact(value.ptr()) || is_integer(value); }

/// Empty unless it is a list or a tuple.
std::optional<std::span<PyObject* const>> items_of(nb::handle value) {
  if (!PyList_Check(value.ptr()) && !PyTuple_Check(value.ptr())) return {};
  return std::span(PySequence_Fast_ITEMS(value.ptr()), PySequence_Fast_GET_SIZE(value.ptr()));
}

bool is_text(nb::handle value, const char* text) {
  return PyUnicode_Check(value.ptr()) && PyUnicode_CompareWithASCIIString(value.ptr(), text) == 0;
}

bool is_plain(Form form, nb::handle value, const Lender& lender) {
  const auto is_array = [&](nb::handle each) { return lender.owns(each); };
  const auto is_side = [](nb::handle side) { return side.is_none() || is_integer(side); };
  const auto items = items_of(value);
  switch (form) {
    case Form::flag: return PyBool_Check(value.ptr());
    case Form::layout: return is_text(value, "bhsd") || is_text(value, "bshd");
    case Form::text: return PyUnicode_CheckExact(value.ptr());
    case Form::real: return is_real(value);
    case Form::integer: return is_integer(value);
    case Form::sides: return items && items->size() == 2 && std::ranges::all_of(*items, is_side);
    case Form::array: return is_array(value);
    case Form::arrays: return items ? std::ranges::all_of(*items, is_array) : is_array(value);
    case Form::integer_or_array: return is_integer(value) || is_array(value);
    case Form::real_or_array: return is_real(value) || is_array(value);
    default: return form != Form::none;
  }
}

/// One entry of a call, whose value is plain or has been made so.
struct Entry {
  Arguments& call;
  nb::handle key;
  nb::handle value;
  Form form;

  template <class T>
  T as() const {
    return nb::cast<T>(value);
  }

  TensorView view() const { return call.view(key, value, -1, form == Form::cache); }

  std::vector<TensorView> views() const {
    const auto items = items_of(value);
    if (!items) return {view()};
    // Lending an item may run Python, which could change a list.
    const nb::tuple fixed(value);
    std::vector<TensorView> all;
    all.reserve(fixed.size());
    for (const nb::handle item : fixed)
      all.push_back(call.view(key, item, static_cast<int>(all.size())));
    return all;
  }

  template <class Number, class Either>
  void number_or_view(Either& to) const {
    to = is_real(value) ? Either(as<Number>()) : Either(view());
  }
};

struct Parameter {
  const char* key;
  Form form;
  void (*read)(Given& to, const Entry& from);
  bool may_be_none = true;
};

constexpr bool never_none = false;

// clang-format off
#define RAPT_READ(...) []([[maybe_unused]] Given& to, [[maybe_unused]] const Entry& from) { __VA_ARGS__; }

constexpr auto parameters = std::to_array<Parameter>({
  {"q",              Form::any,              RAPT_READ(to.q = from.view()), never_none},
  {"k",              Form::any,              RAPT_READ(to.k = from.view()), never_none},
  {"v",              Form::any,              RAPT_READ(to.v = from.view()), never_none},
  {"k_cache",        Form::cache,            RAPT_READ(to.k_cache = from.view()), never_none},
  {"v_cache",        Form::cache,            RAPT_READ(to.v_cache = from.view()), never_none},
  {"kv_lengths",     Form::array,            RAPT_READ(to.kv_lengths = from.view()), never_none},
  {"slots",          Form::array,            RAPT_READ(to.slots = from.view()), never_none},
  {"outputs",        Form::any,              RAPT_READ(to.outputs = from.views())},
  {"lses",           Form::any,              RAPT_READ(to.lses = from.views())},
  {"rows",           Form::none,             RAPT_READ()},
  {"heads",          Form::none,             RAPT_READ()},

  {"page_table",     Form::array,            RAPT_READ(to.cache.page_table = from.view())},
  {"cu_seqlens_q",   Form::array,            RAPT_READ(to.cache.cu_seqlens_q = from.view())},
  {"k_scale",        Form::real_or_array,    RAPT_READ(from.number_or_view<double>(to.cache.k_scale))},
  {"v_scale",        Form::real_or_array,    RAPT_READ(from.number_or_view<double>(to.cache.v_scale))},
  {"new_token_mask", Form::array,            RAPT_READ(to.cache.new_token_mask = from.view())},

  {"cache_seqlens",      Form::integer_or_array, RAPT_READ(from.number_or_view<Index>(to.append.cache_seqlens))},
  {"cache_batch_idx",    Form::array,            RAPT_READ(to.append.cache_batch_idx = from.view())},
  {"cache_leftpad",      Form::array,            RAPT_READ(to.append.cache_leftpad = from.view())},
  {"block_table",        Form::array,            RAPT_READ(to.append.block_table = from.view())},
  {"rotary_cos",         Form::array,            RAPT_READ(to.append.rotary_cos = from.view())},
  {"rotary_sin",         Form::array,            RAPT_READ(to.append.rotary_sin = from.view())},
  {"rotary_interleaved", Form::flag,             RAPT_READ(to.append.rotary_interleaved = from.as<bool>()), never_none},

  {"layout",         Form::layout,           RAPT_READ(to.options.layout = is_text(from.value, "bhsd") ? Layout::bhsd : Layout::bshd), never_none},
  {"causal",         Form::flag,             RAPT_READ(to.options.causal = from.as<bool>()), never_none},
  {"window",         Form::sides,            RAPT_READ(using Side = std::optional<Index>;
                                                       to.options.window = {nb::cast<Side>(from.value[0]), nb::cast<Side>(from.value[1])})},
  {"q_start",        Form::integer_or_array, RAPT_READ(from.number_or_view<Index>(to.options.q_start))},
  {"key_mask",       Form::array,            RAPT_READ(to.options.key_mask = from.view())},
  {"mask",           Form::array,            RAPT_READ(to.options.mask = from.view())},
  {"bias",           Form::arrays,           RAPT_READ(to.options.bias = from.views())},
  {"scale",          Form::real,             RAPT_READ(to.options.scale = from.as<double>())},
  {"softcap",        Form::real,             RAPT_READ(to.options.softcap = from.as<double>())},
  {"alibi",          Form::array,            RAPT_READ(to.options.alibi = from.view())},
  {"sinks",          Form::array,            RAPT_READ(to.options.sinks = from.view())},
  {"score_mod",      Form::none,             RAPT_READ()},
  {"dropout",        Form::real,             RAPT_READ(to.options.dropout = from.as<double>()), never_none},
  {"seed",           Form::integer,          RAPT_READ(to.options.seed = from.as<Index>())},
  {"return_lse",     Form::flag,             RAPT_READ(to.returns_lse = from.as<bool>()), never_none},
  {"out",            Form::any,              RAPT_READ(to.out = from.view())},
  {"backend",        Form::text,             RAPT_READ(to.backend = from.as<std::string_view>())},

  {"_offsets",       Form::arrays,           RAPT_READ(to.offsets = from.views())},
  {"_seed_array",    Form::array,            RAPT_READ(to.options.seed_array = from.view())},
  {"_mask_text",     Form::any,              RAPT_READ(to.mask_text = from.as<std::string_view>())},
  {"_mask_tables",   Form::arrays,           RAPT_READ(to.mask_tables = from.views())},
  {"_mask_sizes",    Form::any,              RAPT_READ(to.has_mask_sizes = true)},
  {"_mask_bytes",    Form::any,              RAPT_READ(to.mask_bytes = from.view())},
  {"_blocks",        Form::any,              RAPT_READ(to.blocks = from.value)},
  {"_score_text",    Form::any,              RAPT_READ(to.score_text = from.as<std::string_view>())},
  {"_score_tables",  Form::arrays,           RAPT_READ(to.score_tables = from.views())},
  {"_first_key",     Form::any,              RAPT_READ(to.first_key = from.as<Index>())},
  {"_out_type",      Form::any,              RAPT_READ(to.out_type = from.as<std::string_view>())},
  {"_transposed",    Form::any,              RAPT_READ(to.transposes_out = from.as<bool>())},
  {"_lse",           Form::any,              RAPT_READ(to.lse = from.view()), never_none},
  {"_statistics",    Form::any,              RAPT_READ(to.statistics = from.view())},
  {"_result",        Form::any,              RAPT_READ(to.result = from.view()), never_none},
  {"_grad_out",      Form::any,              RAPT_READ(to.grad_out = from.view()), never_none},
  {"_grad_lse",      Form::any,              RAPT_READ(to.grad_lse = from.view())},
});
// clang-format on

/// From each key to the number of its parameter. It is never freed.
nb::handle parameter_numbers() {
  static const nb::handle numbers = [] {
    nb::dict made;
    for (std::size_t n = 0; n < parameters.size(); ++n) made[interned(parameters[n].key)] = n;
    return made.release();
  }();
  return numbers;
}

bool is_on_host(const Array& array) { return array.view.device.kind == DeviceKind::cpu; }

}  // namespace

Arguments::Arguments(const Lender& lender, nb::handle operation, nb::handle first, nb::dict call)
    : lender_(lender),
      operation_(nb::borrow(operation)),
      first_(nb::borrow(first)),
      call_(std::move(call)) {
  held_.reserve(6);
  if (!read(false)) {
    if (!held_.empty()) static_cast<Given&>(*this) = {};
    held_.clear();
    call_python(operation_.attr("prepare"), lender_.kind(), first_, call_);
    read(true);
  }
  if (first_view().device.kind != DeviceKind::cpu) {
    queue_ = call_python(lender_.kind().attr("queue"), first_);
    options.stream = nb::cast<Queue&>(queue_).stream();
  }
  join_functions();
}

/// Returns false if Python has yet to prepare the call, and must.
bool Arguments::read(bool is_prepared) {
  static const nb::handle keys_name = interned("keys");
  const nb::object keys = operation_.attr(keys_name);
  struct Found {
    const Parameter* parameter;
    PyObject* key;
    PyObject* value;
  };
  std::array<Found, parameters.size()> found;
  std::size_t count = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(call_.ptr(), &at, &key, &value) != 0;) {
    if (PySet_Contains(keys.ptr(), key) != 1) return false;
    const Parameter& parameter =
        parameters[PyLong_AsSize_t(nb::object(parameter_numbers()[key]).ptr())];
    if (value == Py_None && parameter.may_be_none) continue;
    if (!is_prepared && !is_plain(parameter.form, value, lender_)) return false;
    found[count++] = {&parameter, key, value};
  }
  for (const Found& each : std::span(found.data(), count)) {
    each.parameter->read(*this, {*this, each.key, each.value, each.parameter->form});
  }
  const bool lacks_seed = options.dropout > 0 && !options.seed && !options.seed_array;
  const bool has_strays = first_view().device.kind != DeviceKind::cpu &&
                          std::ranges::count_if(held_, is_on_host) > (mask_bytes ? 1 : 0);
  return !lacks_seed && !has_strays;
}

/// A function crosses as its text and its tables, and a block mask as its bytes.
void Arguments::join_functions() {
  if (score_text) options.score_mod = Function(*score_text, score_tables);
  nb::object built = nb::borrow(blocks);
  if (!built && (has_mask_sizes || (mask_bytes && queue_))) {
    built = call_python(operation_.attr("blocks_for"), lender_.kind(), first_, call_);
  }
  if (built && !built.is_none()) {
    options.mask = nb::cast<const HeldBlockMask&>(built).mask;
    mask_owner_ = std::move(built);
  } else if (mask_text) {
    options.mask = Function(*mask_text, mask_tables);
  } else if (mask_bytes) {
    const BlockMask given = BlockMask::view(bytes_of(*mask_bytes));
    // The bytes may only be there for their text, if the function's tables have changed.
    if (has_mask_sizes) {
      options.mask = Function(given.function().text(), mask_tables);
    } else {
      options.mask = given;
    }
  }
}

const TensorView& Arguments::first_view() const {
  if (q) return *q;
  return k_cache ? *k_cache : outputs.at(0);
}

Inputs Arguments::inputs() const {
  if (kv_lengths)
    return {required(q), required(k_cache), required(v_cache), {}, Cached{*kv_lengths, cache}};
  Inputs all{.q = required(q), .k = required(k), .v = required(v), .first_key = first_key};
  if (!offsets.empty()) all.offsets = {offsets.at(0), offsets.at(1)};
  return all;
}

bool Arguments::needs_gradient() const {
  static const nb::handle requires_grad = interned("requires_grad");
  const auto needs_one = [&](nb::handle each) {
    return lender_.owns(each) && each.attr(requires_grad).is(Py_True);
  };
  // NOLINTNEXTLINE(readability-use-anyofallof): A dict is not a standard range.
  for (const auto [key, value] : call_) {
    const auto items = items_of(value);
    if (items ? std::ranges::any_of(*items, needs_one) : needs_one(value)) return true;
  }
  return false;
}

TensorView Arguments::view(nb::handle key, nb::handle array, int n, bool may_be_float8) {
  std::optional<Array> lent = lender_.view(array, may_be_float8);
  if (!lent)
    lent =
        nb::cast<Array>(call_python(operation_.attr("lend"), lender_.kind(), call_, key, n, array));
  return held_.emplace_back(std::move(*lent)).view;
}

TensorView Arguments::view(const char* name, nb::handle array) {
  std::optional<Array> lent = lender_.view(array, false);
  if (!lent) lent = nb::cast<Array>(call_python(lender_.kind().attr("view"), name, array));
  return held_.emplace_back(std::move(*lent)).view;
}

void bind_arguments(const nb::module_& module) {
  nb::class_<Arguments>(module, "Arguments")
      .def(nb::init<const Lender&, nb::handle, nb::handle, nb::dict>())
      .def_prop_ro("call", &Arguments::call)
      .def("needs_gradient", &Arguments::needs_gradient);
}

}  // namespace rapt::python
