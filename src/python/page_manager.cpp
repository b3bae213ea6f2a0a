// The bookkeeping of rapt.PagedCache, whose memory belongs to Python.
//
// The manager's lock is taken only with the GIL, and no Python code runs under it. So a signal's
// handler, a finaliser or a forked child never finds it held.
#include "core/page_manager.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.hpp"

namespace rapt::python {
namespace {

struct HeldStep {
  std::shared_ptr<PageManager::Step> step;
};

/// For each sequence: its pages, its length, and how many of its tokens every layer has.
using HeldSequences = std::map<Index, std::tuple<std::vector<Index>, Index, Index>>;

/// Long lists are read by hand, since nanobind's casters abort if they cannot allocate.
std::vector<Index> integers_in(nb::handle list) {
  std::vector<Index> numbers;
  for (const nb::handle number : list) numbers.push_back(nb::cast<Index>(number));
  return numbers;
}

std::vector<PageManager::Growth> growths_of(const nb::list& pairs) {
  std::vector<PageManager::Growth> growths;
  growths.reserve(pairs.size());
  for (const nb::handle pair : pairs) {
    growths.push_back({nb::cast<Index>(pair[0]), nb::cast<Index>(pair[1])});
  }
  return growths;
}

void make_manager(PageManager* self, Index layers, Index pages, Index page_size,
                  const nb::dict& sequences, Index next_sequence) {
  PageManager::State state{.sequences = {}, .next_sequence = next_sequence};
  for (const auto& [sequence, own] : sequences) {
    state.sequences[nb::cast<Index>(sequence)] = {integers_in(own[0]), nb::cast<Index>(own[1]),
                                                  nb::cast<Index>(own[2])};
  }
  new (self) PageManager(layers, pages, page_size, std::move(state));
}

nb::object reserve_step(PageManager& self, const nb::list& growths, nb::handle prepare) {
  nb::object result;
  self.reserve(growths_of(growths), [&](const auto& step, const auto& copies) {
    nb::list triples;
    for (const auto [from, to, slots] : copies) triples.append(nb::make_tuple(from, to, slots));
    result = call_python(prepare, HeldStep{step}, triples);
  });
  return result;
}

template <auto use>
nb::object use_layer(PageManager& self, const HeldStep& held, Index layer, nb::handle body) {
  nb::object result;
  (self.*use)(*held.step, layer, [&] { result = call_python(body); });
  return result;
}

nb::object save_state(PageManager& self, nb::handle copy) {
  nb::object result;
  self.save([&](const PageManager::State& state) {
    HeldSequences sequences;
    for (const auto& [sequence, own] : state.sequences) {
      sequences[sequence] = {own.pages, own.length, own.written};
    }
    result = call_python(copy, sequences, state.next_sequence, state.steps);
  });
  return result;
}

/// A view, which as a property keeps its step alive.
template <auto list>
nb::ndarray<nb::numpy, Index> view_list(const HeldStep& self) {
  std::vector<Index>& numbers = (*self.step).*list;
  return {numbers.data(), {numbers.size()}};
}

std::vector<Index> token_axes(const HeldStep& self, std::string_view name,
                              const std::vector<Index>& shape, bool heads_first) {
  const Dims axes =
      self.step->token_axes(name, Dims(shape), heads_first ? Layout::bhsd : Layout::bshd);
  return {axes.begin(), axes.end()};
}

}  // namespace

void bind_page_manager(const nb::module_& module) {
  using Step = PageManager::Step;
  nb::class_<HeldStep>(module, "Step")
      .def_prop_ro("number", [](const HeldStep& self) { return self.step->number; })
      .def_prop_ro("sequences", view_list<&Step::sequences>)
      .def_prop_ro("lengths", view_list<&Step::lengths>)
      .def_prop_ro("offsets", view_list<&Step::offsets>)
      .def_prop_ro("pages", view_list<&Step::pages>)
      .def_prop_ro("positions", view_list<&Step::positions>)
      .def_prop_ro("slots", view_list<&Step::slots>)
      .def("token_axes", token_axes);
  nb::class_<PageManager>(module, "PageManager")
      .def("__init__", make_manager)
      .def_prop_ro("free_pages", &PageManager::free_pages)
      .def("length", &PageManager::length)
      .def("add", &PageManager::add)
      .def("fork", &PageManager::fork, nb::arg(), nb::arg().none())
      .def("truncate", &PageManager::truncate)
      .def("free", &PageManager::free)
      .def("reserve", reserve_step)
      .def("write", use_layer<&PageManager::write>)
      .def("read", use_layer<&PageManager::read>)
      .def("save", save_state)
      .def("progress",
           [](const PageManager& self, const HeldStep& held) { return self.progress(*held.step); })
      .def("resume",
           [](PageManager& self, const nb::list& growths, const std::vector<bool>& progress) {
             return HeldStep{self.resume(growths_of(growths), progress)};
           });
}

}  // namespace rapt::python
