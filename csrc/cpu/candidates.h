// The anchors as the CPU kernels read them: in columns, with their hulls.
#pragma once

#include "cpu/hulls.h"

namespace fastdet::FASTDET_ISA {

struct AnchorTable {
  int64_t count, tiles;
  Columns<Anchor> anchors;  // padded with no_anchor()
  Hulls<AnchorHull> hulls;

  static FASTDET_INLINE AnchorTable take(Workspace& workspace, int64_t count) {
    return {count, divide_up(count, kTile), Columns<Anchor>::take(workspace, count),
            Hulls<AnchorHull>::take(workspace, count)};
  }

  void fill(const Tensor& from, float center_radius) const;
  void fill_with_centers(const Tensor& boxes, BoxFormat format) const;

  // `test` takes a batch of anchors.
  template <class Test> FASTDET_INLINE uint32_t anchor_bits(int64_t tile, Test test) const {
    return tile_bits([&](int i) { return test(anchors.batch(tile * kTile + i)); });
  }
};

}  // namespace fastdet::FASTDET_ISA
