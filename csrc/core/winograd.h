// The arguments of the kernels that change a feature map to and from Winograd's tiles. Only the CPU has them.
#pragma once

#include "core/tensor.h"

namespace fastdet {

constexpr int kWinogradTile = 4, kWinogradPatch = 6;  // the sides of a tile of outputs, and of its inputs

// A run of a map's tiles, which are numbered image by image and row by row.
struct WinogradTiles {
  float* map;  // [B, H, W, C], with at least 16 channels
  int64_t height, width, channels;
  int64_t first, count;
  float* const* planes;  // [36] of [count, C]
  const float* matrix;   // applied to a tile's columns, then to its rows
};

// matrix: [6, side]. A side of 6 takes in the pixels around the tile too; beyond the map they are 0.
struct ToTiles : WinogradTiles {
  int32_t side;
};

// matrix: [4, 6]
struct FromTiles : WinogradTiles {
  const float* bias;  // [C]
};

}  // namespace fastdet
