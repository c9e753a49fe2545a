// Assignment by IoU thresholds, in three launches.
#include "core/max_iou.h"
#include "cuda/search.h"

namespace fastdet::cuda {
namespace {

__global__ void __launch_bounds__(kBoxThreads)
    find_favourites(const MaxIou op, const Scratch scratch, Favourite* favourites) {
  const BoxSearch search = own_box(op, scratch);
  if (!takes_part(search.truth.target)) return;
  const auto scan = [&](WarpBest<float>& best) {
    search.offer_anchors(op, best, 0, op.pred_boxes.size[1],
                         [&](bool, int32_t anchor) { return -search.iou_of(anchor); });
  };
  select_best<float>(1, scan, [&](const BoxSearch::Rank* ranks, int size) {
    if (thread_index() == 0) favourites[block_index()] = favourite_of(op, size ? ranks[0] : Ranking<float>::kNone);
  });
}

__global__ void __launch_bounds__(kChunk, 4)
    write_results(const MaxIou op, const Scratch scratch, const Favourite* favourites) {
  const Slot slot(scratch);
  const Tile tile = scratch.tile_table[slot.row / kTile].value;
  const Box<float> own = scratch.predictions[slot.row].value;
  float highest = 0;
  int32_t best_box = -1, claimant = -1;
  for_each_near_box(
      op, slot.image, [&](const Target<float>& target) { return overlaps(target.box, tile.hull.box); },
      [&](const Target<float>& target, int32_t box) {
        const float iou = pair_iou(target.box, own);
        const Favourite favourite = favourites[slot.image * op.gt_boxes.size[1] + box];
        if (iou > highest) highest = iou, best_box = box;
        if (iou == favourite.iou && (op.all_ties || slot.index == favourite.anchor)) claimant = box;
        return true;
      });
  if (slot.index >= op.pred_boxes.size[1]) return;
  const int64_t row = slot.image * op.pred_boxes.size[1] + slot.index;
  const int32_t box = claimant >= 0 ? claimant : is_positive(op, highest) ? best_box : -1;
  write_match(op.matches, row, box, highest);
  op.labels[row] = box >= 0 ? int64_t(read_label(op, slot.image, box)) : -1;
  op.ignored[row] = box < 0 && !(tile.usable >> lane_index() & 1 && is_negative(op, highest));
}

}  // namespace

void max_iou_assign(const Context& context, const MaxIou& op) {
  Scratch scratch;
  Favourite* favourites;
  Workspace::carve(context, [&](Workspace& workspace) {
    scratch = Scratch::take(workspace, op);
    favourites = workspace.take<Favourite>(box_blocks(op));
  });
  store_valid_anchors(context, op, scratch);
  launch(context, find_favourites, box_blocks(op), kBoxThreads, op, scratch, favourites);
  launch(context, write_results, scratch.anchor_blocks(), kChunk, op, scratch, favourites);
}

}  // namespace fastdet::cuda
