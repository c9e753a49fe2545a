// The anchors as the CPU kernels read them: in columns, with a hull for each tile.
#pragma once

#include "core/workspace.h"
#include "cpu/simd.h"

namespace fastdet::FASTDET_ISA {

struct AnchorTable {
  int64_t count, tiles;
  Columns<Anchor> anchors;    // padded with no_anchor()
  Columns<AnchorHull> hulls;  // padded with hulls that match nothing

  static FASTDET_INLINE AnchorTable take(Workspace& workspace, int64_t count) {
    const int64_t tiles = divide_up(count, kTile);
    return {count, tiles, Columns<Anchor>::take(workspace, count), Columns<AnchorHull>::take(workspace, tiles)};
  }

  void fill(const Tensor& from, float center_radius) const;

  // `test` takes a batch of anchors.
  template <class Test> FASTDET_INLINE uint32_t anchor_bits(int64_t tile, Test test) const {
    return tile_bits([&](int i) { return test(anchors.batch(tile * kTile + i)); });
  }

  // For the 32 tiles from `first`; `test` takes a batch of hulls.
  template <class Test> FASTDET_INLINE uint32_t hull_bits(int64_t first, Test test) const {
    return tile_bits([&](int i) { return test(hulls.batch(first + i)); });
  }
};

}  // namespace fastdet::FASTDET_ISA
