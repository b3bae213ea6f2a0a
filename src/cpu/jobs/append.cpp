#include "cpu/jobs/append.hpp"

#include "base/element.hpp"
#include "base/faults.hpp"
#include "base/float_mode.hpp"
#include "base/formats.hpp"
#include "cpu/jobs/cost.hpp"

namespace rapt::cpu {
namespace {

auto sequence_of(const gpu::Append& call, Index b) {
  return gpu::AppendedSequence(call, b, [](const char* address, DType type) {
    return read_integer(reinterpret_cast<const std::byte*>(address), type);
  });
}

std::byte* row_in(const gpu::Array& array, Index entry, Index token = 0, Index head = 0) {
  const Index offset = entry * array.entry_stride + token * array.row_stride;
  return reinterpret_cast<std::byte*>(array.data) + (offset + head * array.head_stride);
}

template <class Real>
void widen_row(const gpu::Array& array, const std::byte* row, int count, Real* to) {
  formats::with_type(array.type, [&]<class T>() {
    const auto widen_by = [&](Index stride) {
      for (int c = 0; c < count; ++c) {
        to[c] = static_cast<Real>(formats::widen(formats::load<T>(row + c * stride)));
      }
    };
    // Adjacent channels get a loop of their own, which is vector code.
    array.column_stride == sizeof(T) ? widen_by(sizeof(T)) : widen_by(array.column_stride);
  });
}

template <class Real, bool is_interleaved>
void rotate_token(const gpu::Append& call, const gpu::Append::Rotation& rotation, Index b,
                  Index token) {
  Real cos[max_head_size / 2];
  Real sin[max_head_size / 2];
  Real row[max_head_size];
  const int pairs = call.pairs;
  const int channels = call.channels;
  const Index position = sequence_of(call, b).position(rotation, token);
  widen_row(call.cos, row_in(call.cos, position), pairs, cos);
  widen_row(call.sin, row_in(call.sin, position), pairs, sin);
  for (Index head = 0; head < rotation.heads; ++head) {
    widen_row(rotation.from, row_in(rotation.from, b, token, head), channels, row);
    for (int n = 0; n < pairs; ++n) {
      const auto [first, second] = gpu::channel_pair(n, pairs, is_interleaved);
      gpu::rotate(row[first], row[second], cos[n], sin[n]);
    }
    std::byte* const to = row_in(rotation.to, b, token, head);
    formats::with_type(rotation.to.type, [&]<class T>() {
      for (int c = 0; c < channels; ++c)
        formats::store(to + c * sizeof(T), formats::narrow<T>(row[c]));
    });
  }
}

/// Each worker takes an equal share of q's tokens, and of k's.
class RotationJob final : public Job {
 public:
  RotationJob(const gpu::Append& call, int threads) : call_(call) {
    Index rows = 0;
    for (const gpu::Append::Rotation& each : call.rotations) rows += each.tokens * each.heads;
    workers_ =
        workers_for(2.0 * call.channels * static_cast<double>(call.sequences * rows), threads);
  }

  int workers() const override { return workers_; }
  std::size_t workspace_bytes() const override { return 0; }
  int phases() const override { return 1; }
  Index pieces(int /*phase*/) const override { return workers_; }

  void run_piece(int /*phase*/, Index piece, int /*worker*/,
                 std::byte* /*workspace*/) const noexcept override {
    const FloatMode mode(Subnormals::keep);
    for (const gpu::Append::Rotation& rotation : call_.rotations) {
      auto* const rotate = rotation.to.type == DType::f64 ? kernel<double>() : kernel<float>();
      const Range own = part_of(call_.sequences * rotation.tokens, 1, workers_, piece);
      for (Index n = own.begin; n < own.end; ++n) {
        rotate(call_, rotation, n / rotation.tokens, n % rotation.tokens);
      }
    }
  }

 private:
  template <class Real>
  auto kernel() const -> decltype(&rotate_token<float, true>) {
    return call_.is_interleaved ? rotate_token<Real, true> : rotate_token<Real, false>;
  }

  const gpu::Append& call_;
  int workers_;
};

}  // namespace

void locate(const gpu::Append& call) {
  const Index capacity = call.capacity();
  for (Index b = 0; b < call.sequences; ++b) {
    const auto sequence = sequence_of(call, b);
    sequence.check([](const checks::Check& check) {
      require(check);
      return true;
    });
    call.lengths[b] = sequence.length();
    // Attention checks every page that it reaches. These must be in range for a slot to be formed.
    for (Index token = 0; token < call.new_tokens; ++token) {
      require(sequence.check_page((sequence.length() - call.new_tokens + token) / call.page_size));
      call.slots[b * call.new_tokens + token] = sequence.slot(token);
    }
    for (Index n = 0; call.pages != nullptr && n < sequence.pages_reached(); ++n) {
      call.pages[b * call.table_columns + n] = sequence.page(n);
    }
    for (Index key = 0; call.key_mask != nullptr && key < sequence.length(); ++key) {
      call.key_mask[b * capacity + key] = sequence.has_key(key) ? 1 : 0;
    }
  }
}

std::unique_ptr<Job> plan_rotation(const gpu::Append& call, int threads) {
  return std::make_unique<RotationJob>(call, threads);
}

}  // namespace rapt::cpu
