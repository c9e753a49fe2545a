// What SimOTA's three kernels share.
#pragma once

#include "core/simota.h"
#include "cuda/selection.h"

namespace fastdet::cuda {

// The first and third kernels take this many anchors a block.
constexpr int kChunk = 256;

struct Tile {
  BoxHull<float> hull;
  uint32_t usable;  // a bit an anchor: in the pool, with a finite prediction
};

// Filled by the first kernel. Rows of anchors are padded to whole chunks.
struct Scratch {
  int64_t chunks, pitch, tiles;         // of one image
  Aligned<Anchor<float>>* anchors;      // [pitch]
  Aligned<AnchorHull<float>>* regions;  // [tiles]
  Aligned<Tile>* tile_table;            // [B, tiles]
  Aligned<Box<float>>* predictions;     // [B, pitch]; nowhere() unless usable
  // [B, pitch], worked out by whichever block first needs them. Blocks that race write equal values.
  float *miss_sums, *least_class_costs;
  int32_t* claims;     // [B, pitch]
  int32_t* positives;  // [B, chunks]
};

// The second kernel.
void claim_anchors(const Context& context, const Simota& op, const Scratch& scratch);

}  // namespace fastdet::cuda
