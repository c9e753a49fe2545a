// Scalar twins of xsimd's functions, so that one template serves a SIMD batch and a CUDA thread.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef FASTDET_EMULATOR
#include <approximate.h>
#endif

// Always inlined: the linker could otherwise hand baseline code a copy built for AVX-512.
#define FASTDET_HOST_INLINE inline __attribute__((always_inline))
#ifdef __CUDACC__
#define FASTDET_INLINE __host__ __device__ __forceinline__
#else
#define FASTDET_INLINE FASTDET_HOST_INLINE
#endif

namespace fastdet {

constexpr float kInfinity = INFINITY;
constexpr float kNaN = NAN;

// What min and max do with a NaN differs between x86, Arm and CUDA: never rely on it.
#if defined(__CUDA_ARCH__) || defined(FASTDET_EMULATOR)
FASTDET_INLINE float min(float a, float b) { return ::fminf(a, b); }
FASTDET_INLINE float max(float a, float b) { return ::fmaxf(a, b); }
#endif
template <class T> FASTDET_INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> FASTDET_INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> FASTDET_INLINE T select(bool take_a, T a, T b) { return take_a ? a : b; }

FASTDET_INLINE bool any(bool lane) { return lane; }
FASTDET_INLINE float abs(float x) { return ::fabsf(x); }
FASTDET_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
FASTDET_INLINE float sqrt(float x) { return ::sqrtf(x); }
FASTDET_INLINE float exp(float x) { return ::expf(x); }
FASTDET_INLINE double exp(double x) { return ::exp(x); }
FASTDET_INLINE float log(float x) { return ::logf(x); }
FASTDET_INLINE float atan(float x) { return ::atanf(x); }
FASTDET_INLINE double atan(double x) { return ::atan(x); }

// For class scores, never for an IoU. A GPU uses its own approximations, which flush denormals to zero and need not be
// monotonic. Its reciprocal is within 1 ulp, and its square root within 2^-23 of itself. Its exp is within
// 2 + 1.173 |x| ulp: 2 from ex2, and the rest from rounding x log2(e).
template <class T> FASTDET_INLINE T quick_exp(T x) { return exp(x); }
template <class T> FASTDET_INLINE T quick_divide(T a, T b) { return a / b; }
template <class T> FASTDET_INLINE T quick_sqrt(T x) { return sqrt(x); }
#ifdef __CUDA_ARCH__
#define FASTDET_APPROXIMATE(instruction, x) asm(#instruction ".approx.ftz.f32 %0, %0;" : "+f"(x))
#elif defined(FASTDET_EMULATOR)
#define FASTDET_APPROXIMATE(instruction, x) x = ::emulator::approximate::instruction(x)
#endif
#ifdef FASTDET_APPROXIMATE
FASTDET_INLINE float quick_exp(float x) {
  x *= 1.44269504f;
  FASTDET_APPROXIMATE(ex2, x);
  return x;
}
FASTDET_INLINE float quick_divide(float a, float b) {
  FASTDET_APPROXIMATE(rcp, b);
  return a * b;
}
FASTDET_INLINE float quick_sqrt(float x) {
  FASTDET_APPROXIMATE(sqrt, x);
  return x;
}
#endif

// Unlike min and max, these keep a NaN.
template <class T> FASTDET_INLINE T at_least(T x, T low) { return select(x < low, low, x); }
template <class T> FASTDET_INLINE T at_most(T x, T high) { return select(x > high, high, x); }

template <class T> FASTDET_INLINE T clamp_probability(T p) { return at_most(at_least(p, T(0)), T(1)); }

// A zero denominator gives 0.
template <class T> FASTDET_INLINE T ratio(T a, T b) { return select(b == T(0), T(0), a / b); }

template <class To, class From> FASTDET_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FASTDET_INLINE float bits_as_number(float x) { return float(bit_cast<int32_t>(x)); }

// Just below -log(x), without a log: a float's bits, read as an integer, are at most 0.0861 under its log2.
template <class T> FASTDET_INLINE T least_log_loss(T x) {
  constexpr float kLog2 = 0.6931472f;
  return T((127 - 0.087f) * kLog2) - bits_as_number(x) * T(0x1p-23f * kLog2);
}

// Lowest power first.
template <class T, class... Higher> FASTDET_INLINE T polynomial(T x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return T(lowest);
  } else {
    return fma(polynomial(x, higher...), x, T(lowest));
  }
}

// These two serve a narrow range, to about 2e-7, and so skip the special cases on which exp and log spend most.
FASTDET_INLINE float exp_below_zero(float x) { return quick_exp(x); }  // from -80; cpu/simd.h has that of a batch
template <class T> FASTDET_INLINE T log1p_of_fraction(T x) {
  return x * polynomial(x, 0.99999994f, -0.499994457f, 0.333181202f, -0.248353988f, 0.190768808f, -0.136022478f,
                        0.0775160864f, -0.0290740654f, 0.0051261019f);
}

template <class T> FASTDET_INLINE T softplus(T x) { return at_least(x, T(0)) + log(T(1) + exp(-abs(x))); }

// The number of bits that `n` needs.
FASTDET_HOST_INLINE int bit_width(uint64_t n) { return n ? 64 - __builtin_clzll(n) : 0; }

FASTDET_INLINE constexpr int64_t divide_up(int64_t n, int64_t step) { return (n + step - 1) / step; }
FASTDET_INLINE constexpr int64_t round_up(int64_t n, int64_t step) { return divide_up(n, step) * step; }

}  // namespace fastdet
