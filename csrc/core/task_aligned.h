// Task-aligned assignment. The cost is -log(score^alpha * overlap^beta), which cannot underflow.
#pragma once

#include "core/assigner.h"

namespace fastdet {

// A small box is widened about its centre, so that it holds some anchors.
template <class T>
FASTDET_INLINE auto in_reach(const TaskAligned& op, const Target<T>& t, const AnchorHull<T>& region) {
  const Box<T> widened{t.center_x, t.center_y, max(width(t.box), T(op.min_size)), max(height(t.box), T(op.min_size))};
  return overlaps(region.points, to_corners(widened, BoxFormat::Cxcywh));
}

// Never above pair_iou.
template <class T> FASTDET_INLINE T aligned_overlap(const Box<T>& truth, const Box<T>& prediction) {
  constexpr IouKind kKind = IouKind::Ciou;
  const T ciou = overlap_score<kKind>(shape_of<kKind>(truth), shape_of<kKind>(prediction));
  return select(ciou > T(0), ciou, T(0));
}

// Anything to the power of 0 is 1.
template <class T> FASTDET_INLINE T times_exponent(float exponent, T loss) {
  return exponent > 0 ? T(exponent) * loss : T(0);
}

template <class T> FASTDET_INLINE T aligned_cost(const TaskAligned& op, T cls, T overlap) {
  return times_exponent(op.alpha, op.from_logits ? softplus(-cls) : -log(clamp_probability(cls))) +
         times_exponent(op.beta, -log(overlap));
}

template <class T, class Place>
FASTDET_INLINE T least_cost(const TaskAligned& op, const Target<T>& t, const Place& place) {
  const T bound = iou_bound(t.box, place.hull());
  return only_if(in_reach(op, t, place.region()) && bound > T(op.beta > 0 ? 0 : -1),
                 T(op.beta) * least_log_loss(bound));
}

// A contest goes to the highest overlap.
template <class T, class Place>
FASTDET_INLINE T least_contest_cost(const TaskAligned& op, const Target<T>& t, const Place& place) {
  return only_if(in_reach(op, t, place.region()), -iou_bound(t.box, place.hull()));
}

// An anchor that a box has won. A box's wins are a list, in any order.
struct Win {
  static constexpr int32_t kEnd = -1;

  int32_t next;
  float cost, overlap;
};

FASTDET_INLINE Win make_win(const TaskAligned& op, int64_t image, int64_t anchor, const Truth& truth,
                            const Box<float>& prediction, int32_t next) {
  const float overlap = aligned_overlap(truth.target.box, prediction);
  const float cost = aligned_cost(op, element<float>(op.pred_cls, image, anchor, truth.label), overlap);
  return {next, is_allowed(cost) ? cost : kInfinity, overlap};
}

// Calls `drop(anchor)` for all but the box's final_topk best wins, and writes the scores of those.
template <class Drop>
FASTDET_INLINE void score_wins(const TaskAligned& op, const Win* wins, int32_t first, float* scores, Drop drop) {
  using Order = Ranking<float>;
  const auto for_each_win = [&](auto visit) {
    for (int32_t anchor = first; anchor != Win::kEnd; anchor = wins[anchor].next)
      visit(anchor, Order::pack(true, wins[anchor].cost, anchor));
  };
  Order::Rank dropped_from = Order::kNone;
  if (op.final_topk < op.pred_boxes.size[1]) {
    dropped_from = 0;
    for (int32_t kept = 0; kept < op.final_topk && dropped_from != Order::kNone; ++kept) {
      Order::Rank next = Order::kNone - 1;
      for_each_win([&](int32_t, Order::Rank rank) { next = rank >= dropped_from ? min(next, rank) : next; });
      dropped_from = next + 1;
    }
  }
  float least = kInfinity, most_overlap = 0;
  for_each_win([&](int32_t anchor, Order::Rank rank) {
    if (rank < dropped_from)
      least = min(least, wins[anchor].cost), most_overlap = max(most_overlap, wins[anchor].overlap);
  });
  const float scale = most_overlap / (exp(-least) + 1e-9f);
  for_each_win([&](int32_t anchor, Order::Rank rank) {
    if (rank < dropped_from) {
      scores[anchor] = exp(-wins[anchor].cost) * scale;
    } else {
      drop(anchor);
    }
  });
}

}  // namespace fastdet
