#include "cuda/runtime/faults.hpp"

#include <array>
#include <cstdlib>
#include <string_view>

#include "base/faults.hpp"
#include "base/text.hpp"
#include "cuda/runtime/memo.hpp"

namespace rapt::cuda {
namespace {

bool is_debugging() {
  const char* const value = std::getenv("RAPT_DEBUG");
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

[[noreturn]] void throw_for(const gpu::Fault& fault, Device device) {
  constexpr std::array names = {"attention",
                                "attention_packed",
                                "attention_cached",
                                "attention_backward",
                                "attention_packed_backward",
                                "attention_tangent",
                                "attention_packed_tangent",
                                "attention_backward_tangent",
                                "attention_packed_backward_tangent",
                                "weights",
                                "key_weights",
                                "write_cache"};
  const bool is_write = fault.entry_point == gpu::EntryPoint::write_cache;
  const std::string words =
      text(words_for(fault.finding), ".\n  A kernel found this in call ", fault.call, " on ",
           device, ", to ", names.at(static_cast<std::size_t>(fault.entry_point)),
           is_write ? ", which wrote nothing." : ", whose affected rows are NaN.",
           is_debugging() ? "" : " With RAPT_DEBUG=1 each call waits, and raises its own faults.");
  const FaultKind kind = fault.finding.kind;
  const bool is_function = kind == FaultKind::mask_function || kind == FaultKind::score_function;
  if (is_function && fault.finding.values[4] != 0) throw IndexError(words);
  throw KernelFaultError(words);
}

}  // namespace

Faults& Faults::of(Gpu& gpu) {
  // Never destroyed, since kernels may still be running while the process exits.
  static auto* const records = new Memo<Gpu*, std::unique_ptr<Faults>>();
  return *records->get(&gpu, [&] { return std::make_unique<Faults>(gpu); });
}

void Faults::wait_and_raise() {
  for (Gpu* gpu : Gpu::in_use()) {
    gpu->wait_for_all();
    of(*gpu).raise();
  }
}

Faults::Faults(Gpu& gpu) : gpu_(gpu), memory_(gpu.mapped_memory(sizeof(gpu::Fault))) {}

bool Faults::is_ready() const {
  return __atomic_load_n(&record()->is_ready, __ATOMIC_ACQUIRE) != 0;
}

void Faults::raise_earlier(void* stream) {
  if (is_ready() && !gpu_.is_capturing(stream)) raise();
}

void Faults::raise_if_debugging(void* stream) {
  if (!is_debugging() || gpu_.is_capturing(stream)) return;
  gpu_.wait_for(stream);
  raise();
}

void Faults::raise() {
  const std::scoped_lock lock(mutex_);
  if (!is_ready()) return;
  // Or the kernel's other threads would claim the record again, and throw one fault twice.
  gpu_.wait_for_all();
  const gpu::Fault fault = *record();
  __atomic_store_n(&record()->is_ready, 0, __ATOMIC_RELEASE);
  __atomic_store_n(&record()->is_claimed, 0, __ATOMIC_RELEASE);
  throw_for(fault, {DeviceKind::cuda, gpu_.index()});
}

}  // namespace rapt::cuda
