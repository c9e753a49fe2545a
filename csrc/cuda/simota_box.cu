// SimOTA's second kernel. Every shortcut skips only work that cannot change the result.
#include "cuda/memory.h"
#include "cuda/search.h"
#include "cuda/simota.h"

namespace fastdet::cuda {
namespace {

struct Queues {
  int32_t anchors[kBoxWarps][2 * kWarp];
};

struct BoxMatcher : BoxSearch {
  const Simota& op;
  const ClassCache& cache;

  // Offers an anchor for each `active` lane.
  FASTDET_DEVICE void rank(WarpBest<float>& best, bool preferred, bool active, int32_t anchor) const {
    const int64_t row = row_of(anchor);
    float cls = 0, obj = 0, iou = 0, sum = 0;
    if (active) {
      cls = element<float>(op.pred_cls, image, anchor, truth.label), obj = read_objectness(op, image, anchor);
      iou = iou_of(anchor), sum = load_relaxed(cache.miss_sums + row);
    }
    const PairCost<float> cost = pair_cost(op, cls, obj, iou);
    // A borrowed anchor is folded even if it cannot win, so that the next box can rule it out sooner.
    const bool wants_sum = active && sum < 0 && (!preferred || cost.total(op, sum) <= best.cost_limit(preferred));
    const Scoring scoring = scoring_of(op);
    const auto fold = fold_classes<ClassFold<float>>(
        op.pred_cls, image, wants_sum, anchor, scoring.lowest(), scoring.objectness(obj),
        [&](ClassFold<float>& own, const ClassRun& run, float objectness) {
#pragma unroll
          for (int first = 0; first < kClassesInFlight; first += kFactorsPerLog) {
            if (first < run.count)
              own.add(scoring, objectness, kFactorsPerLog, [&](int i) { return run.scores[first + i]; });
          }
        });
    if (wants_sum) {
      store_relaxed(cache.miss_sums + row, sum = fold.miss_sum);
      store_relaxed(cache.least_costs + row, least_class_cost(op, obj, fold));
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
    const auto least_cost = [&](const Place& tile) {
      const float bound = iou_bound(target.box, tile.hull());
      const bool reachable =
          preferred ? is_preferred(tile.region(), target, op.rule) : is_eligible(tile.region(), target, bound, op.rule);
      return only_if(reachable, least_iou_cost(op, bound));
    };
    for_each_tile<false>(best, preferred, 0, int32_t(scratch.tiles), least_cost, [&](int32_t anchor, bool usable) {
      const Anchor<float> point = scratch.anchors[anchor].value;
      bool wanted = usable && is_preferred(point, target, op.rule) == preferred;
      if (wanted && !preferred) {
        const float iou = iou_of(anchor), least = load_relaxed(cache.least_costs + row_of(anchor));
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

// The most blocks a multiprocessor that ptxas fits without spilling registers.
#if __CUDA_ARCH__ == 900
constexpr int kResidentBlocks = 5;
#elif __CUDA_ARCH__ == 1000
constexpr int kResidentBlocks = 3;
#else
constexpr int kResidentBlocks = 4;
#endif

__global__ void __launch_bounds__(kBoxThreads, kResidentBlocks)
    match_boxes(const Simota op, const Scratch scratch, const ClassCache cache) {
  const BoxMatcher matcher{own_box(op, scratch), op, cache};
  if (!takes_part(matcher.truth.target)) return;
  int32_t missing = matcher.find_k(op.topk);
#pragma unroll 1
  for (int tier = 0; tier < 2; ++tier) {
    missing -= matcher.claim_best(missing, [&](WarpBest<float>& best) { matcher.offer_costs(best, tier == 0); });
  }
}

}  // namespace

void claim_anchors(const Context& context, const Simota& op, const Scratch& scratch, const ClassCache& cache) {
  launch(context, match_boxes, box_blocks(op), kBoxThreads, op, scratch, cache);
}

}  // namespace fastdet::cuda
