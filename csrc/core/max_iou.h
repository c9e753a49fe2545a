// Assignment by IoU thresholds. A box first finds its best anchor; then each anchor looks at the boxes near it.
#pragma once

#include "core/assigner.h"

namespace fastdet {

// The cost is minus the IoU.
template <class T, class Place> FASTDET_INLINE T least_cost(const MaxIou& op, const Target<T>& t, const Place& place) {
  const T bound = iou_bound(t.box, place.hull());
  return only_if(bound > T(0) && bound >= T(op.low_quality_iou), -bound);
}

// A box's best anchor, which it takes whatever the thresholds say.
struct Favourite {
  float iou;  // NaN if it has none
  int32_t anchor;
};

FASTDET_INLINE Favourite favourite_of(const MaxIou& op, Ranking<float>::Rank best) {
  const float iou = best == Ranking<float>::kNone ? 0 : Ranking<float>::score(best);
  return {only_if(iou > 0 && iou >= op.low_quality_iou, iou), Ranking<float>::index(best)};
}

template <class T> FASTDET_INLINE auto is_positive(const MaxIou& op, T iou) {
  return iou > T(0) && iou >= T(op.positive_iou);
}

template <class T> FASTDET_INLINE auto is_negative(const MaxIou& op, T iou) {
  return iou >= T(op.negative_low) && iou < T(op.negative_high);
}

}  // namespace fastdet
