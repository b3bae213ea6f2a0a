// Any function of the driver that the library has loaded, with the type that cuda.h gives it.
#pragma once

#include <cuda.h>

#include "rapt/threads.hpp"

#define RAPT_QUOTED(name) #name

/// cuda.h turns some names into those of later versions, such as cuMemAlloc_v2.
#define RAPT_DRIVER(name) \
  reinterpret_cast<decltype(&(name))>(::rapt::test::driver_symbol(RAPT_QUOTED(name)))

/// Throws std::runtime_error unless the call succeeds.
#define RAPT_CALL_DRIVER(name, ...) \
  ::rapt::test::require_success(RAPT_DRIVER(name)(__VA_ARGS__), #name)

namespace rapt::test {

/// Throws std::runtime_error if there is no driver, or it lacks the symbol.
void* driver_symbol(const char* name);

void require_success(CUresult status, const char* function);

/// For destructors, where an error fails the test. It may be the fault of a kernel that nothing
/// else waited for.
void releasing(FunctionRef<void()> body) noexcept;

/// Makes a GPU's primary context current while it lives.
class InContext {
 public:
  explicit InContext(int gpu);
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();
};

/// What this thread does while one lives is left out of `counts()`.
class Uncounted {
 public:
  Uncounted();
  Uncounted(const Uncounted&) = delete;
  Uncounted& operator=(const Uncounted&) = delete;
  ~Uncounted();

 private:
  void (*pause_)(int) = nullptr;
};

}  // namespace rapt::test
