#include "cpu/jobs/write.hpp"

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/element.hpp"
#include "base/faults.hpp"
#include "base/float_mode.hpp"
#include "base/formats.hpp"
#include "cpu/backends.hpp"
#include "cpu/jobs/cost.hpp"

namespace rapt::cpu {
namespace {

Index heads_of(const Operand& tokens) { return tokens.size(tokens.axes.head); }
int channels_of(const Operand& tokens) { return static_cast<int>(tokens.size(tokens.axes.column)); }

const Kernels& kernels_for(const CacheWrite::Side& side) {
  const bool is_wide =
      side.tokens.tensor.dtype == DType::f64 || side.cache.tensor.dtype == DType::f64;
  return widest_kernels(is_wide ? DType::f64 : DType::f32);
}

bool is_copy(const CacheWrite::Side& side) {
  return side.tokens.tensor.dtype == side.cache.tensor.dtype &&
         std::ranges::all_of(side.scales, [](double scale) { return scale == 1; });
}

void copy(const TokenWrite& write) {
  const Slice& from = write.from;
  const MutableSlice& to = write.to;
  const Index bytes = size_of(from.dtype);
  const Index row_bytes = write.channels * bytes;
  for (Index head = 0; head < write.heads && write.token_scales; ++head) {
    formats::store(write.token_scales.at(head), 1.0F);
  }
  if (from.column_stride != bytes || to.column_stride != bytes) {
    formats::with_type(from.dtype, [&]<class T>() {
      for (Index head = 0; head < write.heads; ++head) {
        for (int c = 0; c < write.channels; ++c)
          std::memcpy(to.at(head, 0, c), from.at(head, 0, c), sizeof(T));
      }
    });
  } else if (from.head_stride == row_bytes && to.head_stride == row_bytes) {
    std::memcpy(to.data, from.data, write.heads * row_bytes);
  } else {
    for (Index head = 0; head < write.heads; ++head)
      std::memcpy(to.at(head), from.at(head), row_bytes);
  }
}

/// The first number of token `n` that the cache refuses, if there is one. `number` is the side's.
std::optional<Finding> refusal(const Kernels& kernels, const CacheWrite& write, Index number,
                               Index n) {
  const CacheWrite::Side& side = write.sides[number];
  const Slice from = write.token(side.tokens, n);
  const Index heads = heads_of(side.tokens);
  const int channels = channels_of(side.tokens);
  // Only a rare token is read number by number.
  const double largest = kernels.largest_in(from, heads, channels);
  if (checks::is_finite(largest) && checks::can_store(side.refused, largest)) return {};
  for (Index head = 0; head < heads; ++head) {
    for (Index c = 0; c < channels; ++c) {
      const double value = read_float(from.at(head, 0, c), from.dtype);
      const checks::Check check = checks::element(side.refused, number, n, head, c, value);
      if (!check.holds) return check.otherwise;
    }
  }
  return {};
}

/// Slots lie anywhere, so the hardware does not see the next one coming, and a conversion's stores
/// would wait for it. GCC drops a call to a function that only prefetches, so this one is inlined.
[[gnu::always_inline]] inline void fetch(const MutableSlice& slot, const Operand& tokens) {
  constexpr Index line_bytes = 64;
  if (slot.column_stride != size_of(slot.dtype)) return;
  const Index bytes = channels_of(tokens) * slot.column_stride;
  for (Index head = 0, heads = heads_of(tokens); head < heads; ++head) {
    for (Index n = 0; n < bytes; n += line_bytes) __builtin_prefetch(slot.at(head) + n, 1);
  }
}

void store(const Kernels& kernels, const CacheWrite& write, const CacheWrite::Side& side,
           Range tokens) {
  const bool converts = !is_copy(side);
  auto* const store_token = converts ? kernels.write : copy;
  for (Index n = tokens.begin; n < tokens.end; ++n) {
    if (write.slots[n] == checks::no_slot) continue;
    if (converts && n + 1 < tokens.end && write.slots[n + 1] != checks::no_slot) {
      fetch(write.slot(side.cache, n + 1), side.tokens);
    }
    store_token(
        {.from = write.token(side.tokens, n),
         .to = write.slot(side.cache, n),
         .heads = heads_of(side.tokens),
         .channels = channels_of(side.tokens),
         .head_scales = side.scales.empty() ? nullptr : side.scales.data(),
         .token_scales = side.token_scales ? write.slot(side.token_scales, n) : MutableSlice{}});
  }
}

/// In the units of cost_of, where copying a number costs about half, and converting it about one.
double cost_of_token(const CacheWrite& write) {
  double cost = 0;
  for (const CacheWrite::Side& side : write.sides) {
    const MutableOperand& cache = side.cache;
    const Index numbers = cache.size(cache.axes.head) * cache.size(cache.axes.column);
    cost += static_cast<double>(numbers) * (is_copy(side) ? 0.5 : 1);
  }
  return cost;
}

}  // namespace

WriteJob::WriteJob(const CacheWrite& write, int threads)
    : write_(write),
      kernels_{&kernels_for(write.sides.front()), &kernels_for(write.sides.back())},
      workers_(
          workers_for(cost_of_token(write) * static_cast<double>(write.slots.size()), threads)) {}

void WriteJob::run_piece(int phase, Index piece, int /*worker*/,
                         std::byte* /*workspace*/) const noexcept {
  const FloatMode mode(Subnormals::keep);
  if (is_faulty_) return;
  const Range own = part_of(std::ssize(write_.slots), 1, workers_, piece);
  if (phase == phases() - 1) {
    for (std::size_t n = 0; n < write_.sides.size(); ++n)
      store(*kernels_[n], write_, write_.sides[n], own);
  } else if (first_refusal(own)) {
    is_faulty_ = true;
  }
}

std::optional<Finding> WriteJob::first_refusal(Range tokens) const {
  for (Index side = 0; side < std::ssize(write_.sides); ++side) {
    if (write_.sides[side].refused == checks::Refused::nothing) continue;
    for (Index n = tokens.begin; n < tokens.end; ++n) {
      if (write_.slots[n] == checks::no_slot) continue;
      if (const std::optional<Finding> found = refusal(*kernels_[side], write_, side, n))
        return found;
    }
  }
  return {};
}

void WriteJob::raise_fault() const {
  if (!is_faulty_) return;
  const FloatMode mode(Subnormals::keep);
  if (const std::optional<Finding> found = first_refusal({0, std::ssize(write_.slots)})) {
    fail(words_for(*found));
  }
  fail("k or v changed during the write; expected no other thread to write them");
}

}  // namespace rapt::cpu
