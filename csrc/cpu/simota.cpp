// SimOTA in three passes: the pool and its hulls; each box's claims (simota_box.cpp); the results.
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
  scene.usable = workspace.take<uint32_t>(table.tiles);
  scene.predictions = Columns<Box>::take(workspace, table.count);
  scene.hulls = Columns<PredictionHull>::take(workspace, table.tiles);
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

template <CandidateRule Rule> uint32_t pool_bits(const AnchorTable& table, const Scene& scene, int64_t tile) {
  const auto hull = splat(table.hulls.at(tile));
  uint32_t pool = 0;
  for (int32_t first = 0; first < scene.boxes; first += kTile) {
    uint32_t near = tile_bits([&](int i) { return is_candidate(hull, scene.targets.batch(first + i), Rule); });
    for (; near; near &= near - 1) {
      const auto target = splat(scene.targets.at(first + __builtin_ctz(near)));
      pool |= table.anchor_bits(tile, [&](const auto& anchors) { return is_candidate(anchors, target, Rule); });
      if (pool == ~0u) return pool;
    }
  }
  return pool;
}

void prepare_tile(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t tile) {
  const int64_t first = tile * kTile;
  const uint32_t pool = op.rule == CandidateRule::Center ? pool_bits<CandidateRule::Center>(table, scene, tile)
                                                         : pool_bits<CandidateRule::BoxOrCenter>(table, scene, tile);
  scene.usable[tile] = 0;
  if (!pool) return scene.hulls.set(tile, hull_of(nowhere<float>()));

  const Columns<Box> predictions{scene.predictions.data + first, scene.predictions.pitch};
  const int count = int(min<int64_t>(kTile, table.count - first));
  for (int i = count / kLanes * kLanes; i < kTile; i += kLanes) predictions.set(i, nowhere<Floats>());
  load_boxes(op.pred_boxes, scene.image, first, count, predictions);
  auto lanes = hull_of(nowhere<Floats>());
  scene.usable[tile] = tile_bits([&](int i) {
    const Box<Floats> corners = to_corners(predictions.batch(i), op.format);
    const auto usable = mask_of(pool >> i) && is_finite(corners);
    const Box<Floats> box = select_box(usable, corners, nowhere<Floats>());
    predictions.set(i, box);
    lanes = merge(lanes, hull_of(box));
    return usable;
  });
  scene.hulls.set(
      tile, PredictionHull<float>{hull_of_lanes(lanes.box), reduce_min(lanes.min_area), reduce_max(lanes.max_area)});
}

// ---- Third pass

// The best of the anchor's eligible boxes, among those that prefer it or among the others.
template <bool Preferred>
Ranking<float>::Rank best_box(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t anchor) {
  const auto point = splat(table.anchors.at(anchor));
  const auto prediction = splat(scene.predictions.at(anchor));
  const Floats obj(read_objectness(op, scene.image, anchor));
  auto best = Ranking<float>::kNone;
  int32_t rivals[2 * kTile], labels[2 * kTile];
  int count = 0;
  for (int32_t first = 0; first < scene.boxes; first += kTile) {
    const uint32_t eligible = tile_bits([&](int i) {
      const auto targets = scene.targets.batch(first + i);
      if constexpr (Preferred) return is_preferred(point, targets, op.rule);
      return is_eligible(point, targets, pair_iou(targets.box, prediction), op.rule);
    });
    for_each_bit(eligible, [&](int i) { labels[count] = scene.labels[first + i], rivals[count++] = first + i; });
    if (count < kTile && first + kTile < scene.boxes) continue;

    float cls[2 * kTile], cost[2 * kTile];
    LocalColumns<Box, float, 2 * kTile> boxes;
    gather(op.pred_cls, offset_of(op.pred_cls, scene.image, anchor, 0), op.pred_cls.stride[2], labels, count, cls);
    gather(Columns<Box>{scene.targets.data, scene.targets.pitch}, rivals, count, boxes.view());
    for (int i = 0; i < count; i += kLanes) {
      pair_cost(op, load(cls + i), obj, pair_iou(boxes.view().batch(i), prediction))
          .among_boxes(op)
          .store_unaligned(cost + i);
    }
    for (int i = 0; i < count; ++i) best = min(best, Ranking<float>::pack(Preferred, cost[i], rivals[i]));
    count = 0;
  }
  return best;
}

int32_t settle_contest(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t anchor) {
  const auto preferred = best_box<true>(op, table, scene, anchor);
  return Ranking<float>::index(preferred != Ranking<float>::kNone ? preferred
                                                                  : best_box<false>(op, table, scene, anchor));
}

void write_results(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t begin, int64_t end) {
  const int64_t first_row = scene.image * table.count;
  write_background(op.matches, first_row + begin, end - begin);
  fill_minus_one(op.labels + first_row + begin, end - begin);
  memset(op.boxes + 4 * (first_row + begin), 0, 4 * sizeof(float) * (end - begin));
  for_each_claimed(scene.claims, begin, end, [&](int64_t anchor) {
    const int32_t box =
        scene.claims[anchor] == kContested ? settle_contest(op, table, scene, anchor) : scene.claims[anchor];
    write_match(op.matches, first_row + anchor, scene.gt_index[box],
                pair_iou(scene.targets.at(box).box, scene.predictions.at(anchor)));
    op.labels[first_row + anchor] = scene.labels[box];
    write_box(op.boxes + 4 * (first_row + anchor), read_box<float>(op.gt_boxes, scene.image, scene.gt_index[box]));
  });
}

void list_positives(const Simota& op, const AnchorTable& table, const Scene& scene) {
  int64_t* list = op.positive_index + scene.image * op.positive_slots;
  int64_t count = 0;
  for_each_claimed(scene.claims, 0, table.count, [&](int64_t anchor) { list[count++] = anchor; });
  fill_minus_one(list + count, op.positive_slots - count);
  op.num_positives[scene.image] = count;
}

// ---- The batch

void assign_image(const Simota& op, const AnchorTable& table, int64_t image, Scene scene, BoxMatcher* matchers,
                  int threads) {
  list_targets(op, image, scene);
  clear_claims(scene.claims, table.tiles * kTile);
  for (int64_t tile = table.tiles; tile < scene.hulls.pitch; ++tile) scene.hulls.set(tile, hull_of(nowhere<float>()));
  parallel_ranges(threads, table.tiles, kTilesPerTask, [&](int64_t begin, int64_t end, int) {
    for (int64_t tile = begin; tile < end; ++tile) prepare_tile(op, table, scene, tile);
  });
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
