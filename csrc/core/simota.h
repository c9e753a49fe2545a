// SimOTA's cost, and lower bounds on it.
//
// The BCE over all classes is one sum per anchor, as if no class were the label, plus a correction
// for the label. So no G x A x C tensor is needed, and a bound that leaves the sum out tells which
// anchors need it at all.
#pragma once

#include "core/assigner.h"

namespace fastdet {

// ---- Overlap

// For a usable anchor; or, given a hull and its iou_bound, whether any of the tile's anchors may be.
template <class Where, class T>
FASTDET_INLINE auto is_eligible(const Where& where, const Target<T>& target, T iou, CandidateRule rule) {
  return iou > T(0) || is_candidate(where, target, rule);
}

// ---- Class scores

FASTDET_INLINE float read_objectness(const Simota& op, int64_t image, int64_t anchor) {
  return op.pred_obj.data ? element<float>(op.pred_obj, 0, image, anchor) : 0;
}

template <class T> FASTDET_INLINE T capped_log_loss(T probability) { return at_most(-log(probability), T(100)); }

// How the caller's numbers become the class score p.
struct Scoring {
  bool from_logits, has_objectness;

  // Costs nothing as a class, so it pads a row.
  FASTDET_INLINE float lowest() const { return from_logits ? -kInfinity : 0; }

  template <class T> FASTDET_INLINE T objectness(T obj) const {
    return has_objectness ? times_probability(T(1), obj) : T(1);
  }

  // 1 - p: either 0 or at least 2^-24.
  template <class T> FASTDET_INLINE T complement(T cls, T objectness) const {
    const T product = times_probability(objectness, cls);
    return at_least(T(1) - (has_objectness ? quick_sqrt(product) : product), T(0));
  }

  // -log p, taken factor by factor: p itself underflows long before the cap.
  template <class T> FASTDET_INLINE T hit_loss(T cls, T obj) const {
    T loss;
    if (from_logits) {
      loss = at_least(-cls, T(0)) + (has_objectness ? at_least(-obj, T(0)) : T(0)) +
             log((T(1) + exp(-abs(cls))) * (has_objectness ? T(1) + exp(-abs(obj)) : T(1)));
    } else {
      loss = -log(clamp_probability(cls)) - (has_objectness ? log(clamp_probability(obj)) : T(0));
    }
    return at_most(has_objectness ? loss * T(0.5f) : loss, T(100));
  }

  template <class T> FASTDET_INLINE T times_probability(T factor, T score) const {
    return from_logits ? quick_divide(factor, T(1) + quick_exp(-score)) : factor * clamp_probability(score);
  }
};

FASTDET_INLINE Scoring scoring_of(const Simota& op) { return {op.from_logits, op.pred_obj.data != nullptr}; }

// Five complements multiply to 0 or at least 2^-120, so they can share one log without underflow.
constexpr int kFactorsPerLog = 5;

// One anchor's classes, folded: T holds a share of them per lane.
template <class T> struct ClassFold {
  T miss_sum, best_score, least_complement;

  static FASTDET_INLINE ClassFold empty() { return {T(0), T(-kInfinity), T(1)}; }

  // Takes in score(0) to score(count - 1); count is at most kFactorsPerLog.
  template <class Score> FASTDET_INLINE void add(Scoring scoring, T objectness, int count, Score score) {
    T product(1);
    for (int i = 0; i < kFactorsPerLog && i < count; ++i) {
      const T complement = scoring.complement(score(i), objectness);
      product = product * complement;
      best_score = max(best_score, score(i));
      least_complement = min(least_complement, complement);
    }
    if (!any(product == T(0))) {
      miss_sum = miss_sum - log(product);
      return;
    }
    for (int i = 0; i < kFactorsPerLog && i < count; ++i) {
      miss_sum = miss_sum + capped_log_loss(scoring.complement(score(i), objectness));
    }
  }
};

template <class T> FASTDET_INLINE ClassFold<T> merge(const ClassFold<T>& a, const ClassFold<T>& b) {
  return {a.miss_sum + b.miss_sum, max(a.best_score, b.best_score), min(a.least_complement, b.least_complement)};
}

// ---- Cost

template <class T> FASTDET_INLINE T iou_cost(const Simota& op, T iou) {
  return T(-op.iou_weight) * log(iou + T(1e-8f));
}

// Below iou_cost for every IoU up to `bound`.
template <class T> FASTDET_INLINE T least_iou_cost(const Simota& op, T bound) {
  return T(op.iou_weight) * least_log_loss(bound + T(1e-8f));
}

template <class T> struct PairCost {
  T hit, miss;  // -log p and -log(1 - p) of the label
  T overlap;    // the weighted IoU term

  FASTDET_INLINE T total(const Simota& op, T miss_sum) const {
    return T(op.cls_weight) * (at_least(miss_sum - miss, T(0)) + hit) + overlap;
  }

  // Orders the boxes that want one anchor. Its miss sum is the same for all, so it drops out.
  FASTDET_INLINE T among_boxes(const Simota& op) const { return T(op.cls_weight) * (hit - miss) + overlap; }
};

template <class T> FASTDET_INLINE PairCost<T> pair_cost(const Simota& op, T cls, T obj, T iou) {
  const Scoring scoring = scoring_of(op);
  return {scoring.hit_loss(cls, obj), capped_log_loss(scoring.complement(cls, scoring.objectness(obj))),
          iou_cost(op, iou)};
}

// Below the anchor's weighted class cost for every label, by its objectness alone.
template <class T> FASTDET_INLINE T least_class_cost(const Simota& op, T obj) {
  if (!op.pred_obj.data) return T(0);
  const T surprise = op.from_logits ? at_least(-obj, T(0)) : (T(1) - clamp_probability(obj)) * T(0.99f);
  return T(op.cls_weight) * at_most(surprise * T(0.5f), T(100));
}

// The same, but far tighter.
template <class T> FASTDET_INLINE T least_class_cost(const Simota& op, T obj, const ClassFold<T>& fold) {
  const T margin(1e-4f);
  const PairCost<T> best{scoring_of(op).hit_loss(fold.best_score, obj) - margin,
                         capped_log_loss(fold.least_complement) + margin, T(0)};
  return best.total(op, fold.miss_sum);
}

}  // namespace fastdet
