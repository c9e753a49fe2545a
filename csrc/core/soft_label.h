// RTMDet's dynamic soft-label cost. As in SimOTA, its class term is one sum per anchor, as if no class
// were the label, plus a correction for the label.
#pragma once

#include "core/assigner.h"

namespace fastdet {

// With it, an anchor's reach is its stride.
constexpr float kOneStride = 1;

template <class T> struct Logit {
  T softplus, sigmoid;

  FASTDET_INLINE explicit Logit(T x) {
    const T small = exp(-abs(x));
    softplus = at_least(x, T(0)) + log(T(1) + small);
    sigmoid = select(x > T(0), T(1), small) / (T(1) + small);
  }

  // The quality focal loss against a target of 0. A logit of -inf costs nothing, so it pads a row.
  FASTDET_INLINE T miss() const { return softplus * (sigmoid * sigmoid); }
};

template <class T> struct MissSum {
  T sum;

  static FASTDET_INLINE MissSum empty() { return {T(0)}; }
  FASTDET_INLINE void add(T logit) { sum = sum + Logit<T>(logit).miss(); }
};

template <class T> FASTDET_INLINE MissSum<T> merge(const MissSum<T>& a, const MissSum<T>& b) { return {a.sum + b.sum}; }

// 10 to the power of the strides beyond the radius.
template <class T> FASTDET_INLINE T center_prior(const SoftLabel& op, const Target<T>& t, const AnchorHull<T>& region) {
  return exp((distance(region, t) / region.reach_x - T(op.center_radius)) * T(2.3025851f));
}

constexpr float kSoftLabelEpsilon = 1e-7f;

template <class T> struct SoftCost {
  T miss;  // the label's share of the anchor's sum
  T rest;

  FASTDET_INLINE T total(T miss_sum) const { return at_least(miss_sum - miss, T(0)) + rest; }
};

template <class T>
FASTDET_INLINE SoftCost<T> soft_cost(const SoftLabel& op, const Target<T>& t, const Anchor<T>& anchor,
                                     const Box<T>& prediction, T cls) {
  const Logit<T> logit(cls);
  const T iou = pair_iou(t.box, prediction), gap = iou - logit.sigmoid;
  const T hit = (logit.softplus - iou * cls) * (gap * gap);
  return {logit.miss(),
          hit - T(op.iou_weight) * log(iou + T(kSoftLabelEpsilon)) + center_prior(op, t, hull_of(anchor))};
}

template <class T, class Place>
FASTDET_INLINE T least_cost(const SoftLabel& op, const Target<T>& t, const Place& place) {
  constexpr float kMargin = 0.999f;  // exp need not be monotonic in its last bits
  return T(op.iou_weight) * least_log_loss(iou_bound(t.box, place.hull()) + T(kSoftLabelEpsilon)) +
         T(kMargin) * center_prior(op, t, place.region());
}

}  // namespace fastdet
