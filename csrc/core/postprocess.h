// From a head's outputs to scored candidates, and from kept candidates to results.
#pragma once

#include "core/nms.h"

namespace fastdet {

using DetectionOrder = Ranking<float>;
using Detection = DetectionOrder::Rank;

// The most classes that Detect::wanted_classes can name: their bits must fit a CUDA kernel's parameters.
constexpr int kMostNamedClasses = 24576;

struct Screen {
  bool from_logits;
  float threshold;
  float least_input;  // no class score or objectness below this reaches the threshold
  float least_log;

  static FASTDET_HOST_INLINE Screen of(const Detect& op) {
    // The margins cover the rounding of a score to float32, and that of the tests below.
    const double least = max(op.score_threshold * (1 - 1e-4) - 1e-44, 0.0);
    const double least_input = op.from_logits ? ::log(least / (1 - least)) : least > 0 ? least : -kInfinity;
    return {op.from_logits, op.score_threshold, float(least_input), float(::log(least))};
  }

  // Stands in for an absent objectness.
  FASTDET_INLINE float certain() const { return from_logits ? kInfinity : 1; }

  // Cheap tests that every candidate passes, and NaN fails.
  template <class T> FASTDET_INLINE auto may_pass(T obj) const { return obj >= T(least_input); }

  template <class T> FASTDET_INLINE auto may_pass(T cls, T obj) const {
    if (!from_logits) return clamp_probability(cls) * clamp_probability(obj) >= T(threshold);
    return may_pass(cls) && at_most(cls, T(0)) + at_most(obj, T(0)) >= T(least_log);  // sigmoid(x) < exp(x)
  }

  // In float64, to be rounded to float32: every back end then gives the same bits, whatever its exp.
  template <class T> FASTDET_INLINE T score(T cls, T obj) const {
    if (!from_logits) return clamp_probability(cls) * clamp_probability(obj);
    return T(1) / ((T(1) + bounded_exp(-cls)) * (T(1) + bounded_exp(-obj)));
  }
};

// A NaN is never the best, and stands for none so far.
template <class T> FASTDET_INLINE auto is_better_class(T score, T best) { return score == score && !(score <= best); }

FASTDET_INLINE bool is_wanted(const uint8_t* bits, int64_t bytes, int64_t label) {
  return label / 8 < bytes && bits[label / 8] >> label % 8 & 1;
}

// The most candidates that one image can have.
FASTDET_INLINE int64_t capacity_of(const Detect& op) {
  return op.pred_cls.size[1] * (op.multi_label ? op.pred_cls.size[2] : 1);
}

struct Located {
  int32_t anchor, label;
};

FASTDET_INLINE Located locate(Detection detection, int64_t classes) {
  const int32_t index = DetectionOrder::index(detection);
  return {index / int32_t(classes), index % int32_t(classes)};
}

FASTDET_INLINE void write_detection(const WriteDetections& op, int64_t image, int64_t slot) {
  Located where{-1, -1};
  Box<float> box{};
  float score = 0;
  if (slot < op.counts[image]) {
    const Detection detection = element<int64_t>(op.detections, 0, image, slot);
    where = locate(detection, op.classes), score = DetectionOrder::score(detection);
    box = to_corners(read_box<float>(op.pred_boxes, image, where.anchor), op.format);
  }
  const int64_t row = image * op.slots + slot;
  write_box(op.boxes + 4 * row, box);
  op.scores[row] = score, op.labels[row] = where.label, op.anchor_index[row] = where.anchor;
}

}  // namespace fastdet
