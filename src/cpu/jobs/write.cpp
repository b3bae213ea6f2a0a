#include "cpu/jobs/write.hpp"

#include <cstring>
#include <limits>

#include "base/element.hpp"
#include "base/faults.hpp"
#include "base/float_mode.hpp"
#include "base/formats.hpp"
#include "cpu/jobs/cost.hpp"

namespace rapt::cpu {
namespace {

/// Calls visit(channel, address). Adjacent channels get a loop of their own, which is vector code.
template <class T, class Byte, class Visit>
void for_each_channel(const BasicSlice<Byte>& slice, Index head, Index channels,
                      const Visit& visit) {
  Byte* const row = slice.at(head);
  const Index stride = slice.column_stride;
  if (stride == sizeof(T)) {
    for (Index c = 0; c < channels; ++c) visit(c, row + c * sizeof(T));
  } else {
    for (Index c = 0; c < channels; ++c) visit(c, row + c * stride);
  }
}

void copy_row(const Slice& from, const MutableSlice& to, Index head, Index channels) {
  const Index bytes = size_of(from.dtype);
  if (from.column_stride == bytes && to.column_stride == bytes) {
    std::memcpy(to.at(head), from.at(head), channels * bytes);
    return;
  }
  formats::with_type(from.dtype, [&]<class T>() {
    for_each_channel<T>(to, head, channels, [&](Index c, std::byte* element) {
      std::memcpy(element, from.at(head, 0, c), sizeof(T));
    });
  });
}

template <checks::Refused refused>
bool can_store_token(const Operand& tokens, const Slice& from) {
  const Index heads = tokens.size(tokens.axes.head);
  const Index channels = tokens.size(tokens.axes.column);
  return formats::with_type(from.dtype, [&]<class T>() {
    int faults = 0;
    for (Index head = 0; head < heads && faults == 0; ++head) {
      for_each_channel<T>(from, head, channels, [&](Index /*c*/, const std::byte* element) {
        faults += checks::can_store(refused, formats::widen(formats::load<T>(element))) ? 0 : 1;
      });
    }
    return faults == 0;
  });
}

bool can_store(const CacheWrite::Side& side, const Slice& from) {
  using enum checks::Refused;
  if (side.refused == nothing) return true;
  return side.refused == not_finite ? can_store_token<not_finite>(side.tokens, from)
                                    : can_store_token<too_large>(side.tokens, from);
}

template <class Real>
void convert_row(const Slice& from, const MutableSlice& to, Index head, Index channels,
                 double scale) {
  Real row[max_head_size];
  formats::with_type(from.dtype, [&]<class T>() {
    for_each_channel<T>(from, head, channels, [&](Index c, const std::byte* element) {
      row[c] = static_cast<Real>(formats::widen(formats::load<T>(element)));
    });
  });
  if (to.dtype == DType::f8_e4m3) {
    // float8 has no infinity, and would saturate, so it stores NaN for one.
    for (Index c = 0; c < channels; ++c) {
      row[c] = checks::is_finite(row[c]) ? row[c] : std::numeric_limits<Real>::quiet_NaN();
    }
  }
  if (scale != 1) {
    for (Index c = 0; c < channels; ++c) row[c] /= static_cast<Real>(scale);
  }
  formats::with_type(to.dtype, [&]<class T>() {
    for_each_channel<T>(to, head, channels, [&](Index c, std::byte* element) {
      formats::store(element, formats::narrow<T>(row[c]));
    });
  });
}

void store(const CacheWrite::Side& side, const Slice& from, const MutableSlice& to) {
  const Operand& tokens = side.tokens;
  const Index channels = tokens.size(tokens.axes.column);
  for (Index head = 0; head < tokens.size(tokens.axes.head); ++head) {
    const double scale = side.scales.empty() ? 1 : side.scales[head];
    if (from.dtype == to.dtype && scale == 1) {
      copy_row(from, to, head, channels);
    } else if (from.dtype == DType::f64 || to.dtype == DType::f64) {
      convert_row<double>(from, to, head, channels, scale);
    } else {
      convert_row<float>(from, to, head, channels, scale);
    }
  }
}

/// In the units of cost_of, where copying a number costs about half, and converting it about two.
double cost_of_token(const CacheWrite& write) {
  double cost = 0;
  for (const CacheWrite::Side& side : write.sides) {
    const MutableOperand& cache = side.cache;
    const Index numbers = cache.size(cache.axes.head) * cache.size(cache.axes.column);
    const bool is_copy = side.tokens.tensor.dtype == cache.tensor.dtype && side.scales.empty();
    cost += static_cast<double>(numbers) * (is_copy ? 0.5 : 2);
  }
  return cost;
}

}  // namespace

WriteJob::WriteJob(const CacheWrite& write, int threads)
    : write_(write),
      workers_(
          workers_for(cost_of_token(write) * static_cast<double>(write.slots.size()), threads)) {}

void WriteJob::run_piece(int phase, Index piece, int /*worker*/,
                         std::byte* /*workspace*/) const noexcept {
  const FloatMode mode(Subnormals::keep);
  const bool is_check = phase < phases() - 1;
  if (is_faulty_) return;
  const Range own = part_of(std::ssize(write_.slots), 1, workers_, piece);
  for (const CacheWrite::Side& side : write_.sides) {
    for (Index n = own.begin; n < own.end; ++n) {
      if (write_.slots[n] < 0) continue;
      const Slice from = write_.token(side.tokens, n);
      if (!is_check) {
        store(side, from, write_.slot(side.cache, n));
      } else if (!can_store(side, from)) {
        is_faulty_ = true;
        return;
      }
    }
  }
}

void WriteJob::raise_fault() const {
  if (!is_faulty_) return;
  const FloatMode mode(Subnormals::keep);
  for (Index number = 0; number < std::ssize(write_.sides); ++number) {
    const CacheWrite::Side& side = write_.sides[number];
    const Operand& tokens = side.tokens;
    for (Index n = 0; n < std::ssize(write_.slots); ++n) {
      const Slice from = write_.token(tokens, n);
      if (write_.slots[n] < 0 || can_store(side, from)) continue;
      for (Index head = 0; head < tokens.size(tokens.axes.head); ++head) {
        for (Index c = 0; c < tokens.size(tokens.axes.column); ++c) {
          const double value = read_float(from.at(head, 0, c), from.dtype);
          require(checks::element(side.refused, number, n, head, c, value));
        }
      }
    }
  }
  fail("k or v changed during the write; expected no other thread to write them");
}

}  // namespace rapt::cpu
