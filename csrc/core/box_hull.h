// A summary of many boxes, which bounds their IoUs with any other.
#pragma once

#include "core/box.h"

namespace fastdet {

// For finite boxes, or nowhere() as the second. Areas that overflow give 0.
template <class T> FASTDET_INLINE T pair_iou(const Box<T>& a, const Box<T>& b) {
  const T inter = area(intersection(a, b));
  const T iou = inter / (area(a) + area(b) - inter);
  return select(iou > T(0), iou, T(0));
}

template <class T> struct BoxHull {
  Box<T> box;
  T min_area, max_area;

  static FASTDET_INLINE BoxHull empty() { return {nowhere<T>(), T(kInfinity), T(0)}; }
};

template <class T> FASTDET_INLINE BoxHull<T> hull_of(const Box<T>& b) {
  const T size = area(b);
  return {b, select(size > T(0), size, T(kInfinity)), select(size > T(0), size, T(0))};
}

template <class T> FASTDET_INLINE BoxHull<T> hull_of(const BoxHull<T>& h) { return h; }

template <class T> FASTDET_INLINE BoxHull<T> merge(const BoxHull<T>& a, const BoxHull<T>& b) {
  return {hull(a.box, b.box), min(a.min_area, b.min_area), max(a.max_area, b.max_area)};
}

// The highest IoU that a box in the hull can have with `a`, as a fraction.
template <class T> struct BestCase {
  T inter, united;

  FASTDET_INLINE BestCase(const Box<T>& a, const BoxHull<T>& h)
      : inter(min(area(intersection(a, h.box)), h.max_area)), united(area(a) + (max(h.min_area, inter) - inter)) {}
};

constexpr float kUnionMargin = 1.00001f;  // covers the rounding of the union

// No box in the hull has a higher pair_iou.
template <class T> FASTDET_INLINE T iou_bound(const Box<T>& a, const BoxHull<T>& h) {
  const BestCase<T> best(a, h);
  const T bound = best.inter / best.united * T(kUnionMargin);
  return select(bound > T(0), bound, T(0));
}

// The same against a threshold, without the division.
template <class T> FASTDET_INLINE auto may_exceed(const Box<T>& a, const BoxHull<T>& h, T threshold) {
  const BestCase<T> best(a, h);
  return best.inter > T(0) && best.inter >= threshold * T(1 / kUnionMargin) * best.united;
}

}  // namespace fastdet
