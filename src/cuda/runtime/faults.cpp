#include "cuda/runtime/faults.hpp"

#include <array>
#include <bit>
#include <cstdlib>
#include <string_view>

#include "base/text.hpp"
#include "cuda/runtime/memo.hpp"

namespace rapt::cuda {
namespace {

using gpu::FaultKind;

bool is_debugging() {
  const char* const value = std::getenv("RAPT_DEBUG");
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

std::string name_of_argument(Index argument) {
  constexpr std::array names = {"key_mask", "mask", "new_token_mask", "bias"};
  const Index bias = argument - static_cast<Index>(gpu::Argument::first_of_biases);
  return bias < 0 ? names.at(argument) : text("bias[", bias, "]");
}

/// The words of the CPU's validation, as far as the kernel has told enough.
std::string words_for(const gpu::Fault& fault) {
  const auto [a, b, c, d, e] = fault.values;
  switch (fault.kind) {
    case FaultKind::query_offset:
    case FaultKind::key_offset: {
      const std::string_view of = fault.kind == FaultKind::query_offset ? "q" : "k";
      return text("cu_seqlens_", of, "[", a, "] is ", b,
                  b < 0 || b > d ? text("; expected an offset from 0 to the ", d, " tokens of ", of)
                                 : text(", after ", c, "; expected offsets that never decrease"));
    }
    case FaultKind::length:
      return text("kv_lengths[", a, "] is ", b, "; expected a length from 0 to the capacity, ", c);
    case FaultKind::page:
      return text("page_table[", a, ", ", b, "] is ", c, ", and a length of ", d,
                  " reaches it; expected the number of one of the ", e, " pages of k_cache");
    case FaultKind::start:
      return text("q_start is ", a, "; expected a position within 2^56 of zero");
    case FaultKind::key_mask: return text("key_mask holds ", a, "; expected only 0 and 1");
    case FaultKind::scale:
      return text(a == 0 ? "k_scale" : "v_scale", " is ",
                  double{std::bit_cast<float>(static_cast<std::uint32_t>(c))}, " for KV head ", b,
                  "; expected a positive number in float32's normal range");
    case FaultKind::too_few_rows:
    case FaultKind::too_few_columns:
      return text(name_of_argument(a), " has an axis of ", b, ", but sequence ", c, " has ", d,
                  fault.kind == FaultKind::too_few_rows ? " queries" : " keys",
                  "; expected an axis of 1, or one as long as the longest sequence");
    case FaultKind::uncovered:
      return text("mask does not cover sequence ", a, ", which has positions [", b, ", ", b + c,
                  ") and keys [0, ", d,
                  "). Build a larger mask, or pass the mask function itself, which takes any "
                  "position");
    case FaultKind::mask_function:
    case FaultKind::score_function:
      return text(fault.kind == FaultKind::mask_function ? "mask " : "score_mod ",
                  e != 0 ? "read a table out of range, or divided" : "divided",
                  " an integer by zero at (batch, head, query, key) = ", Dims{a, b, c, d});
    case FaultKind::slot:
      return text("slots holds ", b, " for token ", a, "; expected -1 or one of the ", c,
                  " slots of k_cache");
    case FaultKind::slot_twice:
      return text("slots holds ", b, " twice, once for token ", a,
                  "; expected a slot of its own for each, or -1 to skip one");
    case FaultKind::v_differs:
      return text("v_cache is some channels of k_cache, but token ", a,
                  " of v differs from k there; expected v to be those channels of k");
    case FaultKind::scales_differ:
      return "v_cache is some channels of k_cache, but v_scale differs from k_scale; expected the "
             "same scale";
  }
  return "the record of a fault is damaged";
}

[[noreturn]] void throw_for(const gpu::Fault& fault, Device device) {
  constexpr std::array names = {"attention",
                                "attention_packed",
                                "attention_cached",
                                "attention_backward",
                                "attention_packed_backward",
                                "weights",
                                "key_weights",
                                "write_cache"};
  const bool is_write = fault.entry_point == gpu::EntryPoint::write_cache;
  const std::string words =
      text(words_for(fault), ".\n  A kernel found this in call ", fault.call, " on ", device,
           ", to ", names.at(static_cast<std::size_t>(fault.entry_point)),
           is_write ? ", which wrote nothing." : ", whose affected rows are NaN.",
           is_debugging() ? "" : " With RAPT_DEBUG=1 each call waits, and raises its own faults.");
  const bool is_function =
      fault.kind == FaultKind::mask_function || fault.kind == FaultKind::score_function;
  if (is_function && fault.values[4] != 0) throw IndexError(words);
  throw ArgumentError(words);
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
