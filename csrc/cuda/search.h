// An assigner's second kernel, a block for each box. Its warps share out the tiles and work alone
// until select_best merges what they found.
#pragma once

#undef NDEBUG  // the check of the labels must survive a release build
#include <assert.h>
#include <stdio.h>

#include "cuda/scene.h"
#include "cuda/selection.h"

namespace fastdet::cuda {

struct BoxSearch {
  using Rank = Ranking<float>::Rank;

  const Scratch& scratch;
  const int64_t image;
  const int32_t box;
  const Truth truth;

  FASTDET_DEVICE int64_t row_of(int32_t anchor) const { return image * scratch.pitch + anchor; }
  FASTDET_DEVICE Box<float> prediction(int32_t anchor) const { return scratch.predictions[row_of(anchor)].value; }
  FASTDET_DEVICE float iou_of(int32_t anchor) const { return pair_iou(truth.target.box, prediction(anchor)); }

  // Calls `visit(anchor, usable)`, a lane for each anchor, on this warp's share of the tiles from `begin`
  // up to `end`. `least_cost(place)` bounds a tile's costs from below, or is NaN to skip it. Without
  // CheapestFirst the last tiles come first: a grid's coarse levels are few, and settle a large box.
  template <bool CheapestFirst, class LeastCost, class Visit>
  FASTDET_DEVICE void for_each_tile(const WarpBest<float>& best, bool preferred, int32_t begin, int32_t end,
                                    LeastCost least_cost, Visit visit) const {
    for (int32_t last = end - 1 - warp_index(); last >= begin; last -= kBoxThreads) {
      const int32_t own = last - lane_index() * kBoxWarps;
      float cost = kNaN;
      uint32_t usable = 0;
      if (own >= begin) {
        const Tile tile = scratch.tile_table[image * scratch.tiles + own].value;
        usable = tile.usable;
        if (usable) cost = least_cost(Place{scratch.regions[own].value, tile.hull});
      }
      while (uint32_t promising = ballot(cost <= best.cost_limit(preferred))) {
        if constexpr (CheapestFirst)
          promising =
              ballot(cost == reduce(cost == cost ? cost : kInfinity, [](float a, float b) { return min(a, b); }));
        const int lane = lowest_bit(promising);
        visit((last - lane * kBoxWarps) * kTile + lane_index(), bool(shuffle(usable, lane) >> lane_index() & 1));
        if (lane == lane_index()) cost = kNaN;
      }
    }
  }

  FASTDET_DEVICE int32_t find_k(int32_t topk) const {
    const auto least_cost = [&](const Place& tile) {
      const float bound = iou_bound(truth.target.box, tile.hull());
      return only_if(bound > 0, -bound);
    };
    return cuda::find_k(topk, [&](WarpBest<float>& highest) {
      for_each_tile<false>(highest, true, 0, int32_t(scratch.tiles), least_cost,
                           [&](int32_t anchor, bool) { offer_iou(highest, iou_of(anchor), anchor); });
    });
  }

  // Offers the usable anchors from `begin` up to `end` that the op's least_cost does not rule out.
  // The whole warp calls `cost(active, anchor)`.
  template <class Op, class Cost>
  FASTDET_DEVICE void offer_anchors(const Op& op, WarpBest<float>& best, int64_t begin, int64_t end, Cost cost) const {
    const auto least = [&](const Place& place) {
      const float bound = least_cost(op, truth.target, place);
      return only_if(is_allowed(bound), bound);
    };
    for_each_tile<true>(
        best, true, int32_t(begin / kTile), int32_t(divide_up(end, kTile)), least, [&](int32_t anchor, bool usable) {
          const bool active = usable && anchor >= begin && anchor < end &&
                              least(Place{hull_of(scratch.anchors[anchor].value), hull_of(prediction(anchor))}) <=
                                  best.cost_limit(true);
          if (!ballot(active)) return;
          const float own = cost(active, anchor);
          best.offer(active && is_allowed(own), true, own, anchor);
        });
  }

  FASTDET_DEVICE void claim_anchor(int32_t anchor) const {
    if (claim(scratch.claims + row_of(anchor), box)) atomic_add(scratch.positives + row_of(anchor) / kChunk, 1);
  }

  // Claims the `count` best anchors that `scan` offers, and returns how many there were.
  template <class Scan> FASTDET_DEVICE int32_t claim_best(int32_t count, Scan scan) const {
    return select_best<float>(count, scan, [&](const Rank* ranks, int size) {
      if (thread_index() < size) claim_anchor(Ranking<float>::index(ranks[thread_index()]));
    });
  }
};

inline int64_t box_blocks(const Problem& op) { return op.gt_boxes.size[0] * op.gt_boxes.size[1]; }

// This block's box, whose label it also checks.
FASTDET_DEVICE BoxSearch own_box(const Problem& op, const Scratch& scratch) {
  const int64_t image = block_index() / op.gt_boxes.size[1];
  const int32_t box = int32_t(block_index() % op.gt_boxes.size[1]);
  if (thread_index() == 0 && is_bad_label(read_label(op, image, box), op.classes)) {
    printf("fastdet: " FASTDET_BAD_LABEL(op, image, box));
    printf("\n");
    assert(!"gt_labels holds a label that is not one of the classes");
  }
  return {scratch, image, box, read_truth(op, image, box)};
}

}  // namespace fastdet::cuda
