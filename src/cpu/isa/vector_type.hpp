#pragma once

namespace rapt::cpu {

// An alias template would lose the attribute in GCC; a member typedef keeps it.
template <class T, int count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(count * sizeof(T))));  // NOLINT(modernize-use-using)
};

/// The compiler's vector of `count` elements, with the usual operators working lane by lane.
template <class T, int count>
using Vector = typename VectorOf<T, count>::Type;

}  // namespace rapt::cpu
