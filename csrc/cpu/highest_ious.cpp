#include "cpu/highest_ious.h"

namespace fastdet::FASTDET_ISA {

int32_t HighestIous::find_k(const Scene& scene, const Box<float>& box, float known_floor) {
  const auto truth = splat(box);
  const Hulls<BoxHull> hulls = scene.hulls;
  const Columns<Box> predictions = scene.predictions;
  highest_.reset(topk_, known_floor);
  const auto may_be_higher = [&](const auto& hull) { return iou_bound(truth, hull) > Floats(highest_.floor()); };

  float* const bounds = iou_bounds_;
  float highest_bound = highest_.floor();
  int64_t best_group = -1;
  hulls.for_each_group(may_be_higher, [&](int64_t group) {
    Floats lanes(0);
    for (int64_t i = group * kTile; i < (group + 1) * kTile; i += kLanes) {
      const Floats bound = iou_bound(truth, hulls.tiles.batch(i));
      bound.store_unaligned(bounds + i);
      lanes = max(lanes, bound);
    }
    const float bound = highest_lane(lanes);
    best_group = bound > highest_bound ? group : best_group, highest_bound = max(highest_bound, bound);
  });
  best_tile_ = best_group < 0 ? -1 : best_group * kTile + __builtin_ctz(tile_bits([&](int i) {
                                       return load(bounds + best_group * kTile + i) == Floats(highest_bound);
                                     }));
  if (highest_bound * topk_ < 1.9f) return 1;

  const auto scan = [&](int64_t tile) {
    if (bounds[tile] <= highest_.floor()) return;
    const Floats floor(highest_.floor());
    float ious[kTile];
    const uint32_t higher = tile_bits([&](int i) {
      const Floats iou = pair_iou(truth, predictions.batch(tile * kTile + i));
      iou.store_unaligned(ious + i);
      return iou > floor;
    });
    highest_.push(higher, ious);
  };
  if (best_tile_ >= 0) scan(best_tile_);
  hulls.for_each_group(may_be_higher, [&](int64_t group) {
    const Floats floor(highest_.floor());
    for_each_bit(tile_bits([&](int i) { return load(bounds + group * kTile + i) > floor; }), [&](int i) {
      if (group * kTile + i != best_tile_) scan(group * kTile + i);
    });
  });
  return dynamic_k(highest_.sum());
}

}  // namespace fastdet::FASTDET_ISA
