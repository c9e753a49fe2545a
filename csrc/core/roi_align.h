// The arguments of RoIAlign's gradient. Only the CPU has the kernel: elsewhere torchvision's is fast.
#pragma once

#include "core/tensor.h"

namespace fastdet {

// For aligned RoIs with adaptive sampling, half a pixel or more inside the map.
struct RoiAlignBackward {
  const float* upstream;  // [R, side, side, C]
  const float* rois;      // [R, 5]: the image, then xyxy in the map's pixels
  int64_t count, side;
  float* gradient;  // [B, H, W, C], added to; at least 2 x 2
  int64_t height, width, channels;
};

}  // namespace fastdet
