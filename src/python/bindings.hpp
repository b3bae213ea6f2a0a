// The parts of the module rapt._native, whose Python signatures are in python/rapt/_native.pyi.
#pragma once

#include <nanobind/nanobind.h>

#include "python/gil.hpp"

namespace rapt::python {

namespace nb = nanobind;

/// A name for the life of the process, so that a call which is over in microseconds makes none.
inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

void bind_arguments(const nb::module_& module);
void bind_array(nb::module_& module);
void bind_block_mask(const nb::module_& module);
void bind_cuda(nb::module_& module);
void bind_function(nb::module_& module);
void bind_gpu_memory(nb::module_& module);
void bind_lenders(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_page_manager(const nb::module_& module);
void bind_queue(const nb::module_& module);
void bind_threads(nb::module_& module);

}  // namespace rapt::python
