// Ctrl-C during a long call.
#pragma once

#include "base/interrupt.hpp"

namespace rapt::python {

/// Comes once, as the module is imported.
void note_main_thread();

/// Whether SIGINT has come since Python last looked. It runs no handler, since one could change
/// the state that a kernel keeps in its thread, such as AMX's tiles. Only the main thread hears.
bool take_interrupt();

/// Runs Python's handler of SIGINT, and throws what it raises.
void handle_interrupt();

/// `body()`, for work that may start afresh: it does if a handler lets the program go on. Call it
/// without the GIL.
template <class Body>
auto interruptibly(const Body& body) {
  while (true) {
    try {
      const Watch watch(take_interrupt);
      return body();
    } catch (const Interrupted&) {
      handle_interrupt();
    }
  }
}

}  // namespace rapt::python
