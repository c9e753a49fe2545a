// An assigner's last kernel, a thread for each anchor: contests and results.
#pragma once

#include "cuda/scene.h"

namespace fastdet::cuda {

// Gives the anchor's box. A contested one gets that with the lowest `cost(truth, box)`, which
// `least(target, place)` bounds; either is NaN for a box that stays out. The whole block calls this.
template <class Least, class Cost>
FASTDET_DEVICE int32_t settled_claim(const Problem& op, const Scratch& scratch, const Slot& slot, Least least,
                                     Cost cost) {
  using Order = Ranking<float>;
  const int32_t claim = scratch.claims[slot.row];
  if (!sync_block_any(claim == kContested)) return claim;
  const Place place{hull_of(scratch.anchors[slot.index].value), hull_of(scratch.predictions[slot.row].value)};
  Order::Rank best = Order::kNone;
  for_each_part(op, slot.image, [&](const Truth* truths, int32_t first, int count) {
    for (int i = 0; i < count && claim == kContested; ++i) {
      if (!takes_part(truths[i].target) || !(least(truths[i].target, place) <= Order::cost_limit(best, true))) continue;
      const float own = cost(truths[i], first + i);
      if (own == own) best = min(best, Order::pack(true, own, first + i));
    }
  });
  return claim == kContested ? Order::index(best) : claim;
}

// Lists the positives in anchor order: the second kernel has counted those of each chunk.
FASTDET_DEVICE void list_positives(const Assignment& out, const Scratch& scratch, const Slot& slot, bool positive) {
  struct Counts {
    int32_t before, total;
  };
  const int64_t chunk = slot.index / kChunk;
  Counts counts{};
  for (int64_t i = lane_index(); i < scratch.chunks; i += kWarp) {
    const int32_t count = scratch.positives[slot.image * scratch.chunks + i];
    counts.before += i < chunk ? count : 0, counts.total += count;
  }
  counts = reduce(counts, [](Counts a, Counts b) { return Counts{a.before + b.before, a.total + b.total}; });

  auto& in_warp = shared<int32_t[kChunk / kWarp]>();
  const uint32_t bits = ballot(positive);
  if (lane_index() == 0) in_warp[warp_index()] = count_bits(bits);
  sync_block();  // every warp has counted
  int64_t* list = out.positive_index + slot.image * out.positive_slots;
  if (positive) {
    for (int warp = 0; warp < warp_index(); ++warp) counts.before += in_warp[warp];
    list[counts.before + bits_before_lane(bits)] = slot.index;
  }
  if (slot.index >= counts.total && slot.index < out.positive_slots) list[slot.index] = -1;
  if (slot.index == 0) out.num_positives[slot.image] = counts.total;
}

// The whole block calls this. `iou_of(truth)` gives a positive's IoU.
template <class Op, class IouOf>
FASTDET_DEVICE void write_assignment(const Op& op, const Scratch& scratch, const Slot& slot, int32_t box,
                                     IouOf iou_of) {
  const int64_t anchors = op.pred_boxes.size[1], row = slot.image * anchors + slot.index;
  list_positives(op, scratch, slot, box >= 0);
  if (slot.index >= anchors) return;
  Box<float> stored{};
  float iou = 0;
  if (box >= 0) {
    stored = read_box<float>(op.gt_boxes, slot.image, box);
    iou = iou_of(to_corners(stored, op.format));
  }
  write_match(op.matches, row, box, iou);
  op.labels[row] = box >= 0 ? int64_t(read_label(op, slot.image, box)) : -1;
  reinterpret_cast<Aligned<Box<float>>*>(op.boxes)[row] = {stored};
}

template <class Op>
FASTDET_DEVICE void write_assignment(const Op& op, const Scratch& scratch, const Slot& slot, int32_t box) {
  write_assignment(op, scratch, slot, box,
                   [&](const Box<float>& truth) { return pair_iou(truth, scratch.predictions[slot.row].value); });
}

}  // namespace fastdet::cuda
