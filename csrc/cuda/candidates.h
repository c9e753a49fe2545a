#pragma once

#include "cuda/device.h"

namespace fastdet::cuda {

// no_anchor() past the end.
FASTDET_DEVICE Anchor<float> read_anchor(const Tensor& anchors, int64_t index, float center_radius) {
  if (index >= anchors.size[1]) return no_anchor<float>();
  float row[3] = {};
  read_row(anchors, 0, index, row);
  const float stride_y = anchors.size[2] == 4 ? element<float>(anchors, 0, index, 3) : row[2];
  return make_anchor(row[0], row[1], row[2], stride_y, center_radius);
}

}  // namespace fastdet::cuda
