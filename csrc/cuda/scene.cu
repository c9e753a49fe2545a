#include "cuda/scene.h"

namespace fastdet::cuda {
namespace {

__global__ void __launch_bounds__(kChunk) store_anchors(const Problem op, const Scratch scratch) {
  const Slot slot(scratch);
  Anchor<float> anchor = no_anchor<float>();
  bool valid = slot.index < op.pred_boxes.size[1];
  if (valid) {
    anchor = op.anchors.data ? read_anchor(op.anchors, slot.index, 0)
                             : center_of(to_corners(read_box<float>(op.pred_boxes, 0, slot.index), op.format));
    valid = !op.valid.data || element<bool>(op.valid, 0, slot.image, slot.index);
  }
  store_anchor(op, scratch, slot, anchor, [&](const AnchorHull<float>&) { return valid; });
}

}  // namespace

void store_valid_anchors(const Context& context, const Problem& op, const Scratch& scratch) {
  launch(context, store_anchors, scratch.anchor_blocks(), kChunk, op, scratch);
}

}  // namespace fastdet::cuda
