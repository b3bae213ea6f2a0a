#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <list>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

#include "stand_in/inspection.hpp"
#include "support/device.hpp"
#include "support/driver.hpp"

namespace rapt::test {
namespace {

using Byte = unsigned char;

constexpr std::size_t alignment = 256;
constexpr std::size_t chunk_bytes = std::size_t{1} << 16;
constexpr Byte filler = 0xff;

/// Addresses on the host.
struct Span {
  std::uintptr_t begin;
  std::uintptr_t end;

  bool holds(const Span& other) const { return begin <= other.begin && other.end <= end; }
  bool meets(const Span& other) const { return begin < other.end && other.begin < end; }
};

Byte* pointer_to(std::uintptr_t address) {
  return reinterpret_cast<Byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void guard(CUdeviceptr first, std::size_t bytes, bool is_forbidden) {
  if (!is_stand_in()) return;
  static const auto function = RAPT_DRIVER(rapt_stand_in_guard);
  function(pointer_to(first), bytes, is_forbidden);
}

/// The runs of adjacent bytes that make up an array, which is not empty. The first begins lowest,
/// and the last ends highest.
std::vector<Span> runs_of(const TensorView& array) {
  const std::int64_t size = size_of(array.dtype);
  auto lowest = reinterpret_cast<std::uintptr_t>(array.data);
  std::vector<std::pair<std::size_t, std::size_t>> axes;  // A step in bytes, and a count.
  for (int axis = 0; axis < array.rank(); ++axis) {
    const std::int64_t step = array.strides[axis] * size;
    if (step == 0 || array.shape[axis] == 1) continue;
    lowest += std::min<std::int64_t>(step, 0) * (array.shape[axis] - 1);
    axes.emplace_back(std::abs(step), array.shape[axis]);
  }
  std::sort(axes.begin(), axes.end());

  std::vector<Span> runs{{lowest, lowest + size}};
  for (const auto& [step, count] : axes) {
    if (runs.size() == 1 && step <= runs[0].end - runs[0].begin) {
      runs[0].end += step * (count - 1);
      continue;
    }
    const std::size_t inner = runs.size();
    for (std::size_t i = 0; i < inner * (count - 1); ++i) {
      runs.push_back({runs[i].begin + step, runs[i].end + step});
    }
  }
  return runs;
}

Span span_of(const std::vector<Span>& runs) { return {runs.front().begin, runs.back().end}; }

enum class Role : Byte { gap, constant, variable };

/// One allocation. It is recorded in chunks, since an array with huge strides touches few of them.
class Copy {
 public:
  Copy(const Span& span, const Stream& stream, bool is_joined)
      : span_(span),
        origin_(span.begin / alignment * alignment),
        stream_(stream),
        is_joined_(is_joined) {
    RAPT_CALL_DRIVER(cuMemAlloc, &memory_, size());
    guard(memory_, size(), true);
  }
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;
  ~Copy() {
    releasing([&] {
      const InContext context(stream_.gpu());
      const Uncounted uncounted;
      RAPT_CALL_DRIVER(cuMemFree, memory_);
    });
  }

  const Span& span() const { return span_; }

  void* place_of(const void* host) const {
    return pointer_to(memory_ + (reinterpret_cast<std::uintptr_t>(host) - origin_));
  }

  bool should_hold(const std::vector<Span>& runs) const {
    if (!span_.meets(span_of(runs))) return false;
    if (is_joined_ && span_.holds(span_of(runs))) return true;
    for (const Span& run : runs) {
      for (auto at = std::max(run.begin, span_.begin); at < std::min(run.end, span_.end); ++at) {
        const auto chunk = chunks_.find((at - origin_) / chunk_bytes * chunk_bytes);
        if (chunk == chunks_.end()) continue;
        if (chunk->second.roles[(at - origin_) % chunk_bytes] != Role::gap) return true;
      }
    }
    return false;
  }

  void add(const std::vector<Span>& runs, Role role) {
    if (!chunks_.empty()) RAPT_CALL_DRIVER(cuCtxSynchronize);
    std::map<std::size_t, std::vector<Byte>> images;
    for (const Span& run : runs) {
      for (std::size_t at = run.begin - origin_; at < run.end - origin_;) {
        const std::size_t start = at / chunk_bytes * chunk_bytes;
        std::vector<Byte>& image = images[start];
        if (image.empty()) image = open(start);
        Chunk& chunk = chunks_.at(start);
        const Byte* host = pointer_to(origin_ + start);
        const std::size_t end = std::min(run.end - origin_ - start, chunk_bytes);
        for (std::size_t i = at - start; i < end; ++i) {
          if (chunk.roles[i] == Role::gap || chunk.agreed[i] != host[i]) {
            image[i] = chunk.agreed[i] = host[i];
          }
          chunk.roles[i] = std::max(chunk.roles[i], role);
        }
        at = start + end;
      }
    }
    for (const auto& [start, image] : images) upload(start, image);
  }

  void send() {
    for (auto& [start, chunk] : chunks_) {
      const Byte* host = pointer_to(origin_ + start);
      for (std::size_t i = 0; i < chunk.roles.size(); ++i) {
        if (chunk.roles[i] != Role::gap) chunk.agreed[i] = host[i];
      }
      upload(start, chunk.agreed);
    }
  }

  void fetch() {
    for (auto& [start, chunk] : chunks_) {
      const std::vector<Byte> image = download(start);
      Byte* host = pointer_to(origin_ + start);
      for (std::size_t i = 0; i < image.size(); ++i) {
        if (chunk.roles[i] == Role::variable) {
          host[i] = chunk.agreed[i] = image[i];
        } else if (image[i] != chunk.agreed[i]) {
          throw std::runtime_error(chunk.roles[i] == Role::gap ? "the GPU wrote between elements"
                                                               : "the GPU wrote a constant array");
        }
      }
    }
  }

 private:
  struct Chunk {
    std::vector<Role> roles;
    std::vector<Byte> agreed;  ///< What was last copied, either way.
  };

  std::size_t size() const { return span_.end - origin_; }
  std::size_t size_of_chunk(std::size_t start) const {
    return std::min(chunk_bytes, size() - start);
  }

  /// Returns what the GPU has there, or should have in a new chunk.
  std::vector<Byte> open(std::size_t start) {
    if (chunks_.contains(start)) return download(start);
    const std::size_t bytes = size_of_chunk(start);
    chunks_[start] = {std::vector(bytes, Role::gap), std::vector(bytes, filler)};
    return chunks_[start].agreed;
  }

  void upload(std::size_t start, const std::vector<Byte>& image) const {
    transfer(start, [&](CUstream stream) {
      RAPT_CALL_DRIVER(cuMemcpyHtoDAsync, memory_ + start, image.data(), image.size(), stream);
    });
  }

  std::vector<Byte> download(std::size_t start) const {
    std::vector<Byte> image(size_of_chunk(start));
    transfer(start, [&](CUstream stream) {
      RAPT_CALL_DRIVER(cuMemcpyDtoHAsync, image.data(), memory_ + start, image.size(), stream);
    });
    return image;
  }

  /// ASan cannot guard a gap that ends within one of its granules of 8 bytes.
  void transfer(std::size_t start, FunctionRef<void(CUstream)> copy) const {
    const std::vector<Role>& roles = chunks_.at(start).roles;
    const CUdeviceptr first = memory_ + start;
    guard(first, roles.size(), false);
    copy(static_cast<CUstream>(stream_.handle()));
    stream_.wait();
    for (auto at = roles.begin(); at != roles.end();) {
      const auto gap = std::find(at, roles.end(), Role::gap);
      at = std::find_if(gap, roles.end(), [](Role role) { return role != Role::gap; });
      guard(first + (gap - roles.begin()), at - gap, true);
    }
  }

  Span span_;
  std::uintptr_t origin_;  ///< The address on the host that the allocation's first byte stands for.
  const Stream& stream_;
  bool is_joined_;
  CUdeviceptr memory_ = 0;
  std::map<std::size_t, Chunk> chunks_;
};

}  // namespace

struct Mirror::State {
  explicit State(int gpu) : stream(gpu) {}

  Copy& copy_for(const std::vector<Span>& runs) {
    Copy* found = nullptr;  // NOLINT(misc-const-correctness)
    for (Copy& copy : copies) {
      if (!copy.should_hold(runs)) continue;
      if (found != nullptr || !copy.span().holds(span_of(runs))) {
        throw std::logic_error(
            "these arrays overlap in part, so join them before they are mirrored");
      }
      found = &copy;
    }
    return found != nullptr ? *found : copies.emplace_back(span_of(runs), stream, false);
  }

  template <class Void>
  BasicTensorView<Void> mirror(BasicTensorView<Void> array, Role role) {
    if (array.device.kind != DeviceKind::cpu) throw std::logic_error("this array is on a GPU");
    array.device = {DeviceKind::cuda, stream.gpu()};
    if (array.empty() || array.data == nullptr) {
      array.data = nullptr;
      return array;
    }
    const InContext context(stream.gpu());
    const Uncounted uncounted;
    const std::vector<Span> runs = runs_of(array);
    Copy& copy = copy_for(runs);
    copy.add(runs, role);
    array.data = copy.place_of(array.data);
    return array;
  }

  void wait_and_visit(void (Copy::*action)()) {
    const InContext context(stream.gpu());
    const Uncounted uncounted;
    RAPT_CALL_DRIVER(cuCtxSynchronize);
    for (Copy& copy : copies) (copy.*action)();
  }

  Stream stream;  ///< Its own, so that copying to the GPU does not finish anybody else's work.
  std::list<Copy> copies;
};

Mirror::Mirror(int gpu) : state_(std::make_unique<State>(gpu)) {}

Mirror::~Mirror() = default;

TensorView Mirror::operator()(const TensorView& array) {
  return state_->mirror(array, Role::constant);
}

MutableTensorView Mirror::operator()(const MutableTensorView& array) {
  return state_->mirror(array, Role::variable);
}

void Mirror::join(std::initializer_list<TensorView> arrays) {
  Span whole{UINTPTR_MAX, 0};
  for (const TensorView& array : arrays) {
    if (array.empty()) continue;
    const Span span = span_of(runs_of(array));
    whole = {std::min(whole.begin, span.begin), std::max(whole.end, span.end)};
  }
  if (whole.end == 0) return;
  const InContext context(state_->stream.gpu());
  const Uncounted uncounted;
  state_->copies.emplace_back(whole, state_->stream, true);
}

void Mirror::fetch() { state_->wait_and_visit(&Copy::fetch); }
void Mirror::send() { state_->wait_and_visit(&Copy::send); }

}  // namespace rapt::test
