// The three passes of every assigner: the pool and its hulls; each box's claims; contests and results.
#pragma once

#include "cpu/runtime.h"
#include "cpu/scene.h"

namespace fastdet::FASTDET_ISA {

// Calls `task(begin, end)` over the scene's anchors, in whole tiles.
template <class Task> static void for_anchor_ranges(const Scene& scene, int threads, Task task) {
  parallel_ranges(threads, scene.anchors, threads > 1 ? 16 * kTile : max<int64_t>(scene.anchors, 1),
                  [&](int64_t begin, int64_t end, int) { task(begin, end); });
}

// `settle(anchor)` puts a box in place of an anchor's contested claim.
template <class Op, class Settle>
static void write_assignment(const Op& op, const Scene& scene, int threads, Settle settle) {
  const int64_t first_row = scene.image * scene.anchors;
  for_anchor_ranges(scene, threads, [&](int64_t begin, int64_t end) {
    write_background(op.matches, first_row + begin, end - begin);
    fill_minus_one(op.labels + first_row + begin, end - begin);
    memset(op.boxes + 4 * (first_row + begin), 0, 4 * sizeof(float) * (end - begin));
    for (int64_t tile = begin / kTile; tile * kTile < end; ++tile) {
      scene.for_each_positive(tile, [&](int64_t anchor) {
        if (scene.claims[anchor] == kContested) settle(anchor);
        const int32_t box = scene.claims[anchor];
        write_match(op.matches, first_row + anchor, scene.gt_index[box],
                    pair_iou(scene.targets.at(box).box, scene.predictions.at(anchor)));
        op.labels[first_row + anchor] = scene.labels[box];
        write_box(op.boxes + 4 * (first_row + anchor), read_box<float>(op.gt_boxes, scene.image, scene.gt_index[box]));
      });
    }
  });

  int64_t* list = op.positive_index + scene.image * op.positive_slots;
  int64_t count = 0;
  for (int64_t tile = 0; tile < scene.hulls.tile_count; ++tile)
    scene.for_each_positive(tile, [&](int64_t anchor) { list[count++] = anchor; });
  fill_minus_one(list + count, op.positive_slots - count);
  op.num_positives[scene.image] = count;
}

// An image's work in boxes, which also checks its labels. The passes over anchors count as several.
FASTDET_INLINE int64_t workload(const Problem& op, int64_t image) {
  int64_t boxes = 16 + op.pred_boxes.size[1] / 4096;
  for (int64_t index = 0; index < op.gt_boxes.size[1]; ++index) {
    const double label = read_label(op, image, index);
    if (is_bad_label(label, op.classes)) refuse_label(op, image, index);
    boxes += label >= 0;
  }
  return boxes;
}

// An Assigner has
//   Image                                 a Scene, or one with more to it; made of (workspace, op)
//   Matcher                               one a thread, made of (workspace, op, table), with match(image, box)
//   read_anchors(op, table)               once for the batch
//   mark(op, table, image, group)         marks the pool
//   finish(op, table, image, threads)     the third pass
template <class Assigner, class Op> static void assign_batch(const Context& context, const Op& op) {
  using Image = typename Assigner::Image;
  using Matcher = typename Assigner::Matcher;
  const int64_t images = op.gt_boxes.size[0];
  int64_t total = 0;
  for (int64_t image = 0; image < images; ++image) total += workload(op, image);
  if (!images) return;

  // A thread that takes whole images keeps them in its own cache. Only an image that would hold up
  // the others is split between threads.
  constexpr int64_t kBoxesPerThread = 48, kBoxesPerTask = 4;
  const int threads = int(min<int64_t>(min(context.threads, kMostThreads), divide_up(total, kBoxesPerThread)));
  const int side_by_side = int(min<int64_t>(threads, images));
  const auto threads_for = [&](int64_t image) {
    const int64_t boxes = threads > 1 ? workload(op, image) : 0;
    return boxes * threads > total && boxes > 2 * kBoxesPerThread ? threads : 1;
  };

  AnchorTable table;
  Image scenes[kMostThreads];
  Matcher matchers[kMostThreads];
  Workspace::carve(context, [&](Workspace& workspace) {
    table = AnchorTable::take(workspace, op.pred_boxes.size[1]);
    for (int i = 0; i < side_by_side; ++i) scenes[i] = Image(workspace, op);
    for (int i = 0; i < threads; ++i) matchers[i] = Matcher(workspace, op, table);
  });
  if (table.count) Assigner::read_anchors(op, table);

  const auto assign_image = [&](int64_t image, Image scene, Matcher* own_matchers, int own_threads) {
    list_targets(op, image, scene);
    clear_claims(scene.claims, table.tiles * kTile);
    parallel_for(own_threads, table.hulls.group_count, [&](int64_t group, int) {
      Assigner::mark(op, table, scene, group);
      load_group(op, scene, group);
    });
    parallel_ranges(own_threads, table.count ? scene.boxes : 0, kBoxesPerTask,
                    [&](int64_t begin, int64_t end, int worker) {
                      for (int64_t box = begin; box < end; ++box) own_matchers[worker].match(scene, int32_t(box));
                    });
    Assigner::finish(op, table, scene, own_threads);
  };
  for (int64_t image = 0; image < images; ++image) {
    if (threads_for(image) > 1) assign_image(image, scenes[0], matchers, threads);
  }
  parallel_for(side_by_side, images, [&](int64_t image, int worker) {
    if (threads_for(image) == 1) assign_image(image, scenes[worker], matchers + worker, 1);
  });
}

}  // namespace fastdet::FASTDET_ISA
