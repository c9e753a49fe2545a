// An image to a thread. Only objectness is read at every anchor.
#include "core/yolox_loss.h"

#include "core/workspace.h"
#include "cpu/positives.h"
#include "cpu/runtime.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kDecodedAtOnce = 256;

// The IoU at the label.
FASTDET_INLINE auto class_targets(const Positive& positive) {
  return [positive](int64_t first, int count, float* targets) {
    if (positive.label >= first && positive.label < first + count) targets[positive.label - first] = positive.iou;
  };
}

// 1 at a positive.
FASTDET_INLINE auto objectness_targets(const Tensor& labels, int64_t image) {
  return [&labels, image](int64_t first, int count, float* targets) {
    with_data(labels, [&](auto* data) {
      const auto* own = data + offset_of(labels, 0, image, first);
      for (int i = 0; i < count; ++i) targets[i] = own[i * labels.stride[2]] >= 0;
    });
  };
}

// Calls `visit(positive, terms)` for each of an image's.
template <class Visit> FASTDET_INLINE void for_each_positive(const YoloxTerms& op, int64_t image, Visit visit) {
  for_each_batch_of(op.positives, image, [&](const Positive* positives, int count) {
    for (int i = 0; i < count; ++i) prefetch_run(op.pred.cls, offset_of(op.pred.cls, image, positives[i].anchor, 0));
    const auto read = [&](int i) { return read_regression(op, image, positives[i].anchor); };
    const RegressionTerms<Floats> terms = regression_terms(op, read_batch<Regression>(count, read));
    for (int i = 0; i < count; ++i) visit(positives[i], lane_of(terms, i));
  });
}

Parts<double> sum_image(const YoloxTerms& op, int64_t image) {
  Parts<double> sums{};
  sums.obj = BceRow(op.pred.obj, 0, image).sum(objectness_targets(op.positives.labels, image));
  for_each_positive(op, image, [&](const Positive& positive, const RegressionTerms<float>& terms) {
    sums.box += terms.box.loss, sums.l1 += terms.l1.loss;
    sums.cls += BceRow(op.pred.cls, image, positive.anchor).sum(class_targets(positive));
  });
  return sums;
}

}  // namespace

void decode_yolox(const Context& context, const DecodeYolox& op) {
  const int64_t anchors = op.pred_reg.size[1];
  parallel_ranges(context.threads, anchors, kDecodedAtOnce, [&](int64_t first, int64_t end, int) {
    const int count = int(end - first);
    LocalColumns<Cell, float, kDecodedAtOnce> cells;
    LocalColumns<Box, float, kDecodedAtOnce> local;
    const Columns<Box> boxes = local.view();
    cells.view().set((count - 1) / kLanes * kLanes, splat(Cell<float>{}));
    for (int i = 0; i < count; ++i) cells.view().set(i, read_cell(op.anchors, first + i));
    for (int64_t image = 0; image < op.pred_reg.size[0]; ++image) {
      load_boxes(op.pred_reg, image, first, count, boxes);
      for (int i = 0; i < count; i += kLanes)
        boxes.set(i, to_format(decode(boxes.batch(i), cells.view().batch(i)), op.format));
      float* const rows = op.boxes + (image * anchors + first) * 4;
      for (int i = 0; i < count; ++i) write_box(rows + 4 * i, boxes.at(i));
    }
  });
}

void yolox_loss(const Context& context, const YoloxLoss& op) {
  const int64_t images = op.pred.cls.size[0];
  Parts<double>* of_image;
  Workspace::Spare spare;
  Workspace::carve(context, [&](Workspace& workspace) { of_image = workspace.take<Parts<double>>(images); }, &spare);
  parallel_for(context.threads, images, [&](int64_t image, int) { of_image[image] = sum_image(op, image); });

  Parts<double> sums{};
  double count = 0;
  for (int64_t image = 0; image < images; ++image) sums = merge(sums, of_image[image]);
  for (int64_t i = 0; i < op.counts.size[2]; ++i) count += element<double>(op.counts, 0, 0, i);
  write_losses(op, {float(sums.box), float(sums.obj), float(sums.cls), float(sums.l1)}, float(count));
}

void yolox_loss_backward(const Context& context, const YoloxLossBackward& op) {
  const Parts<float> factors = read_factors(op);
  parallel_for(context.threads, op.pred.cls.size[0], [&](int64_t image, int) {
    BceRow(op.pred.obj, 0, image)
        .store_gradient(objectness_targets(op.positives.labels, image), factors.obj, op.gradient.obj);
    for_each_positive(op, image, [&](const Positive& positive, const RegressionTerms<float>& terms) {
      store_regression_gradient(op, factors, image, positive.anchor, terms);
      BceRow(op.pred.cls, image, positive.anchor).store_gradient(class_targets(positive), factors.cls, op.gradient.cls);
    });
  });
}

}  // namespace fastdet::FASTDET_ISA
