#include "cuda/plan/queue.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/text.hpp"
#include "cuda/jit/nvrtc_search.hpp"
#include "cuda/plan/counts.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/faults.hpp"
#include "cuda/runtime/memo.hpp"
#include "portable/calls.hpp"

namespace rapt::cuda {
namespace {

/// How many words fill a parameter: the 4 KiB that it could have before CUDA 12.1, or the 32 KiB
/// since. A gpu::Hopper and its alignment leave room for fewer.
struct ArgumentRoom {
  int small;
  int large;

  static ArgumentRoom of(const Variant& variant) {
    constexpr int of_hopper = (sizeof(gpu::Hopper) + alignof(gpu::Hopper)) / sizeof(Index);
    constexpr int in_small = (4096 - max_fixed_bytes) / sizeof(Index);
    constexpr int in_large = max_argument_words + Dims::capacity;
    static_assert(max_fixed_bytes + in_large * sizeof(Index) <= 32764);
    const int taken = variant.is_for_hopper() ? of_hopper : 0;
    return {in_small - taken, in_large - taken};
  }
};

/// The sizes that a parameter holds. One axis needs none.
std::span<const Index> several_axes_of(const Arguments& arguments) {
  const Dims& batch = arguments.batch();
  return {batch.begin(), batch.size() > 1 ? batch.end() : batch.begin()};
}

/// Few counts are allowed, so that calls share variants.
int word_count(const Variant& variant, const Arguments& arguments) {
  const auto [small, large] = ArgumentRoom::of(variant);
  const Index needed = arguments.size() + std::ssize(several_axes_of(arguments));
  if (needed > large) {
    fail<UnsupportedError>("this call's tables take ", needed,
                           " words to describe, and cuda-sm90 has room for ", large,
                           ". Stack the tables.");
  }
  return needed <= 32 ? 32 : needed <= small ? small : large;
}

void check_parameter_size(const Variant& variant) {
  const std::optional<Nvrtc>& nvrtc = found_nvrtc().nvrtc;
  for (const auto& version : {driver().version, nvrtc ? nvrtc->version : driver().version}) {
    if (variant.argument_words <= ArgumentRoom::of(variant).small || !version ||
        version->major > 12 || version->minor > 0) {
      continue;
    }
    fail<UnsupportedError>(
        "this call has so many tables or parts that it needs a driver and an "
        "NVRTC for CUDA 12.1, and one is for 12.0. Stack the tables, or merge "
        "in steps.");
  }
}

class DryRun final : public Queue {
 public:
  /// Any address will do but null, which means that an array is absent.
  DryRun() : Queue(workspace_alignment) { variants.reserve(4); }

  void fill_with_zeros(void* /*memory*/, std::size_t /*bytes*/) override {}
  gpu::TensorMap map(const TensorLayout& /*layout*/) override { return {}; }

  std::vector<Variant> variants;

 private:
  void launch(const Variant& variant, Index /*blocks*/, std::span<const std::byte> /*fixed*/,
              const Arguments& arguments, const gpu::Hopper* /*hopper*/) override {
    Variant& whole = variants.emplace_back(variant);
    whole.batch_axes = static_cast<int>(several_axes_of(arguments).size());
    whole.argument_words = word_count(variant, arguments);
  }
};

class Launcher final : public Queue {
 public:
  Launcher(Gpu& gpu, void* stream, std::byte* workspace, const Kernel* const* kernels,
           const gpu::Launch& common)
      : Queue(reinterpret_cast<std::uintptr_t>(workspace)),
        gpu_(gpu),
        stream_(stream),
        next_(kernels),
        common_(common) {}

  void fill_with_zeros(void* memory, std::size_t bytes) override {
    if (bytes > 0) gpu_.fill_with_zeros(memory, bytes, stream_);
  }

  gpu::TensorMap map(const TensorLayout& layout) override { return gpu_.map(layout); }

 private:
  void launch(const Variant& variant, Index blocks, std::span<const std::byte> fixed,
              const Arguments& arguments, const gpu::Hopper* hopper) override {
    constexpr std::size_t word_bytes = sizeof(Index);
    alignas(gpu::Hopper)
        std::array<std::byte, max_fixed_bytes + (max_argument_words + Dims::capacity) * word_bytes>
            memory;
    std::size_t bytes = fixed.size() + word_count(variant, arguments) * word_bytes;
    if (hopper != nullptr)
      bytes = round_up(static_cast<int>(bytes), alignof(gpu::Hopper)) + sizeof *hopper;
    const std::span parameter(memory.data(), bytes);
    const std::span sizes = several_axes_of(arguments);
    auto end = parameter.begin();
    for (const auto part : {fixed, std::as_bytes(arguments.all()), std::as_bytes(sizes)}) {
      end = std::copy(part.begin(), part.end(), end);
    }
    std::fill(end, parameter.end(), std::byte{0});
    if (hopper != nullptr) std::memcpy(&parameter[bytes - sizeof *hopper], hopper, sizeof *hopper);

    constexpr Index max_grid = (Index{1} << 31) - 1;
    gpu::Launch start = common_;
    start.batch_sizes = arguments.size();
    const Kernel& kernel = **next_++;
    for (; start.first_block < blocks; start.first_block += max_grid) {
      std::memcpy(parameter.data(), &start, sizeof start);
      const auto count = static_cast<std::uint32_t>(std::min(blocks - start.first_block, max_grid));
      gpu_.launch(kernel, count, parameter, stream_);
    }
  }

  Gpu& gpu_;
  void* stream_;
  const Kernel* const* next_;
  gpu::Launch common_;
};

const Kernel& kernel_for(Gpu& gpu, const Variant& variant, const Stream& stream) {
  // Never destroyed, since other threads may still be in a call while the process exits.
  static auto* const loaded = new Memo<std::pair<int, Variant>, Kernel>();
  return loaded->get({gpu.index(), variant}, [&] {
    check_parameter_size(variant);
    check_not_capturing(gpu, stream);
    return gpu.load(source_of(variant), variant.threads(), variant.shared_bytes());
  });
}

class QueuedJob final : public Job {
 public:
  QueuedJob(LaunchSequence launches, gpu::EntryPoint entry_point, Device device,
            const Stream& stream, const Fallback& fallback)
      : launches_(std::move(launches)),
        entry_point_(entry_point),
        device_(device),
        gpu_(Gpu::at(device.index)),
        stream_(stream) {
    load_kernels();
    const auto has_complaint = [](const Kernel* kernel) { return !kernel->complaint.empty(); };
    if (const auto slow = std::ranges::find_if(kernels_, has_complaint);
        slow != kernels_.end() && fallback) {
      launches_ = fallback((*slow)->complaint);
      load_kernels();
    }
    if (!kernels_.empty()) faults_ = &Faults::of(gpu_);
  }

  int workers() const override { return 1; }
  std::size_t workspace_bytes() const override { return workspace_bytes_; }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return 1; }

  void run_piece(int /*phase*/, Index /*piece*/, int /*worker*/,
                 std::byte* workspace) const override {
    gpu::Launch common{};
    common.entry_point = entry_point_;
    if (faults_ != nullptr) {
      faults_->raise_earlier(stream_.handle);
      common.call = faults_->number_a_call();
      common.fault = faults_->record();
    }
    Launcher queue(gpu_, stream_.handle, workspace, kernels_.data(), common);
    launches_(queue);
    if (faults_ != nullptr) faults_->raise_if_debugging(stream_.handle);
  }

  Workspace allocate(std::size_t bytes) const override {
    // A call without a workspace is spared the allocator. Its caller takes null for a failure.
    alignas(workspace_alignment) static std::byte unused;
    if (workspace_bytes_ == 0) return {&unused, [](std::byte*) {}};
    Allocator* const host = stream_.allocator;
    void* const memory = host != nullptr ? host->allocate(bytes, device_, stream_.handle)
                                         : gpu_.allocate(bytes, stream_.handle);
    return {static_cast<std::byte*>(memory), [this](std::byte* used) { release(used); }};
  }

 private:
  void load_kernels() {
    const Needs needs = dry_run(launches_);
    workspace_bytes_ = needs.workspace_bytes;
    kernels_.clear();
    kernels_.reserve(needs.variants.size());
    for (const Variant& variant : needs.variants) {
      kernels_.push_back(&kernel_for(gpu_, variant, stream_));
    }
  }

  void release(void* memory) const noexcept {
    if (stream_.allocator != nullptr) {
      stream_.allocator->release(memory, device_, stream_.handle);
    } else {
      gpu_.release(memory, stream_.handle);
    }
  }

  LaunchSequence launches_;
  gpu::EntryPoint entry_point_;
  Device device_;
  Gpu& gpu_;
  const Stream& stream_;
  std::size_t workspace_bytes_ = 0;
  std::vector<const Kernel*> kernels_;
  Faults* faults_ = nullptr;
};

}  // namespace

const int* Queue::send(std::span<const int> numbers) {
  int* const copy = take<int>(std::ssize(numbers));
  for (std::size_t first = 0; first < numbers.size(); first += gpu::List::capacity) {
    gpu::List part{};
    part.to = copy + first;
    part.count =
        static_cast<int>(std::min<std::size_t>(numbers.size() - first, gpu::List::capacity));
    std::copy_n(numbers.data() + first, part.count, part.numbers);
    launch({.routine = Routine::store_list}, 1, part, Arguments({}));
  }
  return copy;
}

Needs dry_run(const LaunchSequence& launches) {
  DryRun queue;
  launches(queue);
  return {std::move(queue.variants), queue.workspace_bytes()};
}

std::unique_ptr<Job> make_job(LaunchSequence launches, gpu::EntryPoint entry_point, Device device,
                              const Stream& stream, const Fallback& fallback) {
  return std::make_unique<QueuedJob>(std::move(launches), entry_point, device, stream, fallback);
}

void check_not_capturing(Gpu& gpu, const Stream& stream) {
  if (!gpu.is_capturing(stream.handle)) return;
  fail<BackendError>(
      "this call needs a kernel that this process has not used yet, and its stream is being "
      "captured. Make the same call once before the capture, as a warm-up.");
}

}  // namespace rapt::cuda
