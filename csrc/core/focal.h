// The focal and varifocal losses of one logit, and their slopes.
#pragma once

#include "core/assigner.h"
#include "core/logit.h"

namespace fastdet {

template <class T> struct Term {
  T loss, slope;
};

// Against a target of 0. Under -25 a logit costs nothing, and its products would be slow denormals.
template <class T> FASTDET_INLINE Term<T> focal_term(T x, float weight, float gamma) {
  x = at_least(x, T(-25));
  const Logit<T> logit(x);
  const T p = logit.sigmoid;
  const T focus =
      T(weight) * (gamma == 2 ? p * p : exp(T(gamma) * (at_most(x, T(25)) - at_most(logit.softplus, T(25)))));
  return {focus * logit.softplus, focus * (p + T(gamma) * (T(1) - p) * logit.softplus)};
}

template <class T> FASTDET_INLINE Term<T> miss_term(const Focal& op, T x) {
  return focal_term(x, op.miss_weight, op.gamma);
}

// At an anchor's label.
FASTDET_INLINE Term<float> hit_term(const Focal& op, int64_t image, int64_t anchor, int32_t label) {
  const float x = element<float>(op.pred_cls, image, anchor, label);
  if (!op.quality.data) {
    const Term<float> mirrored = focal_term(-x, op.hit_weight, op.gamma);
    return {mirrored.loss, -mirrored.slope};
  }
  const float quality = element<float>(op.quality, 0, image, anchor);
  if (quality <= 0) return miss_term(op, x);
  const Logit<float> logit(x);
  return {quality * (logit.softplus - quality * x), quality * (logit.sigmoid - quality)};
}

// The arguments of a printf.
#define FASTDET_BAD_CLASS(op, label)                                                                            \
  "a label is %.15g but pred_cls has %lld classes; labels are whole numbers from 0, below the class count, or " \
  "negative for none",                                                                                          \
      label, (long long)op.pred_cls.size[2]

}  // namespace fastdet
