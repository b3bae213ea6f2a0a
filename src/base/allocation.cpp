#include "base/allocation.hpp"

#include "base/text.hpp"

namespace rapt {
namespace {

/// Copies of an exception share its words, so throwing one needs only the runtime's own reserve. It
/// is never destroyed, since other threads may still be in a call while the process exits.
const OutOfMemoryError& spare_error() {
  static const auto* const error = new OutOfMemoryError("there is not enough memory");
  return *error;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const OutOfMemoryError& made_while_there_is_memory = spare_error();

}  // namespace

void fail_for_memory(const char* purpose) {
  try {
    fail<OutOfMemoryError>("there is not enough memory ", purpose);
  } catch (const std::bad_alloc&) {
    throw OutOfMemoryError(spare_error());
  }
}

}  // namespace rapt
