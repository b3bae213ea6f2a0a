#include "python/interrupt.hpp"

#include <pthread.h>

#include <atomic>
#include <csignal>

#include "python/bindings.hpp"

namespace rapt::python {
namespace {

/// Known without the GIL, which another thread must not ask for while Python may be exiting.
std::atomic<unsigned long> main_thread = 0;

}  // namespace

bool take_interrupt() {
  if (PyThread_get_thread_ident() != main_thread) return false;
  const WithGil gil;
  return PyOS_InterruptOccurred() != 0;
}

void handle_interrupt() {
  const WithGil gil;
  const nb::object handler = nb::module_::import_("signal").attr("getsignal")(SIGINT);
  if (PyCallable_Check(handler.ptr()) == 0) return;
  handler(SIGINT, nb::module_::import_("sys").attr("_getframe")());
}

void note_main_thread() {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
}

}  // namespace rapt::python
