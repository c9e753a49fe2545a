// The focal losses and their gradient, each in one pass over the logits.
#undef NDEBUG  // the check of the labels must survive a release build
#include <assert.h>
#include <stdio.h>

#include "core/focal.h"
#include "cuda/memory.h"

namespace fastdet::cuda {
namespace {

constexpr int kThreads = 256;

// `Lanes` threads share an anchor.
template <int Lanes> struct Row {
  const Focal& op;
  const int64_t index = (block_index() * kThreads + thread_index()) / Lanes;
  const int64_t image = index / op.pred_cls.size[1], anchor = index - image * op.pred_cls.size[1];
  const bool exists = image < op.pred_cls.size[0];

  // Calls `take(label, term)` for this thread's share of the classes.
  template <class Take> FASTDET_DEVICE void for_each_term(Take take) const {
    if (!exists) return;
    const int64_t classes = op.pred_cls.size[2];
    const double given = element<double>(op.labels, 0, image, anchor);
    if (is_bad_label(given, classes)) {
      printf("fastdet: " FASTDET_BAD_CLASS(op, given));
      printf("\n");
      assert(!"a label is not one of the classes");
    }
    const int32_t label = is_class(given, classes) ? int32_t(given) : -1, lane = thread_index() % Lanes;
    for (int32_t first = lane; first < classes; first += kClassesInFlight * Lanes) {
      const ClassRun run(op.pred_cls, image, int32_t(anchor), first, Lanes, 0);
#pragma unroll
      for (int i = 0; i < kClassesInFlight; ++i) {
        if (i < run.count && first + i * Lanes != label) take(first + i * Lanes, miss_term(op, run.scores[i]));
      }
    }
    if (label >= 0 && lane == 0)
      take(label, hit_term(op, element<float>(op.pred_cls, image, anchor, label), read_quality(op, image, anchor)));
  }
};

template <int Lanes> __global__ void __launch_bounds__(kThreads, 4) sum_losses(const FocalLoss op) {
  const Row<Lanes> row{op};
  float sum = 0;
  row.for_each_term([&](int32_t, const Term<float>& term) { sum += term.loss; });
  sum = reduce<Lanes>(sum, [](float a, float b) { return a + b; });
  if (row.exists && thread_index() % Lanes == 0) op.losses[row.index] = sum;
}

template <int Lanes> __global__ void __launch_bounds__(kThreads, 4) write_gradient(const FocalLossBackward op) {
  const Row<Lanes> row{op};
  const float upstream = row.exists ? element<float>(op.upstream, 0, row.image, row.anchor) : 0;
  row.for_each_term([&](int32_t label, const Term<float>& term) {
    op.gradient[row.index * op.pred_cls.size[2] + label] = upstream == 0 ? 0 : term.slope * upstream;
  });
}

template <class Op> void launch_rows(const Context& context, const Op& op, void (*shared)(Op), void (*alone)(Op)) {
  const int lanes = op.pred_cls.size[2] >= kLanesPerRow ? kLanesPerRow : 1;
  const int64_t blocks = divide_up(op.pred_cls.size[0] * op.pred_cls.size[1] * lanes, kThreads);
  launch(context, lanes > 1 ? shared : alone, blocks, kThreads, op);
}

}  // namespace

void focal_loss(const Context& context, const FocalLoss& op) {
  launch_rows(context, op, sum_losses<kLanesPerRow>, sum_losses<1>);
}

void focal_loss_backward(const Context& context, const FocalLossBackward& op) {
  launch_rows(context, op, write_gradient<kLanesPerRow>, write_gradient<1>);
}

}  // namespace fastdet::cuda
