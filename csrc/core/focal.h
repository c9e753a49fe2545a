// The cross-entropy, focal and varifocal losses of one logit, and their slopes.
#pragma once

#include "core/assigner.h"

namespace fastdet {

template <class T> struct Term {
  T loss, slope;
};

// A logit's sigmoid p, and the logs that the losses need. Past 25 either way p counts as settled, or products of it
// would be slow denormals.
template <class T> struct Confidence {
  T p, log_p, softplus;  // the last is -log(1 - p)
  T tail;                // the lesser of -log(p) and -log(1 - p)

  FASTDET_INLINE explicit Confidence(T x) {
    const T size = at_most(abs(x), T(25)), small = exp_below_zero(-size);
    tail = log1p_of_fraction(small);
    const auto is_likely = x > T(0);
    p = quick_divide(select(is_likely, T(1), small), T(1) + small);
    log_p = -select(is_likely, tail, size + tail), softplus = select(is_likely, x + tail, tail);
  }

  FASTDET_INLINE T power(float gamma) const {
    if (gamma == 2) return p * p;
    if (gamma == 1.5f) return p * quick_sqrt(p);
    return exp_below_zero(at_least(T(gamma) * log_p, T(-50)));
  }
};

// The binary cross-entropy. An infinite logit on its target's side costs nothing.
template <class T> FASTDET_INLINE Term<T> bce_term(T x, T target) {
  const Confidence<T> c(x);
  const T wrong_share = select(x > T(0), T(1) - target, target);
  return {c.tail + select(wrong_share == T(0), T(0), wrong_share * abs(x)), c.p - target};
}

// Against a target of 0.
template <class T> FASTDET_INLINE Term<T> focal_term(T x, float weight, float gamma) {
  const Confidence<T> c(x);
  const T focus = T(weight) * c.power(gamma);
  return {focus * c.softplus, focus * (c.p + T(gamma) * (T(1) - c.p) * c.softplus)};
}

template <class T> FASTDET_INLINE Term<T> miss_term(const Focal& op, T x) {
  return focal_term(x, op.miss_weight, op.gamma);
}

// At an anchor's label. `quality` counts only if the op has one.
template <class T> FASTDET_INLINE Term<T> hit_term(const Focal& op, T x, T quality) {
  if (!op.quality.data) {
    const Term<T> mirrored = focal_term(-x, op.hit_weight, op.gamma);
    return {mirrored.loss, -mirrored.slope};
  }
  const Confidence<T> c(x);
  const Term<T> miss = miss_term(op, x);
  const auto is_miss = quality <= T(0);
  return {select(is_miss, miss.loss, quality * (c.softplus - quality * x)),
          select(is_miss, miss.slope, quality * (c.p - quality))};
}

FASTDET_INLINE float read_quality(const Focal& op, int64_t image, int64_t anchor) {
  return op.quality.data ? element<float>(op.quality, 0, image, anchor) : 0;
}

// The arguments of a printf.
#define FASTDET_BAD_CLASS(op, label)                                                                            \
  "a label is %.15g but pred_cls has %lld classes; labels are whole numbers from 0, below the class count, or " \
  "negative for none",                                                                                          \
      label, (long long)op.pred_cls.size[2]

}  // namespace fastdet
