// YOLOX's decoding, and the terms of its loss.
#pragma once

#include "core/positives.h"

namespace fastdet {

// An anchor's cell in the grid.
template <class T> struct Cell {
  T left, top, width, height;
};

FASTDET_INLINE Cell<float> read_cell(const Tensor& anchors, int64_t index) {
  float row[4] = {};
  read_run(anchors, offset_of(anchors, 0, index, 0), anchors.stride[2], row, int(anchors.size[2]));
  const float width = row[2], height = anchors.size[2] == 4 ? row[3] : row[2];
  return {row[0] - width * 0.5f, row[1] - height * 0.5f, width, height};
}

// Gives cxcywh.
template <class T> FASTDET_INLINE Box<T> decode(const Box<T>& reg, const Cell<T>& cell) {
  return {reg.x1 * cell.width + cell.left, reg.y1 * cell.height + cell.top, exp(reg.x2) * cell.width,
          exp(reg.y2) * cell.height};
}

template <class T> FASTDET_INLINE Box<T> encode(const Box<T>& corners, const Cell<T>& cell) {
  return {((corners.x1 + corners.x2) * T(0.5) - cell.left) / cell.width,
          ((corners.y1 + corners.y2) * T(0.5) - cell.top) / cell.height,
          log((corners.x2 - corners.x1) / cell.width + T(1e-8f)),
          log((corners.y2 - corners.y1) / cell.height + T(1e-8f))};
}

// All that a positive's box and L1 losses read. What the head does not give is 0.
template <class T> struct Regression {
  Box<T> reg, decoded, target;
  Cell<T> cell;
};

FASTDET_INLINE Regression<float> read_regression(const YoloxTerms& op, int64_t image, int64_t anchor) {
  Regression<float> read{};
  if (op.pred.reg.data) read.reg = read_box<float>(op.pred.reg, image, anchor);
  if (op.pred.boxes.data) read.decoded = read_box<float>(op.pred.boxes, image, anchor);
  read.target = to_corners(read_box<float>(op.positives.boxes, image, anchor), op.positives.format);
  read.cell = read_cell(op.anchors, anchor);
  return read;
}

template <class T> struct RegressionTerms {
  BoxTerm<T> box;  // its slope is by the head's boxes if it gives them, and otherwise by its regression
  BoxTerm<T> l1;
};

template <class T> FASTDET_INLINE RegressionTerms<T> regression_terms(const YoloxTerms& op, const Regression<T>& r) {
  const Box<T> decoded = op.pred.boxes.data ? r.decoded : decode(r.reg, r.cell);
  const BoxTerm<T> term = box_term(op.box_loss, to_corners(decoded, BoxFormat::Cxcywh), r.target);
  Box<T> slope = stored_gradient(term.slope, BoxFormat::Cxcywh);
  if (!op.pred.boxes.data)
    slope = {slope.x1 * r.cell.width, slope.y1 * r.cell.height, slope.x2 * decoded.x2, slope.y2 * decoded.y2};
  const BoxTerm<T> none{T(0), {T(0), T(0), T(0), T(0)}};
  return {{term.loss, slope}, op.use_l1 ? l1_term(r.reg, encode(r.target, r.cell)) : none};
}

// A number for each of the four losses.
template <class T> struct Parts {
  T box, obj, cls, l1;

  friend FASTDET_INLINE Parts merge(const Parts& a, const Parts& b) {
    return {a.box + b.box, a.obj + b.obj, a.cls + b.cls, a.l1 + b.l1};
  }
};

FASTDET_INLINE void write_losses(const YoloxLoss& op, const Parts<float>& sums, float count) {
  const float normalizer = at_least(count, 1.0f);
  const Parts<float> mean{op.box_weight * (sums.box / normalizer), sums.obj / normalizer, sums.cls / normalizer,
                          sums.l1 / normalizer};
  *op.losses.box = mean.box, *op.losses.obj = mean.obj, *op.losses.cls = mean.cls, *op.losses.l1 = mean.l1;
  *op.losses.total = mean.box + mean.obj + mean.cls + mean.l1;
  *op.normalizer = normalizer;
}

FASTDET_INLINE float scalar_or_zero(const Tensor& scalar) { return scalar.data ? element<float>(scalar, 0, 0, 0) : 0; }

// What multiplies each loss's slopes.
FASTDET_INLINE Parts<float> read_factors(const YoloxLossBackward& op) {
  const float total = scalar_or_zero(op.upstream.total), normalizer = scalar_or_zero(op.normalizer);
  return {(total + scalar_or_zero(op.upstream.box)) * op.box_weight / normalizer,
          (total + scalar_or_zero(op.upstream.obj)) / normalizer,
          (total + scalar_or_zero(op.upstream.cls)) / normalizer,
          (total + scalar_or_zero(op.upstream.l1)) / normalizer};
}

FASTDET_INLINE void store_regression_gradient(const YoloxLossBackward& op, const Parts<float>& factors, int64_t image,
                                              int64_t anchor, const RegressionTerms<float>& terms) {
  const Box<float> by_box = times(terms.box.slope, factors.box), by_l1 = times(terms.l1.slope, factors.l1);
  if (op.pred.boxes.data) store_box(op.gradient.boxes, image, anchor, by_box);
  if (op.pred.reg.data) store_box(op.gradient.reg, image, anchor, op.pred.boxes.data ? by_l1 : by_box + by_l1);
}

}  // namespace fastdet
