// Lets go of the GIL, and takes it back, in a way that is safe while Python exits.
//
// Python ends a daemon thread that asks for the GIL then, by unwinding its stack. nanobind's guards
// ask in a destructor, where that aborts the process. These leave the thread asleep instead, as
// Python itself does from 3.14 on.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <utility>

namespace rapt::python {

/// Calls `body`, which calls Python's C API and nothing that throws.
template <class Body>
auto sleeping_at_exit(const Body& body) noexcept {
  try {
    return body();
  } catch (...) {
    while (true) pause();
  }
}

/// `function(arguments...)`, for Python code, in which any thread may have to ask for the GIL
/// again.
template <class... Arguments>
nanobind::object call_python(nanobind::handle function, Arguments&&... arguments) {
  const nanobind::tuple all = nanobind::make_tuple(std::forward<Arguments>(arguments)...);
  const PyObject* const result =
      sleeping_at_exit([&] { return PyObject_Call(function.ptr(), all.ptr(), nullptr); });
  if (result == nullptr) throw nanobind::python_error();
  return nanobind::steal(result);
}

/// The thread runs without the GIL, which it must hold, while this lives.
class WithoutGil {
 public:
  WithoutGil() { release(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { take_back(); }

 private:
  friend class WithGil;

  static void release() { released_ = PyEval_SaveThread(); }

  static void take_back() noexcept {
    sleeping_at_exit([] { PyEval_RestoreThread(std::exchange(released_, nullptr)); });
  }

  static inline thread_local PyThreadState* released_ = nullptr;
};

/// A thread that Python has called holds the GIL while this lives, even within a WithoutGil.
class WithGil {
 public:
  WithGil() {
    if (was_released_) WithoutGil::take_back();
  }
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() {
    if (was_released_) WithoutGil::release();
  }

 private:
  bool was_released_ = WithoutGil::released_ != nullptr;
};

}  // namespace rapt::python
