// Anchors that several boxes took: each goes to the best of all its eligible boxes.
#include "cpu/load.h"
#include "cpu/simota.h"

namespace fastdet::FASTDET_ISA {
namespace {

using Order = Ranking<float>;

// Pairs of one tile's anchors and their boxes, collected until they fill some batches.
struct Rivals {
  static constexpr int kCapacity = 3 * kTile;

  int size = 0;
  int32_t anchor[kCapacity], box[kCapacity];

  // Lowers each anchor's entry in `best`, and empties the list.
  void rank(const Simota& op, const Scene& scene, Order::Rank* best) {
    float cls[kCapacity], obj[kCapacity], cost[kCapacity];
    LocalColumns<Box, float, kCapacity> truths, predictions;
    fill_last_batch(cls, size, 0.0f);
    for (int i = 0; i < size; ++i) cls[i] = element<float>(op.pred_cls, scene.image, anchor[i], scene.labels[box[i]]);
    gather(op.pred_obj, offset_of(op.pred_obj, 0, scene.image, 0), op.pred_obj.stride[2], anchor, size, obj);
    gather(Columns<Box>{scene.targets.data, scene.targets.pitch}, box, size,
           truths.view());  // a Target starts with its box
    gather(scene.predictions, anchor, size, predictions.view());
    for (int i = 0; i < size; i += kLanes) {
      const Floats iou = pair_iou(truths.view().batch(i), predictions.view().batch(i));
      pair_cost(op, load(cls + i), load(obj + i), iou).among_boxes(op).store_unaligned(cost + i);
    }
    for (int i = 0; i < size; ++i)
      best[anchor[i] % kTile] = min(best[anchor[i] % kTile], Order::pack(true, cost[i], box[i]));
    size = 0;
  }
};

// Settles the contests that a box of this tier enters, and returns the others.
template <bool Preferred>
uint32_t settle(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t tile, uint32_t contested) {
  const auto region = splat(table.hulls.tiles.at(tile));
  const auto hull = splat(scene.hulls.tiles.at(tile));
  const CandidateRule rule = op.rule;
  Order::Rank best[kTile];
  for_each_bit(contested, [&](int i) { best[i] = Order::kNone; });
  Rivals rivals;
  uint32_t entered = 0;
  const auto is_near = [&](const auto& targets) {
    return Preferred ? is_preferred(region, targets, rule)
                     : is_eligible(region, targets, iou_bound(targets.box, hull), rule);
  };
  scene.for_each_box(is_near, [&](int32_t box) {
    const auto target = splat(scene.targets.at(box));
    const uint32_t bits =
        contested & tile_bits([&](int i) {
          const auto anchors = table.anchors.batch(tile * kTile + i);
          if constexpr (Preferred) return is_preferred(anchors, target, rule);
          return is_eligible(anchors, target, pair_iou(target.box, scene.predictions.batch(tile * kTile + i)), rule);
        });
    entered |= bits;
    for_each_bit(
        bits, [&](int i) { rivals.anchor[rivals.size] = int32_t(tile * kTile + i), rivals.box[rivals.size++] = box; });
    if (rivals.size + kTile > Rivals::kCapacity) rivals.rank(op, scene, best);
  });
  rivals.rank(op, scene, best);
  for_each_bit(entered, [&](int i) { scene.claims[tile * kTile + i] = Order::index(best[i]); });
  return contested & ~entered;
}

}  // namespace

void settle_contests(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t tile, uint32_t contested) {
  if (const uint32_t borrowed = settle<true>(op, table, scene, tile, contested))
    settle<false>(op, table, scene, tile, borrowed);
}

}  // namespace fastdet::FASTDET_ISA
