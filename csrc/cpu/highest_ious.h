// A box's dynamic k, from only those tiles whose hulls could hold one of its highest IoUs.
#pragma once

#include "cpu/scene.h"

namespace fastdet::FASTDET_ISA {

class HighestIous {
 public:
  HighestIous() = default;

  FASTDET_INLINE HighestIous(Workspace& workspace, const Problem& op)
      : topk_(op.topk),
        highest_(workspace, op.topk),
        iou_bounds_(workspace.take<float>(round_up(divide_up(op.pred_boxes.size[1], kTile), kTile))) {}

  // At least topk IoUs reach `known_floor`, or it is 0.
  int32_t find_k(const Scene& scene, const Box<float>& box, float known_floor);

  // Where that box's bound was highest; may be -1.
  FASTDET_INLINE int64_t best_tile() const { return best_tile_; }

 private:
  int32_t topk_;
  HighestValues highest_;
  float* iou_bounds_;  // of each tile in the groups that find_k looks at
  int64_t best_tile_;
};

}  // namespace fastdet::FASTDET_ISA
