// Calls the driver, and leaves the thread's state in it as the host had it.
#pragma once

#include <string>

#include "base/text.hpp"
#include "cuda/runtime/driver.hpp"

namespace rapt::cuda {

/// The driver's functions, on behalf of one GPU. A failure throws BackendError, or
/// OutOfMemoryError, which says nothing against the back end.
struct Caller {
  const DriverApi& api;
  int index;

  std::string failure(Status status, const char* symbol) const {
    return text(symbol, " failed on cuda:", index, ": ", driver().describe(status));
  }

  void check(Status status, const char* symbol) const {
    if (status == Status::out_of_memory) fail<OutOfMemoryError>(failure(status, symbol), ".");
    if (status != Status::success) fail<BackendError>(failure(status, symbol), ".");
  }

  template <class Signature, class... Arguments>
  void operator()(const Entry<Signature>& entry, Arguments... arguments) const {
    check(entry(arguments...), entry.symbol);
  }
};

/// Makes a context current on this thread, and then puts back the host's.
class CurrentContext {
 public:
  CurrentContext(const Caller& call, void* context) : api_(call.api) {
    void* current = nullptr;
    call(api_.get_context, &current);
    is_pushed_ = current != context;
    if (is_pushed_) call(api_.push_context, context);
  }

  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;

  ~CurrentContext() {
    void* popped = nullptr;
    if (is_pushed_) api_.pop_context(&popped);
  }

 private:
  const DriverApi& api_;
  bool is_pushed_ = false;
};

/// While any thread captures a graph, the driver refuses calls that allocate or wait, in case the
/// graph should have held them, and spoils the capture. This says that ours are no part of it.
class OutsideCaptures {
 public:
  explicit OutsideCaptures(const Caller& call) : api_(call.api) {
    call(api_.exchange_capture_mode, &mode_);
  }

  OutsideCaptures(const OutsideCaptures&) = delete;
  OutsideCaptures& operator=(const OutsideCaptures&) = delete;
  ~OutsideCaptures() { api_.exchange_capture_mode(&mode_); }

 private:
  const DriverApi& api_;
  CaptureMode mode_ = CaptureMode::relaxed;
};

}  // namespace rapt::cuda
