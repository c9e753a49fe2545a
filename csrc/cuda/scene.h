// What an assigner's kernels share, and the first kernel's work, a thread for each anchor.
#pragma once

#include "core/assigner.h"
#include "core/workspace.h"
#include "cuda/candidates.h"

namespace fastdet::cuda {

// A kernel over anchors takes this many a block.
constexpr int kChunk = 256;

struct Tile {
  BoxHull<float> hull;
  uint32_t usable;  // a bit an anchor: in the pool, with a finite prediction
};

// An anchor or a tile, for the bounds of core/assigner.h.
struct Place {
  AnchorHull<float> points;
  BoxHull<float> boxes;

  FASTDET_DEVICE const AnchorHull<float>& region() const { return points; }
  FASTDET_DEVICE const BoxHull<float>& hull() const { return boxes; }
};

// Filled by the first kernel. Rows of anchors are padded to whole chunks.
struct Scratch {
  int64_t images, chunks, pitch, tiles;  // the last three of one image
  Aligned<Anchor<float>>* anchors;       // [pitch]
  Aligned<AnchorHull<float>>* regions;   // [tiles]
  Aligned<Tile>* tile_table;             // [B, tiles]
  Aligned<Box<float>>* predictions;      // [B, pitch]; nowhere() unless usable
  int32_t* claims;                       // [B, pitch]
  int32_t* positives;                    // [B, chunks]

  static Scratch take(Workspace& workspace, const Problem& op) {
    const int64_t images = op.gt_boxes.size[0];
    const int64_t chunks = max<int64_t>(divide_up(op.pred_boxes.size[1], kChunk), 1);  // even no anchors have a count
    const int64_t pitch = chunks * kChunk, tiles = pitch / kTile;
    return {images,
            chunks,
            pitch,
            tiles,
            workspace.take<Aligned<Anchor<float>>>(pitch),
            workspace.take<Aligned<AnchorHull<float>>>(tiles),
            workspace.take<Aligned<Tile>>(images * tiles),
            workspace.take<Aligned<Box<float>>>(images * pitch),
            workspace.take<int32_t>(images * pitch),
            workspace.take<int32_t>(images * chunks)};
  }

  int64_t rows() const { return images * pitch; }
  int64_t anchor_blocks() const { return images * chunks; }
};

// A thread's own anchor, in a kernel over anchors.
struct Slot {
  int64_t image, index, row;  // the row is in the scratch

  FASTDET_DEVICE explicit Slot(const Scratch& scratch)
      : image(block_index() / scratch.chunks),
        index(block_index() % scratch.chunks * kChunk + thread_index()),
        row(image * scratch.pitch + index) {}
};

// Passes the image's ground truth through shared memory: `visit(truths, first, count)` for each part.
template <class Visit> FASTDET_DEVICE void for_each_part(const Problem& op, int64_t image, Visit visit) {
  auto& truths = shared<Truth[kChunk]>();
  const int64_t boxes = op.gt_boxes.size[1];
  for (int64_t first = 0; first < boxes; first += kChunk) {
    const int count = int(min<int64_t>(kChunk, boxes - first));
    if (first) sync_block();  // the last part is no longer read
    if (thread_index() < count) truths[thread_index()] = read_truth(op, image, first + thread_index());
    sync_block();  // this part is written
    visit(truths, int32_t(first), count);
  }
}

// Calls `visit(target, box)`, in order, for the boxes that are `near(target)` this warp's tile. It may
// stop once no lane's visit has returned true.
template <class Near, class Visit>
FASTDET_DEVICE void for_each_near_box(const Problem& op, int64_t image, Near near, Visit visit) {
  bool wants_more = true;
  for_each_part(op, image, [&](const Truth* truths, int32_t first_box, int count) {
    for (int first = 0; first < count && ballot(wants_more); first += kWarp) {
      const int own = first + lane_index();
      for (uint32_t bits = ballot(own < count && near(truths[own].target)); bits; bits &= bits - 1)
        wants_more = visit(truths[first + lowest_bit(bits)].target, first_box + first + lowest_bit(bits));
    }
  });
}

// Fills the scratch. `is_in_pool(region)` gets the hull of the anchor's tile.
template <class IsInPool>
FASTDET_DEVICE void store_anchor(const Problem& op, const Scratch& scratch, const Slot& slot,
                                 const Anchor<float>& anchor, IsInPool is_in_pool) {
  const Box<float> stored =
      slot.index < op.pred_boxes.size[1] ? read_box<float>(op.pred_boxes, slot.image, slot.index) : nowhere<float>();
  const AnchorHull<float> region = merge_lanes(hull_of(anchor));
  const bool in_pool = is_in_pool(region);
  const Box<float> corners = to_corners(stored, op.format);
  const bool usable = in_pool && is_finite(corners);
  const Box<float> prediction = usable ? corners : nowhere<float>();
  const Tile tile{merge_lanes(hull_of(prediction)), ballot(usable)};
  scratch.predictions[slot.row] = {prediction};
  scratch.claims[slot.row] = kUnclaimed;
  if (lane_index() == 0) scratch.tile_table[slot.row / kTile] = {tile};
  if (thread_index() == 0) scratch.positives[block_index()] = 0;
  if (slot.image == 0) scratch.anchors[slot.index] = {anchor};
  if (slot.image == 0 && lane_index() == 0) scratch.regions[slot.index / kTile] = {region};
}

// The same where the pool is the anchors for which `test(where, target)` holds with any box.
template <class Test>
FASTDET_DEVICE void store_pooled_anchor(const Problem& op, const Scratch& scratch, const Slot& slot,
                                        float center_radius, Test test) {
  const Anchor<float> anchor = read_anchor(op.anchors, slot.index, center_radius);
  store_anchor(op, scratch, slot, anchor, [&](const AnchorHull<float>& region) {
    bool in_pool = false;
    for_each_near_box(
        op, slot.image, [&](const Target<float>& target) { return test(region, target); },
        [&](const Target<float>& target, int32_t) { return !(in_pool |= test(anchor, target)); });
    return in_pool;
  });
}

// The first kernel of an assigner whose pool is every valid anchor.
void store_valid_anchors(const Context& context, const Problem& op, const Scratch& scratch);

}  // namespace fastdet::cuda
