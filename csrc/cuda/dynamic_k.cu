// dynamic_k_match: a block streams a box's rows twice, to find k and then its k best anchors.
#include "core/workspace.h"
#include "cuda/memory.h"
#include "cuda/selection.h"

namespace fastdet::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // loads that a thread starts before it waits for one

// One thread's next elements of a box's row: `filler` past its end, or where the tensor is absent.
template <class T> struct Strip {
  T value[kInFlight];

  static FASTDET_DEVICE int64_t anchor(int64_t first, int i) { return first + i * kBoxThreads + thread_index(); }

  FASTDET_DEVICE Strip(const Tensor& tensor, int64_t image, int64_t box, int64_t first, T filler) {
    for (T& v : value) v = filler;
    if (!tensor.data) return;
    with_data(tensor, [&](auto* data) {
      for (int i = 0; i < kInFlight; ++i) {
        if (anchor(first, i) < tensor.size[2]) value[i] = T(data[offset_of(tensor, image, box, anchor(first, i))]);
      }
    });
  }
};

template <class Real> __global__ void __launch_bounds__(kBoxThreads) claim_anchors(const DynamicK op, int32_t* claims) {
  const int64_t anchors = op.cost.size[2], image = block_index() / op.cost.size[1];
  const int32_t box = int32_t(block_index() % op.cost.size[1]);

  const int32_t k = find_k(op.topk, [&](WarpBest<float>& highest) {
    for (int64_t first = 0; first < anchors; first += kInFlight * kBoxThreads) {
      const Strip<Real> cost(op.cost, image, box, first, kInfinity);
      const Strip<float> iou(op.iou, image, box, first, 0);
      for (int i = 0; i < kInFlight; ++i)
        offer_iou(highest, is_allowed(cost.value[i]) ? at_most(iou.value[i], 1.0f) : 0, int32_t(iou.anchor(first, i)));
    }
  });
  const auto scan = [&](WarpBest<Real>& best) {
    for (int64_t first = 0; first < anchors; first += kInFlight * kBoxThreads) {
      const Strip<Real> cost(op.cost, image, box, first, kInfinity);
      const Strip<bool> preferred(op.preferred, image, box, first, false);
      for (int i = 0; i < kInFlight; ++i)
        best.offer(is_allowed(cost.value[i]), preferred.value[i], cost.value[i], int32_t(cost.anchor(first, i)));
    }
  };
  select_best<Real>(k, scan, [&](const typename Ranking<Real>::Rank* ranks, int size) {
    if (thread_index() < size) claim(claims + image * anchors + Ranking<Real>::index(ranks[thread_index()]), box);
  });
}

template <class Real>
__global__ void __launch_bounds__(kThreads, 3) write_results(const DynamicK op, const int32_t* claims) {
  const int64_t anchors = op.cost.size[2], row = block_index() * kThreads + thread_index();
  if (row < op.cost.size[0] * anchors) write_claim<Real>(op, row / anchors, row % anchors, claims[row]);
}

template <class Real> void match(const Context& context, const DynamicK& op) {
  const int64_t rows = op.cost.size[0] * op.cost.size[2];
  if (!rows) return;
  int32_t* claims;
  Workspace::carve(context, [&](Workspace& workspace) { claims = workspace.take<int32_t>(rows); });
  fill(context, claims, rows, kUnclaimed);
  launch(context, claim_anchors<Real>, op.cost.size[0] * op.cost.size[1], kBoxThreads, op, claims);
  launch(context, write_results<Real>, divide_up(rows, kThreads), kThreads, op, claims);
}

}  // namespace

void dynamic_k_match(const Context& context, const DynamicK& op) {
  op.cost.dtype == DType::Float64 ? match<double>(context, op) : match<float>(context, op);
}

}  // namespace fastdet::cuda
