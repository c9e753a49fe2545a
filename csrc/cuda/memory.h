// Reading and filling that several kernels need.
#pragma once

#include "cuda/device.h"

namespace fastdet::cuda {

// Every Step-th class score of an anchor from `first` on; `filler` past the last class.
template <int Step, int N>
FASTDET_DEVICE void read_classes(const Tensor& cls, int64_t image, int64_t anchor, int64_t first, float filler,
                                 float (&scores)[N]) {
  for (float& score : scores) score = filler;
  if (first + (N - 1) * Step < cls.size[2])
    return read_run(cls, offset_of(cls, image, anchor, first), Step * cls.stride[2], scores);
#pragma unroll
  for (int i = 0; i < N - 1; ++i) {
    if (first + i * Step < cls.size[2]) scores[i] = element<float>(cls, image, anchor, first + i * Step);
  }
}

void fill(const Context& context, int32_t* values, int64_t count, int32_t value);

}  // namespace fastdet::cuda
