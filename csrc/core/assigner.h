// What the assigners share: their ground truth, and how they bound a search.
//
// An assigner's `least_cost(op, target, place)` is below the cost of every anchor in a place, or NaN
// if the box can take none of them. A place is one anchor, a tile or a group of tiles; its region()
// holds their points, and its hull() their predictions.
#pragma once

#include "core/box_hull.h"
#include "core/dynamic_k.h"

namespace fastdet {

struct Truth {
  Target<float> target;
  int32_t label;
};

FASTDET_INLINE double read_label(const Problem& op, int64_t image, int64_t index) {
  return element<double>(op.gt_labels, 0, image, index);
}

FASTDET_INLINE bool is_class(double label, int64_t classes) {
  return label >= 0 && label < classes && label == int32_t(label);
}
FASTDET_INLINE bool is_bad_label(double label, int64_t classes) { return !(label < 0) && !is_class(label, classes); }

// The arguments of a printf.
#define FASTDET_BAD_LABEL(op, image, index)                                                                       \
  "gt_labels holds %.15g (image %lld, box %lld) but %s %lld classes; labels are whole numbers from 0, below the " \
  "class count, or negative for padding",                                                                         \
      read_label(op, image, index), (long long)image, (long long)index,                                           \
      op.pred_cls.size[2] == op.classes ? "pred_cls has" : "the limit is", (long long)op.classes

// A bad label takes no part, like padding, so that it never indexes anything.
FASTDET_INLINE Truth read_truth(const Problem& op, int64_t image, int64_t index) {
  const double label = read_label(op, image, index);
  if (!is_class(label, op.classes)) return {no_target(), -1};
  return {read_target(op.gt_boxes, op.gt_centers, op.format, image, index), int32_t(label)};
}

// Stands for an anchor's sum over its classes until that is worked out. A cost made with it is a lower bound.
constexpr float kUnknownSum = -1;

template <class Mask, class T> FASTDET_INLINE T only_if(Mask eligible, T cost) {
  return select(eligible, cost, T(kNaN));
}

}  // namespace fastdet
