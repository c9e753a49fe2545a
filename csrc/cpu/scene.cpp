#include "cpu/scene.h"

#include "cpu/load.h"

namespace fastdet::FASTDET_ISA {
namespace {

BoxHull<float> load_predictions(const Problem& op, const Scene& scene, int64_t tile) {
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

}  // namespace

Scene::Scene(Workspace& workspace, const Problem& op)
    : image(0),
      boxes(0),
      targets(Columns<Target>::take(workspace, op.gt_boxes.size[1])),
      labels(workspace.take<int32_t>(op.gt_boxes.size[1])),
      gt_index(workspace.take<int32_t>(op.gt_boxes.size[1])),
      anchors(op.pred_boxes.size[1]),
      predictions(Columns<Box>::take(workspace, anchors)),
      hulls(Hulls<BoxHull>::take(workspace, anchors)),
      usable(workspace.take<uint32_t>(hulls.group_count * kTile)),
      claims(workspace.take<int32_t>(hulls.tile_count * kTile)) {}

void list_targets(const Problem& op, int64_t image, Scene& scene) {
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

void mark_valid(const Problem& op, const Scene& scene, int64_t group) {
  for (int64_t tile = group * kTile; tile < min((group + 1) * kTile, scene.hulls.tile_count); ++tile) {
    const int64_t count = min<int64_t>(kTile, scene.anchors - tile * kTile);
    scene.usable[tile] = low_bits(count);
    if (!op.valid.data) continue;
    float flags[kTile] = {};
    load_run(op.valid, offset_of(op.valid, 0, scene.image, tile * kTile), op.valid.stride[2], count, 0.0f, flags);
    scene.usable[tile] = tile_bits([&](int i) { return load(flags + i) != Floats(0); });
  }
}

void load_group(const Problem& op, const Scene& scene, int64_t group) {
  scene.hulls.set_group(group, [&](int64_t tile) {
    return scene.usable[tile] ? load_predictions(op, scene, tile) : BoxHull<float>::empty();
  });
}

}  // namespace fastdet::FASTDET_ISA
