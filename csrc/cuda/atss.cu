// ATSS in three launches.
#include "core/atss.h"
#include "cuda/results.h"
#include "cuda/search.h"

namespace fastdet::cuda {
namespace {

__global__ void __launch_bounds__(kBoxThreads, 4)
    match_boxes(const Atss op, const Scratch scratch, Picks* all_picks, Pick* lists) {
  const BoxSearch search = own_box(op, scratch);
  const Target<float>& target = search.truth.target;
  if (!takes_part(target)) return;
  Pick* const list = lists + block_index() * most_picks(op);
  int32_t count = 0;
  for (int level = 0; level < op.levels.count; ++level) {
    const int32_t begin = op.levels.start[level], end = op.levels.start[level + 1];
    const auto scan = [&](WarpBest<float>& best) {
      search.offer_anchors(op, best, begin, end, [&](bool, int32_t anchor) {
        return distance(hull_of(scratch.anchors[anchor].value), target);
      });
    };
    select_best<float>(op.topk, scan, [&](const BoxSearch::Rank* ranks, int size) {
      if (thread_index() < size) {
        const int32_t anchor = Ranking<float>::index(ranks[thread_index()]);
        list[count + thread_index()] = {anchor, search.iou_of(anchor)};
      }
      count += size;
    });
  }
  sync_block();  // the list is written
  if (warp_index() > 0) return;
  const Picks picks = with_threshold(list, count);
  if (lane_index() == 0) all_picks[block_index()] = picks;
  for (int32_t i = lane_index(); i < count; i += kWarp) {
    if (picks.takes(list[i], target.box, scratch.anchors[list[i].anchor].value)) search.claim_anchor(list[i].anchor);
  }
}

__global__ void __launch_bounds__(kChunk, 3)
    write_results(const Atss op, const Scratch scratch, const Picks* all_picks) {
  const Slot slot(scratch);
  const auto least = [&](const Target<float>& target, const Place& place) {
    return least_contest_cost(op, target, place);
  };
  const auto cost = [&](const Truth&, int32_t box) {
    return all_picks[slot.image * op.gt_boxes.size[1] + box].contest_cost(int32_t(slot.index));
  };
  write_assignment(op, scratch, slot, settled_claim(op, scratch, slot, least, cost));
}

}  // namespace

void atss_assign(const Context& context, const Atss& op) {
  Scratch scratch;
  Picks* picks;
  Pick* lists;
  Workspace::carve(context, [&](Workspace& workspace) {
    scratch = Scratch::take(workspace, op);
    picks = workspace.take<Picks>(box_blocks(op));
    lists = workspace.take<Pick>(box_blocks(op) * most_picks(op));
  });
  store_valid_anchors(context, op, scratch);
  launch(context, match_boxes, box_blocks(op), kBoxThreads, op, scratch, picks, lists);
  launch(context, write_results, scratch.anchor_blocks(), kChunk, op, scratch, picks);
}

}  // namespace fastdet::cuda
