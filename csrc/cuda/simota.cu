// SimOTA in three launches: the pool and its hulls; each box's claims (simota_box.cu); the results.
#include "core/workspace.h"
#include "cuda/candidates.h"
#include "cuda/simota.h"

namespace fastdet::cuda {
namespace {

// Passes the image's ground truth through shared memory: `visit(truths, first, count)` for each part.
template <class Visit> FASTDET_DEVICE void for_each_part(const Simota& op, int64_t image, Visit visit) {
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

__global__ void __launch_bounds__(kChunk) prepare(const Simota op, const Scratch scratch) {
  const int64_t image = block_index() / scratch.chunks,
                index = block_index() % scratch.chunks * kChunk + thread_index();
  const int64_t row = image * scratch.pitch + index;
  const Box<float> stored =
      index < op.pred_boxes.size[1] ? read_box<float>(op.pred_boxes, image, index) : nowhere<float>();
  const float obj = index < op.pred_boxes.size[1] ? read_objectness(op, image, index) : 0;
  const Anchor<float> anchor = read_anchor(op.anchors, index, op.center_radius);
  const AnchorHull<float> region = merge_lanes(hull_of(anchor));

  bool in_pool = false;
  for_each_part(op, image, [&](const Truth* truths, int32_t, int count) {
    for (int first = 0; first < count && ballot(!in_pool); first += kWarp) {
      const int own = first + lane_index();
      for (uint32_t near = ballot(own < count && is_candidate(region, truths[own].target, op.rule)); near;
           near &= near - 1) {
        in_pool |= is_candidate(anchor, truths[first + lowest_bit(near)].target, op.rule);
      }
    }
  });

  const Box<float> corners = to_corners(stored, op.format);
  const bool usable = in_pool && is_finite(corners);
  const Box<float> prediction = usable ? corners : nowhere<float>();
  const Tile tile{merge_lanes(hull_of(prediction)), ballot(usable)};
  scratch.predictions[row] = {prediction};
  scratch.miss_sums[row] = kUnknownSum, scratch.claims[row] = kUnclaimed;
  scratch.least_class_costs[row] = least_class_cost(op, obj);
  if (lane_index() == 0) scratch.tile_table[row / kTile] = {tile};
  if (thread_index() == 0) scratch.positives[block_index()] = 0;
  if (image == 0) scratch.anchors[index] = {anchor};
  if (image == 0 && lane_index() == 0) scratch.regions[index / kTile] = {region};
}

// The whole block calls this. A thread whose anchor is `contested` gets the best of its eligible boxes.
FASTDET_DEVICE int32_t settle_contests(const Simota& op, const Scratch& scratch, int64_t image, int64_t index,
                                       bool contested) {
  using Order = Ranking<float>;
  const Anchor<float> anchor = scratch.anchors[index].value;
  const Box<float> prediction = scratch.predictions[image * scratch.pitch + index].value;
  const float obj = contested ? read_objectness(op, image, index) : 0;
  Order::Rank best = Order::kNone;
  bool is_any_preferred = false;
  for_each_part(op, image, [&](const Truth* truths, int32_t first, int count) {
    if (!contested) return;
    // A box that prefers the anchor beats every other, whose costs then need not be read.
    for (int i = 0; i < count && !is_any_preferred; ++i)
      is_any_preferred = is_preferred(anchor, truths[i].target, op.rule);
    for (int i = 0; i < count; ++i) {
      const Target<float>& target = truths[i].target;
      if (is_any_preferred && !is_preferred(anchor, target, op.rule)) continue;
      const float iou = pair_iou(target.box, prediction);
      if (!is_eligible(anchor, target, iou, op.rule)) continue;
      const float cls = element<float>(op.pred_cls, image, index, truths[i].label);
      best = min(best, Order::pack(is_any_preferred, pair_cost(op, cls, obj, iou).among_boxes(op), first + i));
    }
  });
  return Order::index(best);
}

// Lists the positives in anchor order: the second kernel has counted those of each chunk.
FASTDET_DEVICE void list_positives(const Simota& op, const Scratch& scratch, int64_t image, int64_t index,
                                   bool positive) {
  struct Counts {
    int32_t before, total;
  };
  const int64_t chunk = index / kChunk;
  Counts counts{};
  for (int64_t i = lane_index(); i < scratch.chunks; i += kWarp) {
    const int32_t count = scratch.positives[image * scratch.chunks + i];
    counts.before += i < chunk ? count : 0, counts.total += count;
  }
  counts = reduce(counts, [](Counts a, Counts b) { return Counts{a.before + b.before, a.total + b.total}; });

  auto& in_warp = shared<int32_t[kChunk / kWarp]>();
  const uint32_t bits = ballot(positive);
  if (lane_index() == 0) in_warp[warp_index()] = count_bits(bits);
  sync_block();  // every warp has counted
  int64_t* list = op.positive_index + image * op.positive_slots;
  if (positive) {
    for (int warp = 0; warp < warp_index(); ++warp) counts.before += in_warp[warp];
    list[counts.before + bits_before_lane(bits)] = index;
  }
  if (index >= counts.total && index < op.positive_slots) list[index] = -1;
  if (index == 0) op.num_positives[image] = counts.total;
}

__global__ void __launch_bounds__(kChunk) write_results(const Simota op, const Scratch scratch) {
  const int64_t image = block_index() / scratch.chunks,
                index = block_index() % scratch.chunks * kChunk + thread_index();
  const int64_t anchors = op.pred_boxes.size[1], row = image * anchors + index;
  int32_t box = scratch.claims[image * scratch.pitch + index];
  list_positives(op, scratch, image, index, box != kUnclaimed);
  if (sync_block_any(box == kContested)) {
    const int32_t winner = settle_contests(op, scratch, image, index, box == kContested);
    if (box == kContested) box = winner;
  }
  if (index >= anchors) return;

  Box<float> stored{};
  float iou = 0;
  if (box >= 0) {
    stored = read_box<float>(op.gt_boxes, image, box);
    iou = pair_iou(to_corners(stored, op.format), scratch.predictions[image * scratch.pitch + index].value);
  }
  write_match(op.matches, row, box, iou);
  op.labels[row] = box >= 0 ? int64_t(read_label(op, image, box)) : -1;
  reinterpret_cast<Aligned<Box<float>>*>(op.boxes)[row] = {stored};
}

}  // namespace

void simota_assign(const Context& context, const Simota& op) {
  const int64_t images = op.pred_boxes.size[0];
  if (!images) return;
  Scratch scratch;
  scratch.chunks = max<int64_t>(divide_up(op.pred_boxes.size[1], kChunk), 1);  // even no anchors have a count
  scratch.pitch = scratch.chunks * kChunk, scratch.tiles = scratch.pitch / kTile;
  Workspace::carve(context, [&](Workspace& workspace) {
    scratch.anchors = workspace.take<Aligned<Anchor<float>>>(scratch.pitch);
    scratch.regions = workspace.take<Aligned<AnchorHull<float>>>(scratch.tiles);
    scratch.tile_table = workspace.take<Aligned<Tile>>(images * scratch.tiles);
    scratch.predictions = workspace.take<Aligned<Box<float>>>(images * scratch.pitch);
    scratch.miss_sums = workspace.take<float>(images * scratch.pitch);
    scratch.least_class_costs = workspace.take<float>(images * scratch.pitch);
    scratch.claims = workspace.take<int32_t>(images * scratch.pitch);
    scratch.positives = workspace.take<int32_t>(images * scratch.chunks);
  });
  launch(context, prepare, images * scratch.chunks, kChunk, op, scratch);
  claim_anchors(context, op, scratch);
  launch(context, write_results, images * scratch.chunks, kChunk, op, scratch);
}

}  // namespace fastdet::cuda
