// candidate_masks: a thread keeps one anchor and walks down the block's boxes, so stores coalesce.
#include "cuda/candidates.h"

namespace fastdet::cuda {
namespace {

constexpr int kThreads = 256, kRows = 32;

__global__ void __launch_bounds__(kThreads) write_masks(const CandidateMasks op) {
  const int64_t anchors = op.anchors.size[1], boxes = op.gt_boxes.size[1], across = divide_up(anchors, kThreads);
  const int64_t top = block_index() / across * kRows, index = block_index() % across * kThreads + thread_index();
  const int height = int(min<int64_t>(kRows, op.gt_boxes.size[0] * boxes - top));

  auto& targets = shared<Target<float>[kRows]>();
  if (thread_index() < height) {
    const int64_t row = top + thread_index();
    targets[thread_index()] = read_target(op.gt_boxes, Tensor{}, op.format, row / boxes, row % boxes);
  }
  sync_block();
  if (index >= anchors) return;
  const Anchor<float> anchor = read_anchor(op.anchors, index, op.center_radius);
  for (int row = 0; row < height; ++row) {
    op.in_box[(top + row) * anchors + index] = in_box(anchor, targets[row]);
    op.in_center[(top + row) * anchors + index] = in_center(anchor, targets[row]);
  }
}

}  // namespace

void candidate_masks(const Context& context, const CandidateMasks& op) {
  const int64_t rows = op.gt_boxes.size[0] * op.gt_boxes.size[1];
  launch(context, write_masks, divide_up(rows, kRows) * divide_up(op.anchors.size[1], kThreads), kThreads, op);
}

}  // namespace fastdet::cuda
