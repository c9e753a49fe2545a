// Writing gradients in the dtype and layout of the caller's tensors, so that no launch has to convert them.
#pragma once

#include "core/box.h"

namespace fastdet {

// Both round to the nearest, and ties to even, as torch does.
FASTDET_INLINE BFloat16 to_bfloat16(float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {uint16_t(x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0)};
}

FASTDET_INLINE Float16 to_float16(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const float size = abs(x);
  const uint32_t bits = bit_cast<uint32_t>(size), sign = bit_cast<uint32_t>(x) >> 16 & 0x8000;
  // Beside 0.5, a float's last bit is worth 2^-24, which is the step between float16's denormals.
  const uint32_t denormal = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const uint32_t magnitude = size < 0x1p-14f ? denormal : size < 65520 ? normal : x == x ? 0x7c00 : 0x7e00;
  return {uint16_t(sign | magnitude)};
#endif
}

// Writes `count` values along the last dimension of an output, which has a floating dtype.
FASTDET_INLINE void store_run(const Tensor& to, int64_t offset, const float* values, int count) {
  const auto store = [&](auto convert) __attribute__((always_inline)) {
    auto* const first = static_cast<decltype(convert(0))*>(const_cast<void*>(to.data)) + offset;
    for (int i = 0; i < count; ++i) first[i * to.stride[2]] = convert(values[i]);
  };
  if (to.dtype == DType::Float32) store([](float x) __attribute__((always_inline)) { return x; });
  if (to.dtype == DType::Float64) store([](float x) __attribute__((always_inline)) { return double(x); });
  if (to.dtype == DType::Float16) store([](float x) __attribute__((always_inline)) { return to_float16(x); });
  if (to.dtype == DType::BFloat16) store([](float x) __attribute__((always_inline)) { return to_bfloat16(x); });
}

FASTDET_INLINE void store_element(const Tensor& to, int64_t i, int64_t j, int64_t k, float value) {
  store_run(to, offset_of(to, i, j, k), &value, 1);
}

FASTDET_INLINE void store_box(const Tensor& to, int64_t image, int64_t index, const Box<float>& box) {
  const float row[] = {box.x1, box.y1, box.x2, box.y2};
  store_run(to, offset_of(to, image, index, 0), row, 4);
}

}  // namespace fastdet
