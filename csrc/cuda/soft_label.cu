// Dynamic soft-label assignment in three launches. Blocks that race for an anchor's sum write equal values.
#include "core/soft_label.h"
#include "cuda/memory.h"
#include "cuda/results.h"
#include "cuda/search.h"

namespace fastdet::cuda {
namespace {

__global__ void __launch_bounds__(kChunk, 3) prepare(const SoftLabel op, const Scratch scratch, float* miss_sums) {
  const Slot slot(scratch);
  store_pooled_anchor(op, scratch, slot, kOneStride,
                      [](const auto& where, const Target<float>& target) { return in_box(where, target); });
  miss_sums[slot.row] = kUnknownSum;
}

__global__ void __launch_bounds__(kBoxThreads, 3)
    match_boxes(const SoftLabel op, const Scratch scratch, float* miss_sums) {
  const BoxSearch search = own_box(op, scratch);
  if (!takes_part(search.truth.target)) return;
  search.claim_best(search.find_k(op.topk), [&](WarpBest<float>& best) {
    search.offer_anchors(op, best, 0, op.pred_boxes.size[1], [&](bool active, int32_t anchor) {
      float cls = 0, sum = 0;
      if (active) {
        cls = element<float>(op.pred_cls, search.image, anchor, search.truth.label);
        sum = load_relaxed(miss_sums + search.row_of(anchor));
      }
      const auto cost =
          soft_cost(op, search.truth.target, scratch.anchors[anchor].value, search.prediction(anchor), cls);
      const bool wants_sum = sum < 0 && cost.rest <= best.cost_limit(true);
      const auto fold = fold_classes<MissSum<float>>(op.pred_cls, search.image, wants_sum, anchor, -kInfinity, 0,
                                                     [](MissSum<float>& own, const ClassRun& run, float) {

#pragma unroll
                                                       for (int i = 0; i < kClassesInFlight; ++i)
                                                         own.add(run.scores[i]);
                                                     });
      if (wants_sum) store_relaxed(miss_sums + search.row_of(anchor), sum = fold.sum);
      return only_if(sum >= 0, cost.total(sum));
    });
  });
}

__global__ void __launch_bounds__(kChunk)
    write_results(const SoftLabel op, const Scratch scratch, const float* miss_sums) {
  const Slot slot(scratch);
  const auto least = [&](const Target<float>& target, const Place& place) { return least_cost(op, target, place); };
  const auto cost = [&](const Truth& truth, int32_t) {
    const float cls = element<float>(op.pred_cls, slot.image, slot.index, truth.label);
    return soft_cost(op, truth.target, scratch.anchors[slot.index].value, scratch.predictions[slot.row].value, cls)
        .total(miss_sums[slot.row]);
  };
  write_assignment(op, scratch, slot, settled_claim(op, scratch, slot, least, cost));
}

}  // namespace

void dynamic_soft_label_assign(const Context& context, const SoftLabel& op) {
  Scratch scratch;
  float* miss_sums;
  Workspace::carve(context, [&](Workspace& workspace) {
    scratch = Scratch::take(workspace, op);
    miss_sums = workspace.take<float>(scratch.rows());
  });
  launch(context, prepare, scratch.anchor_blocks(), kChunk, op, scratch, miss_sums);
  launch(context, match_boxes, box_blocks(op), kBoxThreads, op, scratch, miss_sums);
  launch(context, write_results, scratch.anchor_blocks(), kChunk, op, scratch, miss_sums);
}

}  // namespace fastdet::cuda
