// The arguments of the kernels that paint training samples. Only the CPU has them.
#pragma once

#include "core/tensor.h"

namespace fastdet {

// [H, W, 3] uint8, contiguous; changed in place.
struct Canvas {
  uint8_t* data;
  int32_t height, width;
};

// A coordinate in the image, from a pixel of the canvas. Pixels' centres are whole in both.
struct Projection {
  double per_x, per_y, start;
};

// canvas += weight * (the image, sampled bilinearly, and `fill` beyond it - fill)
struct AddWarped {
  Canvas canvas;
  Tensor image;  // [H, W, 3] uint8 with packed rows, in order; at least 2 x 2, and within 2^31 bytes
  Projection column, row;
  uint8_t fill;
  float weight;  // from 0 to 1
};

struct ShiftHsv {
  Canvas canvas;            // BGR
  float hue;                // in sixths of a turn, from 1 to 7, so that no sum is negative
  float saturation, value;  // out of 255
};

}  // namespace fastdet
