// SimOTA's second kernel, a block for each box. Its warps share out the tiles and work alone until
// select_best merges what they found. Every shortcut skips only work that cannot change the result.
#undef NDEBUG  // the check of the labels must survive a release build
#include <assert.h>
#include <stdio.h>

#include "cuda/memory.h"
#include "cuda/simota.h"

namespace fastdet::cuda {
namespace {

// Eight lanes read one anchor's classes: a full 32-byte sector of float32 at a time.
constexpr int kLanesPerRow = 8, kRowsPerWarp = kWarp / kLanesPerRow;

// Each lane that `wants` it gets the fold over its anchor's classes.
FASTDET_DEVICE ClassFold<float> fold_classes(const Simota& op, int64_t image, bool wants, int32_t anchor, float obj) {
  using Fold = ClassFold<float>;
  const Scoring scoring = scoring_of(op);
  const int64_t classes = op.pred_cls.size[2];
  const float own_objectness = scoring.objectness(obj);
  Fold result = Fold::empty();
  for (uint32_t pending = ballot(wants); pending;) {
    const int turn = pending >> lane_index() & 1 ? bits_before_lane(pending) : kRowsPerWarp;
    int owner = -1;
    for (int group = 0; group < kRowsPerWarp; ++group, pending &= pending - 1) {
      if (group == lane_index() / kLanesPerRow) owner = lowest_bit(pending);
    }
    const int32_t row = shuffle(anchor, max(owner, 0));
    const float objectness = shuffle(own_objectness, max(owner, 0));

    Fold fold = Fold::empty();
    for (int64_t first = lane_index() % kLanesPerRow; owner >= 0 && first < classes;
         first += kFactorsPerLog * kLanesPerRow) {
      float scores[kFactorsPerLog];
      read_classes<kLanesPerRow>(op.pred_cls, image, row, first, scoring.lowest(), scores);
      fold.add(scoring, objectness, kFactorsPerLog, [&](int i) { return scores[i]; });
    }
    fold = merge_lanes<kLanesPerRow>(fold);
    fold = shuffle(fold, turn * kLanesPerRow);
    if (turn < kRowsPerWarp) result = fold;
  }
  return result;
}

struct Queues {
  int32_t anchors[kBoxWarps][2 * kWarp];
};

struct BoxMatcher {
  const Simota& op;
  const Scratch& scratch;
  const int64_t image;
  const Truth truth;

  FASTDET_DEVICE float iou_of(int32_t anchor) const {
    return pair_iou(truth.target.box, scratch.predictions[image * scratch.pitch + anchor].value);
  }

  // Calls `visit(anchor, usable)`, a lane for each anchor, on this warp's tiles. `least_cost(tile)`
  // bounds a tile's costs from below, or is NaN to skip it. Coarse levels come last in a grid and
  // are visited first: they are few, and settle a large box.
  template <class LeastCost, class Visit>
  FASTDET_DEVICE void for_each_tile(const WarpBest<float>& best, bool preferred, LeastCost least_cost,
                                    Visit visit) const {
    for (int32_t last = int32_t(scratch.tiles) - 1 - warp_index(); last >= 0; last -= kBoxThreads) {
      const int32_t own = last - lane_index() * kBoxWarps;
      float cost = kNaN;
      uint32_t usable = 0;
      if (own >= 0) {
        const Tile tile = scratch.tile_table[image * scratch.tiles + own].value;
        usable = tile.usable;
        if (usable) cost = least_cost(tile.hull, scratch.regions[own].value);
      }
      while (const uint32_t promising = ballot(cost <= best.cost_limit(preferred))) {
        const int lane = lowest_bit(promising);
        visit((last - lane * kBoxWarps) * kTile + lane_index(), bool(shuffle(usable, lane) >> lane_index() & 1));
        if (lane == lane_index()) cost = kNaN;
      }
    }
  }

  FASTDET_DEVICE void offer_ious(WarpBest<float>& highest) const {
    const auto least_cost = [&](const BoxHull<float>& hull, const AnchorHull<float>&) {
      const float bound = iou_bound(truth.target.box, hull);
      return bound > 0 ? -bound : kNaN;
    };
    for_each_tile(highest, true, least_cost, [&](int32_t anchor, bool) { offer_iou(highest, iou_of(anchor), anchor); });
  }

  // Offers an anchor for each `active` lane.
  FASTDET_DEVICE void rank(WarpBest<float>& best, bool preferred, bool active, int32_t anchor) const {
    const int64_t row = image * scratch.pitch + anchor;
    float cls = 0, obj = 0, iou = 0, sum = 0;
    if (active) {
      cls = element<float>(op.pred_cls, image, anchor, truth.label), obj = read_objectness(op, image, anchor);
      iou = iou_of(anchor), sum = load_relaxed(scratch.miss_sums + row);
    }
    const PairCost<float> cost = pair_cost(op, cls, obj, iou);
    // A borrowed anchor is folded even if it cannot win, so that the next box can rule it out sooner.
    const bool wants_sum = active && sum < 0 && (!preferred || cost.total(op, sum) <= best.cost_limit(preferred));
    const ClassFold<float> fold = fold_classes(op, image, wants_sum, anchor, obj);
    if (wants_sum) {
      store_relaxed(scratch.miss_sums + row, sum = fold.miss_sum);
      store_relaxed(scratch.least_class_costs + row, least_class_cost(op, obj, fold));
    }
    const float total = cost.total(op, sum);
    best.offer(active && sum >= 0 && total == total, preferred, total, anchor);
  }

  // Offers the preferred anchors, or the other eligible ones. A tile has only a few, so they queue
  // until they fill the warp.
  FASTDET_DEVICE void offer_costs(WarpBest<float>& best, bool preferred) const {
    const Target<float>& target = truth.target;
    int32_t* queue = shared<Queues>().anchors[warp_index()];
    int queued = 0;
    const auto rank_last = [&](int count) {
      sync_warp();  // the queue is written
      const int32_t anchor = lane_index() < count ? queue[queued - count + lane_index()] : 0;
      sync_warp();  // and read, before it is written again
      queued -= count;
      rank(best, preferred, lane_index() < count, anchor);
    };
    const auto least_cost = [&](const BoxHull<float>& hull, const AnchorHull<float>& region) {
      const float bound = iou_bound(target.box, hull);
      const bool reachable =
          preferred ? is_preferred(region, target, op.rule) : is_eligible(region, target, bound, op.rule);
      return reachable ? least_iou_cost(op, bound) : kNaN;
    };
    for_each_tile(best, preferred, least_cost, [&](int32_t anchor, bool usable) {
      const Anchor<float> point = scratch.anchors[anchor].value;
      bool wanted = usable && is_preferred(point, target, op.rule) == preferred;
      if (wanted && !preferred) {
        const float iou = iou_of(anchor),
                    least = load_relaxed(scratch.least_class_costs + image * scratch.pitch + anchor);
        wanted = is_eligible(point, target, iou, op.rule) && least + least_iou_cost(op, iou) <= best.cost_limit(false);
      }
      const uint32_t bits = ballot(wanted);
      if (wanted) queue[queued + bits_before_lane(bits)] = anchor;
      queued += count_bits(bits);
      if (queued >= kWarp) rank_last(kWarp);
    });
    if (queued) rank_last(queued);
  }
};

FASTDET_DEVICE void check_label(const Simota& op, int64_t image, int32_t box) {
  const double label = read_label(op, image, box);
  if (!is_bad_label(label, op.pred_cls.size[2])) return;
  printf("fastdet: " FASTDET_BAD_LABEL "\n", label, (long long)image, (long long)box, (long long)op.pred_cls.size[2]);
  assert(!"gt_labels holds a label that is not one of pred_cls's classes");
}

// Five blocks a multiprocessor is the most that ptxas fits without spilling registers.
__global__ void __launch_bounds__(kBoxThreads, 5) match_boxes(const Simota op, const Scratch scratch) {
  const int64_t image = block_index() / op.gt_boxes.size[1];
  const int32_t box = int32_t(block_index() % op.gt_boxes.size[1]);
  if (thread_index() == 0) check_label(op, image, box);
  const BoxMatcher matcher{op, scratch, image, read_truth(op, image, box)};
  if (!takes_part(matcher.truth.target)) return;

  const auto claim_all = [&](const Ranking<float>::Rank* ranks, int size) {
    if (thread_index() >= size) return;
    const int64_t row = image * scratch.pitch + Ranking<float>::index(ranks[thread_index()]);
    if (claim(scratch.claims + row, box)) atomic_add(scratch.positives + row / kChunk, 1);
  };
  int32_t missing = find_k(op.topk, [&](WarpBest<float>& highest) { matcher.offer_ious(highest); });
#pragma unroll 1
  for (int tier = 0; tier < 2; ++tier) {
    missing -=
        select_best<float>(missing, [&](WarpBest<float>& best) { matcher.offer_costs(best, tier == 0); }, claim_all);
  }
}

}  // namespace

void claim_anchors(const Context& context, const Simota& op, const Scratch& scratch) {
  launch(context, match_boxes, op.gt_boxes.size[0] * op.gt_boxes.size[1], kBoxThreads, op, scratch);
}

}  // namespace fastdet::cuda
