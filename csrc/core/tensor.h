// A strided view of the caller's memory, in any dtype.
#pragma once

#include <type_traits>

#include "core/maths.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace fastdet {

enum class DType { Float32, Float16, BFloat16, Float64, Int64, Int32, Int16, Int8, UInt8 };

struct Float16 {
  uint16_t bits;

  FASTDET_INLINE operator float() const {
#if defined(__CUDA_ARCH__)
    return __half2float(__ushort_as_half(bits));
#elif defined(__aarch64__)
    return bit_cast<__fp16>(bits);
#else
    // Free of branches, so that loops over it vectorise, and of denormals, which the caller may flush.
    const int32_t magnitude = bits & 0x7fff;
    const uint32_t tiny = bit_cast<uint32_t>(float(magnitude) * 0x1p-24f), is_tiny = -uint32_t(magnitude < 0x0400);
    const uint32_t normal = (uint32_t(magnitude) << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
    return bit_cast<float>((tiny & is_tiny) | (normal & ~is_tiny) | uint32_t(bits & 0x8000) << 16);
#endif
  }
};

struct BFloat16 {
  uint16_t bits;

  FASTDET_INLINE operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

// Always three dimensions: missing leading ones have size 1. `data` is null for an absent tensor.
struct Tensor {
  const void* data;
  DType dtype;
  int64_t size[3];
  int64_t stride[3];  // in elements
};

FASTDET_INLINE int64_t offset_of(const Tensor& t, int64_t i, int64_t j, int64_t k) {
  return i * t.stride[0] + j * t.stride[1] + k * t.stride[2];
}

// Calls `use` with the tensor's data as a typed pointer: one branch for a whole loop.
template <class Use> FASTDET_INLINE void with_data(const Tensor& t, Use use) {
  switch (t.dtype) {
    case DType::Float32:
      return use(static_cast<const float*>(t.data));
    case DType::Float16:
      return use(static_cast<const Float16*>(t.data));
    case DType::BFloat16:
      return use(static_cast<const BFloat16*>(t.data));
    case DType::Float64:
      return use(static_cast<const double*>(t.data));
    case DType::Int64:
      return use(static_cast<const int64_t*>(t.data));
    case DType::Int32:
      return use(static_cast<const int32_t*>(t.data));
    case DType::Int16:
      return use(static_cast<const int16_t*>(t.data));
    case DType::Int8:
      return use(static_cast<const int8_t*>(t.data));
    case DType::UInt8:
      return use(static_cast<const uint8_t*>(t.data));
  }
}

FASTDET_INLINE int bytes_of(DType dtype) { return 0x112488224 >> 4 * int(dtype) & 15; }  // a digit each, from the right

// Reads the first `count` values. The addresses are worked out before the branch on dtype, or a CUDA kernel
// would keep a set for each.
template <class Real, int N>
FASTDET_INLINE void read_run(const Tensor& t, int64_t offset, int64_t stride, Real (&values)[N], int count = N) {
  const char* first = static_cast<const char*>(t.data) + offset * bytes_of(t.dtype);
  const int64_t step = stride * bytes_of(t.dtype);
  with_data(t, [&](auto* type) __attribute__((always_inline)) {
    std::decay_t<decltype(*type)> stored[N] = {};  // converting each at once would make the next load wait
    for (int i = 0; i < N; ++i) {
      if (i < count) stored[i] = *reinterpret_cast<decltype(type)>(first + i * step);
    }
    for (int i = 0; i < N; ++i) values[i] = i < count ? Real(stored[i]) : values[i];
  });
}

template <class Real> FASTDET_INLINE Real element(const Tensor& t, int64_t i, int64_t j, int64_t k) {
  Real value[1] = {};
  read_run(t, offset_of(t, i, j, k), 0, value);
  return value[0];
}

template <class Real, int N> FASTDET_INLINE void read_row(const Tensor& t, int64_t i, int64_t j, Real (&row)[N]) {
  read_run(t, offset_of(t, i, j, 0), t.stride[2], row);
}

}  // namespace fastdet
