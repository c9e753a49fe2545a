// The GPU's approximate instructions, each as wrong as the PTX ISA allows.
//
// A hash of the input picks the direction. So a result repeats, as on a GPU, but is neither monotonic nor exact
// anywhere other than at the documented special cases.
#pragma once

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

namespace emulator::approximate {

inline float flush(float x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }

inline float direction_for(float input) {
  uint32_t bits;
  memcpy(&bits, &input, sizeof bits);
  return bits * 0x9e3779b1u >> 31 ? INFINITY : -INFINITY;
}

// Steps from the correctly rounded result. Zeros, infinities and NaN stay as they are.
inline float off_by(int ulps, float rounded, float input) {
  for (int i = 0; i < ulps && isnormal(rounded); ++i) rounded = nextafterf(rounded, direction_for(input));
  return flush(rounded);
}

inline float ex2(float x) { return flush(x) == 0 ? 1 : off_by(2, float(::exp2(double(x))), x); }
inline float rcp(float x) { return off_by(1, 1 / flush(x), x); }

// Its bound is a relative error, of 2^-23.
inline float sqrt(float x) {
  const double exact = ::sqrt(double(flush(x)));
  float result = off_by(2, float(exact), x);
  while (fabs(result - exact) > exact * 0x1p-23) result = nextafterf(result, float(exact));
  return result;
}

}  // namespace emulator::approximate
