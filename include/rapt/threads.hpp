#pragma once

#include <concepts>
#include <optional>
#include <type_traits>

#pragma GCC visibility push(default)
namespace rapt {

template <class Signature>
class FunctionRef;

/// A borrowed callable, for use as a parameter. Unlike std::function it never allocates.
template <class... Args>
class FunctionRef<void(Args...)> {
 public:
  template <class F>
    requires(!std::same_as<F, FunctionRef> && !std::is_function_v<F> &&
             std::invocable<const F&, Args...>)
  FunctionRef(const F& callable) noexcept  // NOLINT(misc-explicit-constructor)
      : callable_(static_cast<const void*>(&callable)),
        call_([](const void* f, Args... args) { (*static_cast<const F*>(f))(args...); }) {}

  void operator()(Args... args) const { call_(callable_, args...); }

 private:
  const void* callable_;
  void (*call_)(const void*, Args...);
};

/// One worker's share of a parallel step. It does not throw.
using Task = FunctionRef<void(int index)>;

/// Calls `task` once with each index from 0 up to `count`, on any threads and in any order, and
/// returns when all have returned. No task waits for another, so a serial loop is correct too.
using ParallelFor = FunctionRef<void(int count, Task task)>;

/// Sets how many threads a call may use, for the whole process. std::nullopt restores the default.
void set_num_threads(std::optional<int> count);

/// The count that was set; by default OMP_NUM_THREADS, capped by the CPUs the process may use.
int get_num_threads();

}  // namespace rapt
#pragma GCC visibility pop
