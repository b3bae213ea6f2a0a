// Each public function turns std::bad_alloc into OutOfMemoryError.
#pragma once

#include <new>

namespace rapt {

/// Throws OutOfMemoryError, even if there is no memory left for its words.
[[noreturn]] void fail_for_memory(const char* purpose);

/// Calls `body`. If an allocation fails, the error reads "there is not enough memory " + `purpose`.
template <class Body>
decltype(auto) reporting_allocation(const char* purpose, const Body& body) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    fail_for_memory(purpose);
  }
}

template <class Body>
decltype(auto) reporting_allocation(const Body& body) {
  return reporting_allocation("to plan this call", body);
}

}  // namespace rapt
