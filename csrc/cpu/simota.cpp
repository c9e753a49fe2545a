// SimOTA in three passes: the pool and its hulls; each box's claims (simota_box.cpp); contests and results.
#include "cpu/simota.h"

#include "cpu/load.h"
#include "cpu/runtime.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int64_t kTilesPerTask = 16, kBoxesPerTask = 4;

Scene take_scene(Workspace& workspace, int64_t boxes, const AnchorTable& table) {
  Scene scene{};
  scene.targets = Columns<Target>::take(workspace, boxes);
  scene.labels = workspace.take<int32_t>(boxes);
  scene.gt_index = workspace.take<int32_t>(boxes);
  scene.usable = workspace.take<uint32_t>(table.hulls.group_count * kTile);
  scene.predictions = Columns<Box>::take(workspace, table.count);
  scene.hulls = Hulls<BoxHull>::take(workspace, table.count);
  scene.claims = workspace.take<int32_t>(table.tiles * kTile);
  return scene;
}

void list_targets(const Simota& op, int64_t image, Scene& scene) {
  scene.image = image, scene.boxes = 0;
  for (int32_t index = 0; index < op.gt_boxes.size[1]; ++index) {
    const Truth truth = read_truth(op, image, index);
    if (!takes_part(truth.target)) continue;
    scene.targets.set(scene.boxes, truth.target);
    scene.labels[scene.boxes] = truth.label;
    scene.gt_index[scene.boxes++] = index;
  }
  for (int64_t i = scene.boxes; i < round_up(scene.boxes, kTile); ++i) scene.targets.set(i, no_target());
}

// ---- First pass

// Leaves the pool in scene.usable.
template <CandidateRule Rule> void mark_pool(const AnchorTable& table, const Scene& scene, int64_t group) {
  const auto region = splat(table.hulls.groups.at(group));
  uint32_t pool[kTile] = {}, open = ~0u;  // the tiles with anchors still to gain
  for (int32_t first = 0; first < scene.boxes; first += kTile) {
    for_each_bit(tile_bits([&](int i) { return is_candidate(region, scene.targets.batch(first + i), Rule); }),
                 [&](int box) {
                   const auto target = splat(scene.targets.at(first + box));
                   const auto test = [&](const auto& where) { return is_candidate(where, target, Rule); };
                   for_each_bit(open & table.hulls.tile_bits_in(group, test), [&](int i) {
                     pool[i] |= table.anchor_bits(group * kTile + i, test);
                     open &= ~(uint32_t(pool[i] == ~0u) << i);
                   });
                 });
  }
  memcpy(scene.usable + group * kTile, pool, sizeof pool);
}

BoxHull<float> load_predictions(const Simota& op, const Scene& scene, int64_t tile) {
  const Columns<Box> predictions{scene.predictions.data + tile * kTile, scene.predictions.pitch};
  const int count = int(min<int64_t>(kTile, op.pred_boxes.size[1] - tile * kTile));
  for (int i = count / kLanes * kLanes; i < kTile; i += kLanes) predictions.set(i, nowhere<Floats>());
  load_boxes(op.pred_boxes, scene.image, tile * kTile, count, predictions);
  const uint32_t pool = scene.usable[tile];
  const BoxFormat format = op.format;
  auto lanes = BoxHull<Floats>::empty();
  scene.usable[tile] = tile_bits([&](int i) {
    const Box<Floats> corners = to_corners(predictions.batch(i), format);
    const auto usable = mask_of(pool >> i) && is_finite(corners);
    const Box<Floats> box = select_box(usable, corners, nowhere<Floats>());
    predictions.set(i, box);
    lanes = merge(lanes, hull_of(box));
    return usable;
  });
  return merge_lanes(lanes);
}

void prepare_group(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t group) {
  (op.rule == CandidateRule::Center ? mark_pool<CandidateRule::Center>
                                    : mark_pool<CandidateRule::BoxOrCenter>)(table, scene, group);
  scene.hulls.set_group(group, [&](int64_t tile) {
    return scene.usable[tile] ? load_predictions(op, scene, tile) : BoxHull<float>::empty();
  });
}

// ---- Third pass

template <class Visit> FASTDET_INLINE void for_each_positive(const Scene& scene, int64_t tile, Visit visit) {
  if (!scene.usable[tile]) return;
  for_each_bit(~claim_bits(scene.claims + tile * kTile, kUnclaimed), [&](int i) { visit(tile * kTile + i); });
}

void write_results(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t begin, int64_t end) {
  const int64_t first_row = scene.image * table.count;
  write_background(op.matches, first_row + begin, end - begin);
  fill_minus_one(op.labels + first_row + begin, end - begin);
  memset(op.boxes + 4 * (first_row + begin), 0, 4 * sizeof(float) * (end - begin));
  for (int64_t tile = begin / kTile; tile * kTile < end; ++tile) {
    for_each_positive(scene, tile, [&](int64_t anchor) {
      if (scene.claims[anchor] == kContested)
        settle_contests(op, table, scene, tile, claim_bits(scene.claims + tile * kTile, kContested));
      const int32_t box = scene.claims[anchor];
      write_match(op.matches, first_row + anchor, scene.gt_index[box],
                  pair_iou(scene.targets.at(box).box, scene.predictions.at(anchor)));
      op.labels[first_row + anchor] = scene.labels[box];
      write_box(op.boxes + 4 * (first_row + anchor), read_box<float>(op.gt_boxes, scene.image, scene.gt_index[box]));
    });
  }
}

void list_positives(const Simota& op, const AnchorTable& table, const Scene& scene) {
  int64_t* list = op.positive_index + scene.image * op.positive_slots;
  int64_t count = 0;
  for (int64_t tile = 0; tile < table.tiles; ++tile)
    for_each_positive(scene, tile, [&](int64_t anchor) { list[count++] = anchor; });
  fill_minus_one(list + count, op.positive_slots - count);
  op.num_positives[scene.image] = count;
}

// ---- The batch

void assign_image(const Simota& op, const AnchorTable& table, int64_t image, Scene scene, BoxMatcher* matchers,
                  int threads) {
  list_targets(op, image, scene);
  clear_claims(scene.claims, table.tiles * kTile);
  parallel_for(threads, table.hulls.group_count, [&](int64_t group, int) { prepare_group(op, table, scene, group); });
  parallel_ranges(threads, scene.boxes, kBoxesPerTask, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t box = begin; box < end; ++box) matchers[worker].match(scene, int32_t(box));
  });
  parallel_ranges(threads, table.count, threads > 1 ? kTilesPerTask * kTile : table.count,
                  [&](int64_t begin, int64_t end, int) { write_results(op, table, scene, begin, end); });
  list_positives(op, table, scene);
}

// An image's work in boxes, which also checks its labels. The passes over anchors count as several.
int64_t workload(const Simota& op, int64_t image) {
  int64_t boxes = 16;
  for (int64_t index = 0; index < op.gt_boxes.size[1]; ++index) {
    const double label = read_label(op, image, index);
    if (is_bad_label(label, op.pred_cls.size[2])) refuse_label(label, image, index, op.pred_cls.size[2]);
    boxes += label >= 0;
  }
  return boxes;
}

}  // namespace

void simota_assign(const Context& context, const Simota& op) {
  const int64_t images = op.pred_cls.size[0], anchors = op.pred_cls.size[1];
  int64_t total = 0;
  for (int64_t image = 0; image < images; ++image) total += workload(op, image);
  if (!images) return;
  if (!anchors) return void(memset(op.num_positives, 0, images * sizeof(int64_t)));

  // A thread that takes whole images keeps them in its own cache. Only an image that would hold up
  // the others is split between threads.
  constexpr int64_t kBoxesPerThread = 48;
  const int threads = int(min<int64_t>(min(context.threads, kMostThreads), divide_up(total, kBoxesPerThread)));
  const int side_by_side = int(min<int64_t>(threads, images));
  const auto threads_for = [&](int64_t image) {
    const int64_t boxes = threads > 1 ? workload(op, image) : 0;
    return boxes * threads > total && boxes > 2 * kBoxesPerThread ? threads : 1;
  };

  AnchorTable table;
  Scene scenes[kMostThreads];
  BoxMatcher matchers[kMostThreads];
  Workspace::carve(context, [&](Workspace& workspace) {
    table = AnchorTable::take(workspace, anchors);
    for (int i = 0; i < side_by_side; ++i) scenes[i] = take_scene(workspace, op.gt_boxes.size[1], table);
    for (int i = 0; i < threads; ++i) matchers[i] = BoxMatcher(workspace, op, table);
  });
  table.fill(op.anchors, op.center_radius);
  for (int64_t image = 0; image < images; ++image) {
    if (threads_for(image) > 1) assign_image(op, table, image, scenes[0], matchers, threads);
  }
  parallel_for(side_by_side, images, [&](int64_t image, int worker) {
    if (threads_for(image) == 1) assign_image(op, table, image, scenes[worker], matchers + worker, 1);
  });
}

}  // namespace fastdet::FASTDET_ISA
