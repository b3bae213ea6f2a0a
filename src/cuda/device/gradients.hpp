// What the backward kernels of every family begin and end with.
#pragma once

#include "cuda/device/layout/operands.hpp"
#include "cuda/device/layout/parked.hpp"
#include "cuda/device/score/softmax.hpp"

namespace rapt::gpu {

/// The terms of a thread's rows, in a block that owns them.
template <class From = Operands>
class HeldTerms {
 public:
  RAPT_INLINE HeldTerms(const Sequence& s, Range rows) {
    RAPT_UNROLLED
    for (int r = 0; r < held_rows; ++r) {
      const int row = lesser(rows.begin + row_offset(r), rows.end - 1);
      terms_[r] = From::terms_of_row(s, row);
    }
  }

  RAPT_INLINE typename From::Terms operator()(int q) const { return terms_[q]; }

  RAPT_INLINE bool has_huge() const {
    return any_huge([&](int q) { return terms_[q].exponent; });
  }

 private:
  typename From::Terms terms_[held_rows];
};

template <int channels>
RAPT_INLINE void store_query_gradients(const Sequence& before, Range rows, int chunk,
                                       const Fragment<channels>& d_q, Real scale) {
  const Sequence s = before.read_again();
  const GroupRows<variant::result_type> to(s, s.call.grad_q, s.call.key_size);
  store_rows(d_q, scale * s.taint(), to, rows, chunk);
}

template <int key_channels, int value_channels>
RAPT_INLINE void store_key_gradients(const Sequence& before, Range keys, int chunk,
                                     const Fragment<key_channels>& d_k,
                                     const Fragment<value_channels>& d_v, Real scale) {
  const Sequence s = before.read_again();
  const Call& call = s.call;
  store_rows(d_k, scale * s.taint(),
             HeadRows<variant::result_type>(s, call.grad_k, call.key_size, s.kv_head, s.key_slot),
             keys, chunk);
  store_rows(
      d_v, value_of(call.dropout_scale) * s.taint(),
      HeadRows<variant::second_result_type>(s, call.grad_v, call.value_size, s.kv_head, s.key_slot),
      keys, chunk);
}

}  // namespace rapt::gpu
