#include "cpu/load.h"

namespace fastdet::FASTDET_ISA {
namespace {

using Quad = xsimd::make_sized_batch_t<float, 4>;

// xsimd cannot load half precision. The compiler vectorises the general case.
template <int Count, class From, class Real>
FASTDET_INLINE void convert(const From* __restrict from, Real* __restrict to) {
#ifdef __F16C__
  if constexpr (std::is_same_v<From, Float16> && std::is_same_v<Real, float>) {
    if constexpr (Count == 1) {
      *to = _cvtsh_ss(from->bits);
    } else if constexpr (Count == 4) {
      _mm_storeu_ps(to, _mm_cvtph_ps(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
    } else {
      for (int i = 0; i < Count; i += 8)
        _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
    }
    return;
  }
#endif
#pragma omp simd
  for (int i = 0; i < Count; ++i) to[i] = Real(from[i]);
}

template <class From> FASTDET_INLINE Quad load_quad(const From* row) {
  float values[4];
  convert<4>(row, values);
  return Quad::load_unaligned(values);
}

// The compiler would store two pairs and load them as one, which stalls the processor on every row.
FASTDET_INLINE Quad load_quad(const BFloat16* row) {
  using Halves = xsimd::make_sized_batch_t<uint16_t, 8>;
  uint64_t bits;
  memcpy(&bits, row, sizeof bits);
  const Halves halves = xsimd::bitwise_cast<uint16_t>(xsimd::make_sized_batch_t<uint64_t, 2>(bits));
  return xsimd::bitwise_cast<float>(zip_lo(Halves(0), halves));
}

template <class From> FASTDET_INLINE void transpose_four(const From* row, int64_t stride, float* to, int64_t pitch) {
  const Quad a = load_quad(row), b = load_quad(row + stride), c = load_quad(row + 2 * stride),
             d = load_quad(row + 3 * stride);
  const Quad ac_low = zip_lo(a, c), ac_high = zip_hi(a, c), bd_low = zip_lo(b, d), bd_high = zip_hi(b, d);
  zip_lo(ac_low, bd_low).store_unaligned(to);
  zip_hi(ac_low, bd_low).store_unaligned(to + pitch);
  zip_lo(ac_high, bd_high).store_unaligned(to + 2 * pitch);
  zip_hi(ac_high, bd_high).store_unaligned(to + 3 * pitch);
}

}  // namespace

template <class Real>
void load_run(const Tensor& from, int64_t offset, int64_t stride, int64_t count, Real filler, Real* to) {
  fill_last_batch(to, count, filler);
  with_data(from, [=](auto* data) {
    int64_t i = 0;
    if (stride == 1) {
      for (; i + kLanes <= count; i += kLanes) convert<kLanes>(data + offset + i, to + i);
    }
    for (; i < count; ++i) convert<1>(data + offset + i * stride, to + i);
  });
}

void gather(const Tensor& from, int64_t offset, int64_t stride, const int32_t* index, int count, float* to) {
  if (!from.data) return void(memset(to, 0, round_up(count, kLanes) * sizeof(float)));
  fill_last_batch(to, count, 0.0f);
  with_data(from, [=](auto* data) {
    for (int i = 0; i < count; ++i) convert<1>(data + offset + index[i] * stride, to + i);
  });
}

template <class Real>
void load_boxes(const Tensor& boxes, int64_t image, int64_t first, int64_t count, Columns<Box, Real> to) {
  const int64_t start = offset_of(boxes, image, first, 0), stride = boxes.stride[1];
  if constexpr (std::is_same_v<Real, float>) {
    if (boxes.stride[2] == 1) {
      for (int k = 0; k < 4; ++k) fill_last_batch(to.column(k), count, 0.0f);
      return with_data(boxes, [=](auto* data) {
        int64_t i = 0;
        for (; i + 4 <= count; i += 4) transpose_four(data + start + i * stride, stride, to.data + i, to.pitch);
        for (; i < count; ++i) {
          for (int k = 0; k < 4; ++k) convert<1>(data + start + i * stride + k, to.column(k) + i);
        }
      });
    }
  }
  for (int k = 0; k < 4; ++k) load_run(boxes, start + k * boxes.stride[2], stride, count, Real(0), to.column(k));
}

template void load_run(const Tensor&, int64_t, int64_t, int64_t, float, float*);
template void load_run(const Tensor&, int64_t, int64_t, int64_t, double, double*);
template void load_boxes(const Tensor&, int64_t, int64_t, int64_t, Columns<Box, float>);
template void load_boxes(const Tensor&, int64_t, int64_t, int64_t, Columns<Box, double>);

}  // namespace fastdet::FASTDET_ISA
