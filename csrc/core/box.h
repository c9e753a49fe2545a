// Box geometry. T is a scalar or a SIMD batch of float or double.
#pragma once

#include "core/tensor.h"

namespace fastdet {

enum class BoxFormat { Xyxy, Cxcywh, Xywh };

template <class T> struct Box {
  T x1, y1, x2, y2;
};

// The four numbers as the caller stored them, in any format.
template <class Real> FASTDET_INLINE Box<Real> read_box(const Tensor& boxes, int64_t image, int64_t index) {
  Real row[4] = {};
  read_row(boxes, image, index, row);
  return {row[0], row[1], row[2], row[3]};
}

template <class Real> FASTDET_INLINE void write_box(Real* row, const Box<Real>& box) {
  row[0] = box.x1, row[1] = box.y1, row[2] = box.x2, row[3] = box.y2;
}

template <class T> FASTDET_INLINE Box<T> to_corners(const Box<T>& stored, BoxFormat format) {
  const T x = stored.x1, y = stored.y1, w = stored.x2, h = stored.y2;
  if (format == BoxFormat::Xywh) return {x, y, x + w, y + h};
  if (format == BoxFormat::Cxcywh) return {x - w * T(0.5), y - h * T(0.5), x + w * T(0.5), y + h * T(0.5)};
  return {x, y, w, h};
}

// From cxcywh.
template <class T> FASTDET_INLINE Box<T> to_format(const Box<T>& centred, BoxFormat format) {
  if (format == BoxFormat::Cxcywh) return centred;
  const Box<T> corners = to_corners(centred, BoxFormat::Cxcywh);
  return format == BoxFormat::Xywh ? Box<T>{corners.x1, corners.y1, centred.x2, centred.y2} : corners;
}

// The chain rule through to_corners.
template <class T> FASTDET_INLINE Box<T> stored_gradient(const Box<T>& d, BoxFormat format) {
  if (format == BoxFormat::Xywh) return {d.x1 + d.x2, d.y1 + d.y2, d.x2, d.y2};
  if (format == BoxFormat::Cxcywh) return {d.x1 + d.x2, d.y1 + d.y2, (d.x2 - d.x1) * T(0.5), (d.y2 - d.y1) * T(0.5)};
  return {d.x1, d.y1, d.x2, d.y2};
}

// 0 for a finite box, NaN for any other.
template <class T> FASTDET_INLINE T poison(const Box<T>& b) {
  return ((b.x1 - b.x1) + (b.y1 - b.y1)) + ((b.x2 - b.x2) + (b.y2 - b.y2));
}

template <class T> FASTDET_INLINE auto is_finite(const Box<T>& b) { return poison(b) == T(0); }
template <class T> FASTDET_INLINE T width(const Box<T>& b) { return max(b.x2 - b.x1, T(0)); }
template <class T> FASTDET_INLINE T height(const Box<T>& b) { return max(b.y2 - b.y1, T(0)); }
template <class T> FASTDET_INLINE T area(const Box<T>& b) { return width(b) * height(b); }

template <class T> FASTDET_INLINE Box<T> intersection(const Box<T>& a, const Box<T>& b) {
  return {max(a.x1, b.x1), max(a.y1, b.y1), min(a.x2, b.x2), min(a.y2, b.y2)};
}

// True whenever the intersection has an area.
template <class T> FASTDET_INLINE auto overlaps(const Box<T>& a, const Box<T>& b) {
  return (a.x1 < b.x2 && b.x1 < a.x2) && (a.y1 < b.y2 && b.y1 < a.y2);
}

template <class T> FASTDET_INLINE Box<T> hull(const Box<T>& a, const Box<T>& b) {
  return {min(a.x1, b.x1), min(a.y1, b.y1), max(a.x2, b.x2), max(a.y2, b.y2)};
}

// Overlaps nothing, and adds nothing to a hull.
template <class T> FASTDET_INLINE Box<T> nowhere() {
  return {T(kInfinity), T(kInfinity), T(-kInfinity), T(-kInfinity)};
}

template <class Mask, class T> FASTDET_INLINE Box<T> select_box(Mask take_a, const Box<T>& a, const Box<T>& b) {
  return {select(take_a, a.x1, b.x1), select(take_a, a.y1, b.y1), select(take_a, a.x2, b.x2),
          select(take_a, a.y2, b.y2)};
}

template <class T> FASTDET_INLINE Box<T> operator+(const Box<T>& a, const Box<T>& b) {
  return {a.x1 + b.x1, a.y1 + b.y1, a.x2 + b.x2, a.y2 + b.y2};
}

}  // namespace fastdet
