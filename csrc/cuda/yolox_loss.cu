// YOLOX's decoding in one launch, its losses in two, and their gradients in one.
#include "core/workspace.h"
#include "core/yolox_loss.h"
#include "cuda/positives.h"

namespace fastdet::cuda {
namespace {

__global__ void __launch_bounds__(kLossThreads, 4) decode_boxes(const DecodeYolox op) {
  const int64_t row = block_index() * kLossThreads + thread_index(), anchors = op.pred_reg.size[1];
  const int64_t image = row / anchors, anchor = row - image * anchors;
  if (image >= op.pred_reg.size[0]) return;
  const Box<float> decoded = decode(read_box<float>(op.pred_reg, image, anchor), read_cell(op.anchors, anchor));
  reinterpret_cast<Aligned<Box<float>>*>(op.boxes)[row] = {to_format(decoded, op.format)};
}

FASTDET_DEVICE Term<float> objectness_term(const YoloxTerms& op, const LossShare& share) {
  const bool is_positive = element<float>(op.positives.labels, 0, share.image, share.anchor) >= 0;
  return bce_term(element<float>(op.pred.obj, 0, share.image, share.anchor), float(is_positive));
}

FASTDET_DEVICE Term<float> class_term(const Positive& positive, int32_t label, float logit) {
  return bce_term(logit, label == positive.label ? positive.iou : 0);
}

__global__ void __launch_bounds__(kLossThreads, 2) sum_blocks(const YoloxTerms op, Parts<float>* of_block) {
  const LossShare share(op.positives);
  Parts<float> sums{};
  if (share.has_anchor) sums.obj = objectness_term(op, share).loss;
  share.for_each_class(op.pred.cls,
                       [&](int32_t label, float logit) { sums.cls += class_term(share.positive, label, logit).loss; });
  if (share.leads()) {
    const auto terms = regression_terms(op, read_regression(op, share.image, share.positive.anchor));
    sums.box = terms.box.loss, sums.l1 = terms.l1.loss;
  }
  sums = merge_block(sums);
  if (thread_index() == 0) of_block[block_index()] = sums;
}

struct Totals {
  Parts<float> sums;
  float count;

  friend FASTDET_DEVICE Totals merge(const Totals& a, const Totals& b) {
    return {merge(a.sums, b.sums), a.count + b.count};
  }
};

__global__ void __launch_bounds__(kLossThreads, 1)
    finish_losses(const YoloxLoss op, const Parts<float>* of_block, int64_t blocks) {
  Totals own{};
  for (int64_t i = thread_index(); i < blocks; i += kLossThreads) own.sums = merge(own.sums, of_block[i]);
  for (int64_t i = thread_index(); i < op.counts.size[2]; i += kLossThreads)
    own.count += element<float>(op.counts, 0, 0, i);
  const Totals all = merge_block(own);
  if (thread_index() == 0) write_losses(op, all.sums, all.count);
}

__global__ void __launch_bounds__(kLossThreads, 2) write_gradients(const YoloxLossBackward op) {
  const LossShare share(op.positives);
  const Parts<float> factors = read_factors(op);
  const int64_t image = share.image, positive = share.positive.anchor;
  if (share.has_anchor)
    store_element(op.gradient.obj, 0, image, share.anchor, objectness_term(op, share).slope * factors.obj);
  share.for_each_class(op.pred.cls, [&](int32_t label, float logit) {
    store_element(op.gradient.cls, image, positive, label,
                  class_term(share.positive, label, logit).slope * factors.cls);
  });
  if (share.leads())
    store_regression_gradient(op, factors, image, positive, regression_terms(op, read_regression(op, image, positive)));
}

int64_t blocks_for(const YoloxTerms& op) { return op.pred.cls.size[0] * blocks_per_image(op.positives); }

}  // namespace

void decode_yolox(const Context& context, const DecodeYolox& op) {
  launch(context, decode_boxes, divide_up(op.pred_reg.size[0] * op.pred_reg.size[1], kLossThreads), kLossThreads, op);
}

void yolox_loss(const Context& context, const YoloxLoss& op) {
  const int64_t blocks = blocks_for(op);
  Parts<float>* of_block;
  Workspace::carve(context, [&](Workspace& workspace) { of_block = workspace.take<Parts<float>>(blocks); });
  launch(context, sum_blocks, blocks, kLossThreads, static_cast<const YoloxTerms&>(op), of_block);
  launch(context, finish_losses, 1, kLossThreads, op, of_block, blocks);
}

void yolox_loss_backward(const Context& context, const YoloxLossBackward& op) {
  launch(context, write_gradients, blocks_for(op), kLossThreads, op);
}

}  // namespace fastdet::cuda
