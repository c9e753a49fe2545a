// Soft-NMS in one block, since each step needs the last. A thread owns every kThreads-th box: it
// lowers their scores and finds the best of them in one sweep, and a step takes one barrier.
#include "core/nms.h"
#include "core/workspace.h"
#include "cuda/device.h"

namespace fastdet::cuda {
namespace {

constexpr int kThreads = 512, kWarps = kThreads / kWarp;

using Order = Ranking<double>;

struct Scratch {
  Aligned<Box<double>>* boxes;  // nowhere() if not finite
  double* scores;               // NaN once kept
};

FASTDET_DEVICE Order::Rank lowest_in_warp(Order::Rank rank) {
  return reduce(rank, [](Order::Rank a, Order::Rank b) { return min(a, b); });
}

__global__ void __launch_bounds__(kThreads, 1) keep_and_decay(const SoftNms op, const Scratch scratch) {
  const int32_t total = int32_t(op.boxes.size[1]);
  for (int32_t i = thread_index(); i < total; i += kThreads) {
    const Box<double> box = read_box<double>(op.boxes, 0, i);
    scratch.boxes[i] = {is_finite(box) ? box : nowhere<double>()};
    scratch.scores[i] = element<double>(op.scores, 0, 0, i);
  }

  // Steps alternate between two lists, so that one can be written while the other is still read.
  auto& lists = shared<Order::Rank[2][kWarps]>();
  Box<double> last_kept = nowhere<double>();
  for (int32_t count = 0;; ++count) {
    Order::Rank best = Order::kNone;
    for (int32_t i = thread_index(); i < total; i += kThreads) {
      double score = scratch.scores[i];
      if (!(score >= op.min_score)) continue;
      const Box<double> box = scratch.boxes[i].value;
      if (overlaps(last_kept, box)) scratch.scores[i] = score *= decay(op, pair_iou(last_kept, box));
      if (score >= op.min_score) best = min(best, soft_rank(op, score, i));
    }
    best = lowest_in_warp(best);
    if (lane_index() == 0) lists[count % 2][warp_index()] = best;
    sync_block();  // every warp has offered its best
    best = lowest_in_warp(lists[count % 2][lane_index() % kWarps]);
    if (best == Order::kNone) {
      if (thread_index() == 0) *op.count = count;
      return;
    }
    const int32_t index = Order::index(best);
    last_kept = scratch.boxes[index].value;
    if (thread_index() == index % kThreads)
      write_kept(op, count, index, scratch.scores[index]), scratch.scores[index] = kNaN;
  }
}

}  // namespace

void soft_nms(const Context& context, const SoftNms& op) {
  Scratch scratch;
  Workspace::carve(context, [&](Workspace& workspace) {
    scratch = {workspace.take<Aligned<Box<double>>>(op.boxes.size[1]), workspace.take<double>(op.boxes.size[1])};
  });
  launch(context, keep_and_decay, 1, kThreads, op, scratch);
}

}  // namespace fastdet::cuda
