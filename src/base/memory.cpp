#include "base/memory.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <span>

#include "base/index.hpp"
#include "base/text.hpp"

namespace rapt {
namespace {

/// No system maps the first page, so an address there is an offset from null.
constexpr std::uintptr_t first_valid_address = 4096;

/// Whether the element count and the bytes spanned stay far from overflowing. Empty axes are
/// counted as 1, since products of the others are still formed.
bool is_addressable(const TensorView& tensor) {
  double elements = 1;
  double bytes = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const auto size = static_cast<double>(std::max<Index>(tensor.shape[axis], 1));
    elements *= size;
    bytes += (size - 1) * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  return std::max(elements, bytes * size_of(tensor.dtype)) <= static_cast<double>(max_position);
}

/// A step of `bytes` that may be taken up to `count` times.
struct Step {
  Index bytes;
  Index count;
};

/// The steps along the axes of one or two arrays, longest first.
class Steps {
 public:
  void add_axes_of(const TensorView& tensor) {
    for (int axis = 0; axis < tensor.rank(); ++axis) {
      if (tensor.shape[axis] == 1) continue;
      steps_[size_++] = {std::abs(tensor.strides[axis]) * size_of(tensor.dtype),
                         tensor.shape[axis] - 1};
      for (std::size_t i = size_ - 1; i > 0 && steps_[i - 1].bytes < steps_[i].bytes; --i) {
        std::swap(steps_[i - 1], steps_[i]);
      }
    }
  }

  std::span<const Step> all() const { return {steps_.data(), size_}; }

 private:
  std::array<Step, std::size_t{2} * Dims::capacity> steps_;
  std::size_t size_ = 0;
};

Index reach_of(std::span<const Step> steps) {
  Index reach = 0;
  for (const Step& step : steps) reach += step.bytes * step.count;
  return reach;
}

/// Whether some of the steps add up to a number from `low` to `high`, or the budget ran out.
bool may_reach(std::span<const Step> steps, Index low, Index high, int& budget) {
  if (high < 0 || low > reach_of(steps)) return false;
  if (low <= 0 || --budget < 0) return true;
  Step step = steps.front();
  for (steps = steps.subspan(1); !steps.empty() && steps.front().bytes == step.bytes;) {
    step.count += steps.front().count;
    steps = steps.subspan(1);
  }
  const Index fewest = (std::max<Index>(low - reach_of(steps), 0) + step.bytes - 1) / step.bytes;
  const Index most = std::min(step.count, high / step.bytes);
  for (Index n = fewest; n <= most; ++n) {
    if (may_reach(steps, low - n * step.bytes, high - n * step.bytes, budget)) return true;
  }
  return false;
}

/// The addresses of the array's lowest byte and of the one after its highest.
struct Extent {
  std::uintptr_t begin;
  std::uintptr_t end;
};

Extent extent_of(const TensorView& tensor) {
  const auto first = reinterpret_cast<std::uintptr_t>(tensor.data);
  const int size = size_of(tensor.dtype);
  Extent extent{first, first + size};
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const Index bytes = (tensor.shape[axis] - 1) * tensor.strides[axis] * size;
    (bytes < 0 ? extent.begin : extent.end) += static_cast<std::uintptr_t>(bytes);
  }
  return extent;
}

}  // namespace

void check_memory(std::string_view name, const TensorView& tensor, Device device) {
  if (tensor.device != device) {
    fail(name, " is on ", tensor.device, ", but q is on ", device, "; expected one device");
  }
  if (tensor.strides.size() != tensor.rank()) {
    fail(name, " has shape ", tensor.shape, " and strides ", tensor.strides,
         "; expected one stride for each axis");
  }
  if (std::any_of(tensor.shape.begin(), tensor.shape.end(), [](Index n) { return n < 0; })) {
    fail(name, " has shape ", tensor.shape, "; expected no negative size");
  }
  if (!is_addressable(tensor)) {
    fail(name, " has shape ", tensor.shape, " and strides ", tensor.strides,
         "; expected at most 2^56 elements, spanning at most 2^56 bytes");
  }
  if (tensor.empty()) return;
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (address < first_valid_address) {
    fail(name, " has shape ", tensor.shape, " but a null address; expected memory behind it");
  }
  if (address % size_of(tensor.dtype) != 0) {
    fail(name, " is misaligned: its address leaves ", address % size_of(tensor.dtype),
         " over, where ", tensor.dtype, " needs a multiple of ", size_of(tensor.dtype),
         ". Pass a copy.");
  }
}

bool may_overlap_itself(const TensorView& tensor) {
  if (tensor.empty()) return false;
  Steps steps;
  steps.add_axes_of(tensor);
  for (auto rest = steps.all(); !rest.empty(); rest = rest.subspan(1)) {
    if (rest.front().bytes <= reach_of(rest.subspan(1))) return true;
  }
  return false;
}

bool may_overlap(const TensorView& a, const TensorView& b) {
  if (a.empty() || b.empty()) return false;
  const Extent of_a = extent_of(a);
  const Extent of_b = extent_of(b);
  if (of_a.end <= of_b.begin || of_b.end <= of_a.begin) return false;

  // Walk up from a's lowest element and down from b's highest. Two elements share a byte if the
  // two walks together cover the distance between those, give or take an element's size.
  Steps steps;
  steps.add_axes_of(a);
  steps.add_axes_of(b);
  const auto high = static_cast<Index>(of_b.end - of_a.begin) - 1;
  int budget = 4096;
  return may_reach(steps.all(), high - size_of(a.dtype) - size_of(b.dtype) + 2, high, budget);
}

}  // namespace rapt
