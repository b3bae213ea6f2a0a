// The arrays of a call as a careless caller would pass them.
#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "fuzz/target.hpp"
#include "rapt/tensor.hpp"
#include "support/pages.hpp"

namespace rapt::test {

/// Makes each array as it is asked for, but for a few twists that the input names: of a type, an
/// axis, a stride, an address, a device or an entry. An array that a caller could own has exactly
/// the memory that its view describes, if that is little.
class HostileArrays {
 public:
  explicit HostileArrays(Choices& choices);

  MutableTensorView input(DType dtype, const Dims& shape) { return make(dtype, shape, Use::read); }
  MutableTensorView output(DType dtype, const Dims& shape) {
    return make(dtype, shape, Use::write);
  }
  /// An input that validation itself reads. Its entries go in row-major order.
  MutableTensorView numbers(DType dtype, const Dims& shape,
                            const std::function<Index(Index number)>& entry);

  /// The least that a library may do with them all.
  enum class State : std::uint8_t { runnable, only_checkable, unusable };
  State state() const { return state_; }

  /// Remembers the memory as it is now.
  void take_snapshot();
  bool is_unchanged() const;
  /// Whether nothing but the outputs' elements has changed.
  bool only_outputs_changed() const;
  /// Whether an input has changed, as one could that shares memory with an output.
  bool some_input_changed() const;

 private:
  enum class Use : std::uint8_t { read, check, write };

  struct Twist {
    int array;
    int kind;
    int place;
    Index value;
  };

  struct Array {
    MutableTensorView view;
    Use use;
    Index buffer = -1;  ///< Negative if it is not watched.
  };

  MutableTensorView make(DType dtype, const Dims& shape, Use use,
                         const std::function<Index(Index)>& entry = {});
  void give_memory(Array& array, const std::function<Index(Index)>& entry);
  void twist_address(Array& array, const Twist& twist, Index before, Index after);
  void limit_to(State state) { state_ = std::max(state_, state); }

  std::vector<Twist> twists_;
  Device device_;
  State state_ = State::runnable;
  std::vector<Array> arrays_;
  std::vector<Bytes> buffers_;
  std::vector<Bytes> snapshot_;
  std::deque<Pages> sparse_;
};

}  // namespace rapt::test
