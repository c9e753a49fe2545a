#include "core/focal.h"

#include "cpu/load.h"
#include "cpu/runtime.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kRun = 256;  // classes at a time

// Calls `visit(row, image, anchor, label)` for every anchor; the background's label is -1.
template <class Visit> FASTDET_INLINE void for_each_anchor(const Context& context, const Focal& op, Visit visit) {
  const int64_t anchors = op.pred_cls.size[1], classes = op.pred_cls.size[2], rows = op.pred_cls.size[0] * anchors;
  int64_t bad_row = -1;
  parallel_ranges(context.threads, rows, divide_up(1 << 15, classes + kLanes), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin, image = begin / anchors, anchor = begin % anchors; row < end; ++row, ++anchor) {
      if (anchor == anchors) anchor = 0, ++image;
      const double label = element<double>(op.labels, 0, image, anchor);
      if (is_bad_label(label, classes)) __atomic_store_n(&bad_row, row, __ATOMIC_RELAXED);
      visit(row, image, anchor, is_class(label, classes) ? int32_t(label) : -1);
    }
  });
  if (bad_row >= 0) refuse_class(op, element<double>(op.labels, 0, bad_row / anchors, bad_row % anchors));
}

// Calls `take(first, term)` for each batch of an anchor's classes, with the label's left out.
template <class Take>
FASTDET_INLINE void for_each_miss(const Focal& op, int64_t image, int64_t anchor, int32_t label, Take take) {
  const Tensor& cls = op.pred_cls;
  for (int64_t first = 0; first < cls.size[2]; first += kRun) {
    const int64_t count = min<int64_t>(kRun, cls.size[2] - first), offset = offset_of(cls, image, anchor, first);
    float scratch[kRun];
    const float* logits = view_run(cls, offset, cls.stride[2], count, -kInfinity, scratch);
    for (int64_t i = 0; i < count; i += kLanes) {
      Floats batch = load(logits + i);
      if (const uint64_t lane = label - first - i; lane < kLanes)
        batch = select(mask_of(1u << lane), Floats(-kInfinity), batch);
      take(first + i, miss_term(op, batch));
    }
  }
}

}  // namespace

void focal_loss(const Context& context, const FocalLoss& op) {
  for_each_anchor(context, op, [&](int64_t row, int64_t image, int64_t anchor, int32_t label) {
    Floats sum(0);
    for_each_miss(op, image, anchor, label, [&](int64_t, const Term<Floats>& term) { sum += term.loss; });
    op.losses[row] = reduce_add(sum) + (label >= 0 ? hit_term(op, image, anchor, label).loss : 0);
  });
}

void focal_loss_backward(const Context& context, const FocalLossBackward& op) {
  const int64_t classes = op.pred_cls.size[2];
  for_each_anchor(context, op, [&](int64_t row, int64_t image, int64_t anchor, int32_t label) {
    float* gradient = op.gradient + row * classes;
    const float upstream = element<float>(op.upstream, 0, image, anchor);
    for_each_miss(op, image, anchor, label, [&](int64_t first, const Term<Floats>& term) {
      const Floats values = upstream == 0 ? Floats(0) : term.slope * upstream;
      if (first + kLanes <= classes) return values.store_unaligned(gradient + first);
      float last[kLanes];
      values.store_unaligned(last);
      memcpy(gradient + first, last, (classes - first) * sizeof(float));
    });
    if (label >= 0 && upstream != 0) gradient[label] = hit_term(op, image, anchor, label).slope * upstream;
  });
}

}  // namespace fastdet::FASTDET_ISA
