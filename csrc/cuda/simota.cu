// SimOTA in three launches: the pool and its hulls; each box's claims (simota_box.cu); the results.
#include "cuda/results.h"
#include "cuda/simota.h"

namespace fastdet::cuda {
namespace {

__global__ void __launch_bounds__(kChunk, 3) prepare(const Simota op, const Scratch scratch, const ClassCache cache) {
  const Slot slot(scratch);
  const float obj = slot.index < op.pred_boxes.size[1] ? read_objectness(op, slot.image, slot.index) : 0;
  store_pooled_anchor(op, scratch, slot, op.center_radius, [&](const auto& where, const Target<float>& target) {
    return is_candidate(where, target, op.rule);
  });
  cache.miss_sums[slot.row] = kUnknownSum, cache.least_costs[slot.row] = least_class_cost(op, obj);
}

// The whole block calls this. A thread whose anchor is `contested` gets the best of its eligible boxes.
FASTDET_DEVICE int32_t settle_contests(const Simota& op, const Scratch& scratch, const Slot& slot, bool contested) {
  using Order = Ranking<float>;
  const Anchor<float> anchor = scratch.anchors[slot.index].value;
  const Box<float> prediction = scratch.predictions[slot.row].value;
  const float obj = contested ? read_objectness(op, slot.image, slot.index) : 0;
  Order::Rank best = Order::kNone;
  bool is_any_preferred = false;
  for_each_part(op, slot.image, [&](const Truth* truths, int32_t first, int count) {
    if (!contested) return;
    // A box that prefers the anchor beats every other, whose costs then need not be read.
    for (int i = 0; i < count && !is_any_preferred; ++i)
      is_any_preferred = is_preferred(anchor, truths[i].target, op.rule);
    for (int i = 0; i < count; ++i) {
      const Target<float>& target = truths[i].target;
      if (is_any_preferred && !is_preferred(anchor, target, op.rule)) continue;
      const float iou = pair_iou(target.box, prediction);
      if (!is_eligible(anchor, target, iou, op.rule)) continue;
      const float cls = element<float>(op.pred_cls, slot.image, slot.index, truths[i].label);
      best = min(best, Order::pack(is_any_preferred, pair_cost(op, cls, obj, iou).among_boxes(op), first + i));
    }
  });
  return Order::index(best);
}

__global__ void __launch_bounds__(kChunk, 3) write_results(const Simota op, const Scratch scratch) {
  const Slot slot(scratch);
  int32_t box = scratch.claims[slot.row];
  if (sync_block_any(box == kContested)) {
    const int32_t winner = settle_contests(op, scratch, slot, box == kContested);
    if (box == kContested) box = winner;
  }
  write_assignment(op, scratch, slot, box);
}

}  // namespace

void simota_assign(const Context& context, const Simota& op) {
  Scratch scratch;
  ClassCache cache;
  Workspace::carve(context, [&](Workspace& workspace) {
    scratch = Scratch::take(workspace, op);
    cache = {workspace.take<float>(scratch.rows()), workspace.take<float>(scratch.rows())};
  });
  launch(context, prepare, scratch.anchor_blocks(), kChunk, op, scratch, cache);
  claim_anchors(context, op, scratch, cache);
  launch(context, write_results, scratch.anchor_blocks(), kChunk, op, scratch);
}

}  // namespace fastdet::cuda
