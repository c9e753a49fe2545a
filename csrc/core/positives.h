// What losses over an assignment's positives share: finding them, and the box losses with their gradients.
#pragma once

#include "core/focal.h"
#include "core/store.h"

namespace fastdet {

struct Positive {
  int32_t anchor;  // -1 for an empty slot
  int32_t label;
  float iou;
};

// An index outside the image counts as empty, and a label outside the classes matches none, so neither is followed.
FASTDET_INLINE Positive read_positive(const Positives& positives, int64_t image, int64_t slot) {
  const double anchor = slot < positives.index.size[2] ? element<double>(positives.index, 0, image, slot) : -1;
  if (!is_class(anchor, positives.labels.size[2])) return {-1, -1, 0};
  const double label = element<double>(positives.labels, 0, image, int32_t(anchor));
  return {int32_t(anchor), is_class(label, INT32_MAX) ? int32_t(label) : -1,
          element<float>(positives.iou, 0, image, int32_t(anchor))};
}

// Four numbers' loss, and its gradient by each.
template <class T> struct BoxTerm {
  T loss;
  Box<T> slope;
};

template <IouKind Kind, class T>
FASTDET_INLINE BoxTerm<T> box_term_of_kind(bool squared, const Box<T>& predicted, const Box<T>& target) {
  const Shape<T> own = shape_of<Kind>(predicted), other = shape_of<Kind>(target);
  const T score = overlap_score<Kind>(own, other);
  return {T(1) - (squared ? score * score : score),
          overlap_gradient<Kind>(own, other, true, squared ? T(-2) * score : T(-1))};
}

// Both boxes are corners, and so is the slope.
template <class T> FASTDET_INLINE BoxTerm<T> box_term(BoxLoss loss, const Box<T>& predicted, const Box<T>& target) {
  if (loss.kind == IouKind::Giou) return box_term_of_kind<IouKind::Giou>(loss.squared, predicted, target);
  if (loss.kind == IouKind::Diou) return box_term_of_kind<IouKind::Diou>(loss.squared, predicted, target);
  if (loss.kind == IouKind::Ciou) return box_term_of_kind<IouKind::Ciou>(loss.squared, predicted, target);
  return box_term_of_kind<IouKind::Iou>(loss.squared, predicted, target);
}

template <class T> FASTDET_INLINE T sign_of(T x) { return select(x > T(0), T(1), select(x < T(0), T(-1), T(0))); }

template <class T> FASTDET_INLINE BoxTerm<T> l1_term(const Box<T>& predicted, const Box<T>& target) {
  const Box<T> error{predicted.x1 - target.x1, predicted.y1 - target.y1, predicted.x2 - target.x2,
                     predicted.y2 - target.y2};
  return {(abs(error.x1) + abs(error.y1)) + (abs(error.x2) + abs(error.y2)),
          {sign_of(error.x1), sign_of(error.y1), sign_of(error.x2), sign_of(error.y2)}};
}

template <class T> FASTDET_INLINE Box<T> times(const Box<T>& box, T factor) {
  return {box.x1 * factor, box.y1 * factor, box.x2 * factor, box.y2 * factor};
}

}  // namespace fastdet
