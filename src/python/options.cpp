// A call's options, which Python sets one by one, so that those it leaves out cost nothing.
#include "python/options.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "python/block_mask.hpp"
#include "python/cache.hpp"
#include "python/function.hpp"

namespace rapt::python {
namespace {

template <auto option>
void set_array(HeldOptions& self, const Array& array) {
  self.options.*option = self.hold(array);
}

template <auto option, class Value>
void set_value(HeldOptions& self, Value value) {
  self.options.*option = value;
}

template <auto option>
void set_function(HeldOptions& self, const HeldFunction& function) {
  self.options.*option = function.function;
  self.held.insert(self.held.end(), function.tables.begin(), function.tables.end());
}

void set_cache(HeldOptions& self, const Array& lengths, const Array* page_table,
               const Array* cu_seqlens_q, const HeldScale& k_scale, const HeldScale& v_scale,
               const Array* new_token_mask) {
  const auto hold = [&](const Array* array) {
    return array == nullptr ? std::nullopt : std::optional(self.hold(*array));
  };
  for (const HeldScale* scale : {&k_scale, &v_scale}) hold(std::get_if<Array>(scale));
  self.cached = {self.hold(lengths),
                 {hold(page_table), hold(cu_seqlens_q), scale_of(k_scale), scale_of(v_scale),
                  hold(new_token_mask)}};
}

}  // namespace

void bind_options(const nb::module_& module) {
  using Side = std::optional<Index>;
  const auto maybe = nb::arg().none();
  nb::class_<HeldOptions>(module, "Options")
      .def(nb::init<bool, bool>())
      .def("set_offsets",
           [](HeldOptions& self, const Array& queries, const Array& keys) {
             self.offsets = {self.hold(queries), self.hold(keys)};
           })
      .def("set_cache", set_cache, nb::arg(), maybe, maybe, maybe, maybe, maybe)
      .def("set_first_key", [](HeldOptions& self, Index j) { self.first_key = j; })
      .def("set_window",
           [](HeldOptions& self, std::pair<Side, Side> sides) {
             self.options.window = {sides.first, sides.second};
           })
      .def("set_q_start", set_value<&Options::q_start, Index>)
      .def("set_q_starts", set_array<&Options::q_start>)
      .def("set_key_mask", set_array<&Options::key_mask>)
      .def("set_mask", set_array<&Options::mask>)
      .def("set_mask_function", set_function<&Options::mask>)
      .def("set_block_mask",
           [](HeldOptions& self, const HeldBlockMask& blocks) {
             self.options.mask = blocks.mask;
             self.mask_lender = blocks.lender;
           })
      .def("set_score_function", set_function<&Options::score_mod>)
      .def("add_bias", [](HeldOptions& self,
                          const Array& bias) { self.options.bias.push_back(self.hold(bias)); })
      .def("set_dropout",
           [](HeldOptions& self, double chance, std::int64_t seed) {
             self.options.dropout = chance;
             self.options.seed = static_cast<std::uint64_t>(seed);
           })
      .def("set_unread_dropout",
           [](HeldOptions& self, double chance, const Array& seed) {
             self.options.dropout = chance;
             self.options.seed_array = self.hold(seed);
           })
      .def("set_queue", &HeldOptions::set_queue)
      .def("set_scale", set_value<&Options::scale, double>)
      .def("set_softcap", set_value<&Options::softcap, double>)
      .def("set_alibi", set_array<&Options::alibi>)
      .def("set_sinks", set_array<&Options::sinks>);
}

}  // namespace rapt::python
