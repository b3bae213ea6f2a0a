// What a user of a GPU does around a call, on the stand-in driver and on a real one alike. The
// driver is the one that the library loads. Whatever it refuses is thrown as a std::runtime_error.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "rapt/tensor.hpp"
#include "rapt/threads.hpp"

namespace rapt::test {

bool is_stand_in();

/// It does not wait for the null stream, so work that is sent to the wrong one shows.
class Stream {
 public:
  explicit Stream(int gpu = 0);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  int gpu() const { return gpu_; }
  void* handle() const { return handle_; }  ///< A CUstream.
  void wait() const;

 private:
  int gpu_;
  void* handle_ = nullptr;
};

/// The work that `body` sends to a stream, captured in the strictest mode and not yet run.
class Graph {
 public:
  Graph(const Stream& stream, FunctionRef<void()> body);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  /// Sends the work to that stream, and does not wait.
  void replay() const;

 private:
  const Stream& stream_;
  void* executable_ = nullptr;
};

/// Copies of host arrays on one GPU, which last as long as it does. A copy has the strides of its
/// array, the same address modulo 256, and no room after its last element. On the stand-in, ASan
/// also guards the gaps between elements.
class Mirror {
 public:
  explicit Mirror(int gpu = 0);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  /// Elements that were mirrored before are shared, and are copied again only if the host has
  /// changed them. Sharing needs the array to lie within the span of the earlier one, or else
  /// `join`. Not for use during a capture.
  TensorView operator()(const TensorView& array);
  MutableTensorView operator()(const MutableTensorView& array);

  /// Makes one allocation for arrays that overlap in part, before they are mirrored.
  void join(std::initializer_list<TensorView> arrays);

  /// Waits for the GPU, and copies the mutable arrays back. Throws if anything else was written.
  void fetch();

  /// Waits for the GPU, and copies every array to it again.
  void send();

 private:
  struct State;

  std::unique_ptr<State> state_;
};

// The rest needs the stand-in.

/// Since the process began, without what the classes above have done.
struct Counts {
  std::int64_t compilations;
  std::int64_t module_loads;
  std::int64_t launches;  ///< Those that a graph replays are counted once, at the capture.
  std::int64_t synchronisations;
  std::int64_t allocations;  ///< Of device memory.
};

Counts counts();

/// How the shared-memory accesses of one line of one kernel fared in the model of 32 banks.
struct BankUse {
  std::string kernel;
  std::string file;  ///< As it was included.
  int line;
  std::int64_t phases;     ///< Each would take one pass, if no two of its words shared a bank.
  std::int64_t conflicts;  ///< The passes beyond that.
};

/// For the kernels that have finished since the last call.
std::vector<BankUse> take_bank_use();

}  // namespace rapt::test
