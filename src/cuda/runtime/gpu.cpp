#include "cuda/runtime/gpu.hpp"

#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "base/text.hpp"
#include "cuda/jit/kernel_cache.hpp"
#include "cuda/jit/nvrtc_search.hpp"
#include "cuda/runtime/driver_calls.hpp"

namespace rapt::cuda {
namespace {

/// Turing, the oldest that CUDA 13 compiles for.
constexpr int oldest_architecture = 75;

/// A kernel must ask for more shared memory than this.
constexpr int shared_bytes_by_default = 48 << 10;

const Driver& require_driver() {
  const Driver& found = driver();
  if (found.obstacle) fail<BackendError>("No GPU can be used: ", *found.obstacle, ".");
  return found;
}

DriverApi::Address address_of(const void* memory) {
  return reinterpret_cast<DriverApi::Address>(memory);
}

/// Set once some GPU has a context, so that `in_use` need not start the driver to answer.
constinit std::atomic<bool> any_in_use = false;

}  // namespace

struct Gpu::State {
  explicit State(int index) : call{driver().api, index} {
    ask(api.get_device, &device, index);
    std::array<char, 256> letters{};
    ask(api.get_name, letters.data(), static_cast<int>(letters.size()) - 1, device);
    name = letters.data();
    ask(api.get_memory, &memory_bytes, device);
    limits = {.architecture = 10 * attribute(DeviceAttribute::compute_capability_major) +
                              attribute(DeviceAttribute::compute_capability_minor),
              .shared_per_block = attribute(DeviceAttribute::max_shared_memory_per_block_optin),
              .shared_per_multiprocessor =
                  attribute(DeviceAttribute::max_shared_memory_per_multiprocessor),
              .multiprocessors = attribute(DeviceAttribute::multiprocessor_count)};
    has_pools = attribute(DeviceAttribute::memory_pools_supported) != 0;
    if (!obstacle) obstacle = choose_target();
  }

  /// A GPU that does not answer has an obstacle, and leaves the others usable.
  void ask(const auto& entry, auto... arguments) {
    if (obstacle) return;
    const Status status = entry(arguments...);
    if (status != Status::success) obstacle = call.failure(status, entry.symbol);
  }

  int attribute(DeviceAttribute which) {
    int value = 0;
    ask(api.get_attribute, &value, which, device);
    return value;
  }

  /// Returns the obstacle, if there is no target.
  std::optional<std::string> choose_target() {
    const std::string gpu = text("cuda:", call.index, " (", name, ") is sm_", limits.architecture);
    if (limits.architecture < oldest_architecture)
      return text(gpu, ", but Rapt needs sm_", oldest_architecture, " (Turing) or later");
    const FoundNvrtc& found = found_nvrtc();
    if (found.obstacle || !found.nvrtc) return found.obstacle;
    target = found.nvrtc->target_for(limits.architecture).value_or(0);
    if (target != 0) return {};
    const Version served = driver().version.value_or(found.nvrtc->version);
    return text(gpu, ", which NVRTC ", found.nvrtc->version.name(), " (",
                found.nvrtc->api.library.path(), ") cannot compile for. For one that can, ",
                advice_on_installing_nvrtc(served.major));
  }

  /// The primary context is the one that CUDA's runtime uses, and so PyTorch. It is retained for
  /// good. Two threads that retain it at once get the same one, so they need no lock.
  [[nodiscard]] CurrentContext enter() {
    require_driver();
    void* retained = context;
    if (retained == nullptr) {
      call(api.retain_context, &retained, device);
      context = retained;
      any_in_use = true;
    }
    return {call, retained};
  }

  /// Freeing fails only in a forked child, at exit or in a context that is already lost. In each
  /// case the memory is gone anyway, and an error would have nowhere to go.
  void give_back(const auto& entry, auto... arguments) noexcept {
    try {
      const CurrentContext current = enter();
      const OutsideCaptures outside(call);
      entry(arguments...);
    } catch (const std::exception&) {
      return;
    }
  }

  /// The module stays loaded only if the kernel is in it.
  void* load_function(const std::string& cubin, const std::string& kernel) const {
    void* module = nullptr;
    call(api.load_module, &module, cubin.data());
    void* function = nullptr;
    const Status status = api.get_function(&function, module, kernel.c_str());
    if (status != Status::success) api.unload_module(module);
    call.check(status, api.get_function.symbol);
    return function;
  }

  /// Gives the function, and the compiler's complaint about it.
  std::pair<void*, std::string> load_or_compile(const Source& source) const {
    const Recipe recipe = recipe_for(source, target);
    const CacheEntry entry(recipe);
    if (const std::optional<Compiled> cached = entry.read()) {
      try {
        return {load_function(cached->cubin, source.kernel), cached->complaint(source)};
      } catch (const BackendError&) {  // NOLINT(bugprone-empty-catch)
        // If the entry was not to blame, the same error will come again.
      }
    }
    const Compiled compiled = compile(recipe);
    void* function = load_function(compiled.cubin, source.kernel);
    entry.write(compiled);
    return {function, compiled.complaint(source)};
  }

  const Caller call;
  const DriverApi& api = call.api;
  int device = 0;
  std::string name;
  std::size_t memory_bytes = 0;
  bool has_pools = false;
  Limits limits{};
  int target = 0;  ///< The architecture that kernels are compiled for.
  std::optional<std::string> obstacle;
  std::atomic<void*> context = nullptr;
};

std::optional<std::string> machine_obstacle() {
  if (const auto& obstacle = driver().obstacle) return obstacle;
  if (const auto& obstacle = found_nvrtc().obstacle) return obstacle;
  for (int index = 0; index < gpu_count(); ++index)
    if (!Gpu::at(index).obstacle()) return {};
  return Gpu::at(0).obstacle();
}

int gpu_count() { return driver().gpu_count; }

Gpu::Gpu(int index) : state_(std::make_unique<State>(index)) {}

Gpu::~Gpu() = default;

Gpu& Gpu::at(int index) {
  const int count = require_driver().gpu_count;
  if (index < 0 || index >= count)
    fail<BackendError>("There is no cuda:", index, ", since the driver shows ", count,
                       count == 1 ? " GPU." : " GPUs.");
  // Never destroyed, like the driver. Of two threads that make the same one, the first wins.
  static auto* const all = new std::vector<std::atomic<Gpu*>>(count);
  std::atomic<Gpu*>& place = (*all)[index];
  Gpu* found = place;
  if (found != nullptr) return *found;
  auto* made = new Gpu(index);
  if (place.compare_exchange_strong(found, made)) return *made;
  delete made;
  return *found;
}

std::vector<Gpu*> Gpu::in_use() {
  std::vector<Gpu*> used;
  for (int index = 0; any_in_use && index < gpu_count(); ++index)
    if (Gpu& gpu = at(index); gpu.state_->context != nullptr) used.push_back(&gpu);
  return used;
}

int Gpu::index() const { return state_->call.index; }
const std::string& Gpu::name() const { return state_->name; }
const Limits& Gpu::limits() const { return state_->limits; }
std::size_t Gpu::memory_bytes() const { return state_->memory_bytes; }
const std::optional<std::string>& Gpu::obstacle() const { return state_->obstacle; }

Kernel Gpu::load(const Source& source, int threads, int shared_bytes) {
  if (const auto& why = obstacle()) fail<BackendError>("No kernel can be built: ", *why, ".");
  if (shared_bytes > limits().shared_per_block)
    fail<BackendError>(source.kernel, " needs ", shared_bytes,
                       " bytes of shared memory, but cuda:", index(), " gives a block at most ",
                       limits().shared_per_block, ".");
  const CurrentContext current = state_->enter();
  const OutsideCaptures outside(state_->call);
  auto [function, complaint] = state_->load_or_compile(source);
  if (shared_bytes > shared_bytes_by_default)
    state_->call(state_->api.set_attribute, function,
                 FunctionAttribute::max_dynamic_shared_size_bytes, shared_bytes);
  return {function, threads, shared_bytes, std::move(complaint)};
}

void Gpu::launch(const Kernel& kernel, std::uint32_t blocks, std::span<const std::byte> arguments,
                 void* stream) {
  const CurrentContext current = state_->enter();
  void* parameter = const_cast<std::byte*>(arguments.data());  // The driver only copies it.
  state_->call(state_->api.launch, kernel.function, blocks, 1, 1, kernel.threads, 1, 1,
               kernel.shared_bytes, stream, &parameter, nullptr);
}

gpu::TensorMap Gpu::map(const TensorLayout& layout) {
  const CurrentContext current = state_->enter();
  // The kernels need less alignment than cuda.h gives its own type.
  alignas(128) gpu::TensorMap map{};
  constexpr std::array<std::uint32_t, 4> steps = {1, 1, 1, 1};
  state_->call(state_->api.encode_tensor_map, &map,
               layout.is_bfloat16 ? MapType::bfloat16 : MapType::float16,
               static_cast<std::uint32_t>(layout.sizes.size()), const_cast<void*>(layout.data),
               layout.sizes.data(), layout.strides.data(), layout.box.data(), steps.data(),
               MapInterleave::none, MapSwizzle::of_128_bytes, MapPromotion::of_128_bytes,
               MapFill::zeros);
  return map;
}

void Gpu::fill_with_zeros(void* memory, std::size_t bytes, void* stream) {
  if (bytes == 0) return;
  const CurrentContext current = state_->enter();
  state_->call(state_->api.fill, address_of(memory), 0, bytes, stream);
}

void Gpu::upload(void* to, const void* from, std::size_t bytes, void* stream) {
  if (bytes == 0) return;
  // The driver would accept it, and each replay would read memory that has since been freed.
  if (is_capturing(stream))
    fail<BackendError>("An array cannot be copied from the host to cuda:", index(),
                       " while a graph is being captured, so put it on the GPU first.");
  const CurrentContext current = state_->enter();
  const OutsideCaptures outside(state_->call);
  state_->call(state_->api.upload, address_of(to), from, bytes, stream);
}

void* Gpu::allocate(std::size_t bytes, void* stream) {
  if (!state_->has_pools)
    fail<BackendError>("cuda:", index(), " (", name(),
                       ") cannot allocate in a stream's order, so pass the call a workspace or an "
                       "allocator.");
  const CurrentContext current = state_->enter();
  const OutsideCaptures outside(state_->call);
  DriverApi::Address address = 0;
  // For no bytes the driver would answer with null.
  const Status status = state_->api.allocate(&address, bytes > 0 ? bytes : 1, stream);
  if (status == Status::out_of_memory) return nullptr;
  state_->call.check(status, state_->api.allocate.symbol);
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void Gpu::release(void* memory, void* stream) noexcept {
  if (memory != nullptr) state_->give_back(state_->api.release, address_of(memory), stream);
}

std::shared_ptr<std::byte> Gpu::mapped_memory(std::size_t bytes) {
  const CurrentContext current = state_->enter();
  const OutsideCaptures outside(state_->call);
  void* memory = nullptr;
  // Every GPU that a 64-bit Linux drives shares the host's addresses, so none needs translating.
  state_->call(state_->api.allocate_on_host, &memory, bytes > 0 ? bytes : 1,
               host_memory_portable | host_memory_mapped);
  std::memset(memory, 0, bytes);
  return {static_cast<std::byte*>(memory), [state = state_.get()](std::byte* unused) {
            state->give_back(state->api.release_on_host, unused);
          }};
}

bool Gpu::is_capturing(void* stream) {
  const CurrentContext current = state_->enter();
  CaptureStatus capture = CaptureStatus::none;
  const Status status = state_->api.get_capture_status(stream, &capture);
  // This is the default stream, and it would wait for one that is capturing.
  if (status == Status::stream_capture_implicit) return true;
  state_->call.check(status, state_->api.get_capture_status.symbol);
  return capture != CaptureStatus::none;
}

void Gpu::wait_for(void* stream) {
  const CurrentContext current = state_->enter();
  const OutsideCaptures outside(state_->call);
  state_->call(state_->api.synchronize_stream, stream);
}

void Gpu::wait_for_all() {
  const CurrentContext current = state_->enter();
  state_->call(state_->api.synchronize_context);
}

}  // namespace rapt::cuda
