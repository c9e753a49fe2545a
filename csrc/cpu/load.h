// Reads the caller's tensors, whatever their dtype and strides, into float or double.
#pragma once

#include "cpu/simd.h"

namespace fastdet::FASTDET_ISA {

// Pads `count` values, yet to be written, to a whole batch.
template <class Real> FASTDET_INLINE void fill_last_batch(Real* to, int64_t count, Real filler) {
  if (count % kLanesOf<Real>) Batch<Real>(filler).store_unaligned(to + count - count % kLanesOf<Real>);
}

// Converts `count` elements, `stride` apart, and pads `to` with `filler` up to a whole batch.
template <class Real>
void load_run(const Tensor& from, int64_t offset, int64_t stride, int64_t count, Real filler, Real* to);

// The same, but points into the tensor itself where that already has the layout.
template <class Real>
FASTDET_INLINE const Real* view_run(const Tensor& from, int64_t offset, int64_t stride, int64_t count, Real filler,
                                    Real* scratch) {
  constexpr DType dtype = sizeof(Real) == 4 ? DType::Float32 : DType::Float64;
  if (from.dtype == dtype && stride == 1 && count % kLanesOf<Real> == 0)
    return static_cast<const Real*>(from.data) + offset;
  load_run(from, offset, stride, count, filler, scratch);
  return scratch;
}

// Starts to fetch the first few cache lines of a row.
FASTDET_INLINE void prefetch_run(const Tensor& from, int64_t offset) {
  if (from.stride[2] != 1) return;
  with_data(from, [&](auto* data) {
    for (int64_t i = 0; i < min<int64_t>(from.size[2], 128); i += 64 / sizeof(*data))
      __builtin_prefetch(data + offset + i);
  });
}

// to[i] = from[offset + index[i] * stride], padded with 0 up to a whole batch. An absent tensor gives 0.
void gather(const Tensor& from, int64_t offset, int64_t stride, const int32_t* index, int count, float* to);

// to[i] = from[index[i]], padded with `filler` up to a whole batch.
template <template <class> class Record>
FASTDET_INLINE void gather(Columns<Record> from, const int32_t* index, int count, const Record<Floats>& filler,
                           Columns<Record> to) {
  if (count % kLanes) to.set(count - count % kLanes, filler);
  for (int i = 0; i < count; ++i) to.set(i, from.at(index[i]));
}

FASTDET_INLINE void gather(Columns<Box> from, const int32_t* index, int count, Columns<Box> to) {
  gather(from, index, count, nowhere<Floats>(), to);
}

// Rows `first` to `first + count` of boxes[image], as stored, padded with 0 up to a whole batch.
template <class Real>
void load_boxes(const Tensor& boxes, int64_t image, int64_t first, int64_t count, Columns<Box, Real> to);

}  // namespace fastdet::FASTDET_ISA
