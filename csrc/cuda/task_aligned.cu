// Task-aligned assignment in five launches. Between claims and results, each box scores the anchors that it won.
#include "core/task_aligned.h"
#include "cuda/results.h"
#include "cuda/search.h"

namespace fastdet::cuda {
namespace {

struct Wins {
  Win* of_anchors;  // [B, pitch]
  int32_t* first;   // [B, G]
};

__global__ void __launch_bounds__(kBoxThreads, 4)
    match_boxes(const TaskAligned op, const Scratch scratch, const Wins wins) {
  const BoxSearch search = own_box(op, scratch);
  if (thread_index() == 0) wins.first[block_index()] = Win::kEnd;
  if (!takes_part(search.truth.target)) return;
  search.claim_best(op.topk, [&](WarpBest<float>& best) {
    search.offer_anchors(op, best, 0, op.pred_boxes.size[1], [&](bool active, int32_t anchor) {
      const float cls = active ? element<float>(op.pred_cls, search.image, anchor, search.truth.label) : 0;
      return aligned_cost(op, cls, aligned_overlap(search.truth.target.box, search.prediction(anchor)));
    });
  });
}

__global__ void __launch_bounds__(kChunk, 3) record_wins(const TaskAligned op, const Scratch scratch, const Wins wins) {
  const Slot slot(scratch);
  const Box<float> prediction = scratch.predictions[slot.row].value;
  const int32_t box = settled_claim(
      op, scratch, slot,
      [&](const Target<float>& target, const Place& place) { return least_contest_cost(op, target, place); },
      [&](const Truth& truth, int32_t) { return -aligned_overlap(truth.target.box, prediction); });
  if (slot.index < op.pred_boxes.size[1]) op.scores[slot.image * op.pred_boxes.size[1] + slot.index] = 0;
  if (box < 0) return;
  scratch.claims[slot.row] = box;
  const int32_t next = atomic_exchange(wins.first + slot.image * op.gt_boxes.size[1] + box, int32_t(slot.index));
  wins.of_anchors[slot.row] = make_win(op, slot.image, slot.index, read_truth(op, slot.image, box), prediction, next);
}

// A thread for each box.
__global__ void __launch_bounds__(kWarp) score_boxes(const TaskAligned op, const Scratch scratch, const Wins wins) {
  const int64_t box = block_index() * kWarp + thread_index(), image = box / op.gt_boxes.size[1];
  if (image >= scratch.images) return;
  const int64_t first_row = image * scratch.pitch;
  score_wins(op, wins.of_anchors + first_row, wins.first[box], op.scores + image * op.pred_boxes.size[1],
             [&](int32_t anchor) {
               scratch.claims[first_row + anchor] = kUnclaimed;
               atomic_add(scratch.positives + (first_row + anchor) / kChunk, -1);
             });
}

__global__ void __launch_bounds__(kChunk) write_results(const TaskAligned op, const Scratch scratch, const Wins wins) {
  const Slot slot(scratch);
  write_assignment(op, scratch, slot, scratch.claims[slot.row],
                   [&](const Box<float>&) { return wins.of_anchors[slot.row].overlap; });
}

}  // namespace

void task_aligned_assign(const Context& context, const TaskAligned& op) {
  Scratch scratch;
  Wins wins;
  Workspace::carve(context, [&](Workspace& workspace) {
    scratch = Scratch::take(workspace, op);
    wins = {workspace.take<Win>(scratch.rows()), workspace.take<int32_t>(box_blocks(op))};
  });
  store_valid_anchors(context, op, scratch);
  launch(context, match_boxes, box_blocks(op), kBoxThreads, op, scratch, wins);
  launch(context, record_wins, scratch.anchor_blocks(), kChunk, op, scratch, wins);
  launch(context, score_boxes, divide_up(box_blocks(op), kWarp), kWarp, op, scratch, wins);
  launch(context, write_results, scratch.anchor_blocks(), kChunk, op, scratch, wins);
}

}  // namespace fastdet::cuda
