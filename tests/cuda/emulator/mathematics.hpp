// The overloads of C's mathematical functions that NVRTC has built in. Reading <cmath> would take
// as long as building a small kernel, and would offer much that NVRTC lacks.
#pragma once

// NOLINTBEGIN(bugprone-macro-parentheses)
#define RAPT_OVERLOAD(name, parameters, float_parameters, arguments) \
  extern "C" double name parameters noexcept;                        \
  inline float name float_parameters { return __builtin_##name##f arguments; }
// NOLINTEND(bugprone-macro-parentheses)
#define RAPT_UNARY(name) RAPT_OVERLOAD(name, (double x), (float x), (x))
#define RAPT_BINARY(name) RAPT_OVERLOAD(name, (double x, double y), (float x, float y), (x, y))

RAPT_UNARY(atan)
RAPT_UNARY(ceil)
RAPT_UNARY(cos)
RAPT_UNARY(erf)
RAPT_UNARY(exp)
RAPT_UNARY(exp2)
RAPT_UNARY(expm1)
RAPT_UNARY(fabs)
RAPT_UNARY(floor)
RAPT_UNARY(log)
RAPT_UNARY(log1p)
RAPT_UNARY(log2)
RAPT_UNARY(rint)
RAPT_UNARY(sin)
RAPT_UNARY(sqrt)
RAPT_UNARY(tanh)
RAPT_UNARY(trunc)
RAPT_BINARY(copysign)
RAPT_BINARY(fmax)
RAPT_BINARY(fmin)
RAPT_BINARY(fmod)
RAPT_BINARY(pow)
RAPT_OVERLOAD(fma, (double x, double y, double z), (float x, float y, float z), (x, y, z))

inline bool isnan(float x) { return __builtin_isnan(x) != 0; }
inline bool isnan(double x) { return __builtin_isnan(x) != 0; }

#undef RAPT_BINARY
#undef RAPT_UNARY
#undef RAPT_OVERLOAD
