// ATSS: a box picks its nearest anchors on each level, and takes those whose IoU stands out.
#pragma once

#include "core/assigner.h"

namespace fastdet {

// Exact for one anchor.
template <class T, class Place> FASTDET_INLINE T least_cost(const Atss&, const Target<T>& t, const Place& place) {
  return distance(place.region(), t);
}

FASTDET_INLINE int64_t most_picks(const Atss& op) {
  return min(int64_t(op.topk) * op.levels.count, op.pred_boxes.size[1]);
}

struct Pick {
  int32_t anchor;
  float iou;
};

template <class T> FASTDET_INLINE auto is_well_inside(const Box<T>& point, const Box<T>& box) {
  const T margin(0.01f);
  return (point.x1 - box.x1 > margin && box.x2 - point.x2 > margin) &&
         (point.y1 - box.y1 > margin && box.y2 - point.y2 > margin);
}

struct Picks {
  const Pick* list;
  int32_t count;
  float threshold;  // NaN with fewer than two

  FASTDET_INLINE bool takes(const Pick& pick, const Box<float>& truth, const Anchor<float>& anchor) const {
    return pick.iou >= threshold && is_well_inside(hull_of(anchor).points, truth);
  }

  // A contest goes to the highest IoU among the boxes that took the anchor.
  FASTDET_INLINE float contest_cost(int32_t anchor) const {
    for (int32_t i = 0; i < count; ++i) {
      if (list[i].anchor == anchor) return only_if(list[i].iou >= threshold, -list[i].iou);
    }
    return kNaN;
  }
};

// The mean plus the sample standard deviation. In double, so that the order of the sums does not show.
FASTDET_INLINE Picks with_threshold(const Pick* list, int32_t count) {
  if (count < 2) return {list, count, kNaN};
  double sum = 0, squares = 0;
  for (int32_t i = 0; i < count; ++i) sum += list[i].iou;
  const double mean = sum / count;
  for (int32_t i = 0; i < count; ++i) squares += (list[i].iou - mean) * (list[i].iou - mean);
  return {list, count, float(mean + ::sqrt(squares / (count - 1)))};
}

template <class T, class Place>
FASTDET_INLINE T least_contest_cost(const Atss&, const Target<T>& t, const Place& place) {
  return only_if(is_well_inside(place.region().points, t.box), -iou_bound(t.box, place.hull()));
}

}  // namespace fastdet
