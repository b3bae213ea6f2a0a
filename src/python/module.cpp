#include <new>

#include "base/warning.hpp"
#include "cuda/runtime/faults.hpp"
#include "python/bindings.hpp"
#include "python/interrupt.hpp"
#include "rapt/error.hpp"
#include "rapt/version.hpp"

namespace rapt::python {
namespace {

void set_error(const char* type, const char* message) {
  // The format replaces bytes that are not UTF-8, which an environment variable may bring.
  PyErr_Format(nb::module_::import_("rapt._errors").attr(type).ptr(), "%s", message);
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const cuda::KernelFaultError& error) {
    set_error("KernelFaultError", error.what());
  } catch (const ArgumentError& error) {
    set_error("ArgumentError", error.what());
  } catch (const ArgumentTypeError& error) {
    set_error("ArgumentTypeError", error.what());
  } catch (const IndexError& error) {
    set_error("TableIndexError", error.what());
  } catch (const BackendError& error) {
    set_error("BackendError", error.what());
  } catch (const UnsupportedError& error) {
    set_error("UnsupportedError", error.what());
  } catch (const OutOfMemoryError& error) {
    set_error("OutOfMemoryError", error.what());
  } catch (const std::bad_alloc&) {
    set_error("OutOfMemoryError", "there is not enough memory to plan this call");
  }
}

void warn(const std::string& message) {
  const WithGil gil;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) != 0) throw nb::python_error();
}

}  // namespace
}  // namespace rapt::python

NB_MODULE(_native, module) {
  using namespace rapt::python;
  // Objects held by a traceback or a daemon thread at exit are no fault of the user's.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  rapt::set_warning_handler(warn);
  module.attr("version") = nb::str(rapt::version.data(), rapt::version.size());
  note_main_thread();
  bind_arguments(module);
  bind_array(module);
  bind_block_mask(module);
  bind_cuda(module);
  bind_function(module);
  bind_gpu_memory(module);
  bind_lenders(module);
  bind_machine(module);
  bind_operations(module);
  bind_page_manager(module);
  bind_queue(module);
  bind_threads(module);
}
