// SimOTA's second pass. Every shortcut here skips only work that cannot change the result.
#include "cpu/load.h"
#include "cpu/simota.h"

namespace fastdet::FASTDET_ISA {

// Eligible anchors on their way to being ranked.
struct BoxMatcher::Shortlist {
  static constexpr int kCapacity = 4 * kTile;

  int size = 0;
  int32_t anchor[kCapacity] = {};
  float iou[kCapacity];

  FASTDET_INLINE bool has_room_for_tile() const { return size + kTile <= kCapacity; }

  FASTDET_INLINE void add(int64_t tile, uint32_t bits) {
    int32_t* end = anchor + size;
    for_each_bit(bits, [&](int i) { *end++ = int32_t(tile * kTile + i); });
    size = int(end - anchor);
  }

  FASTDET_INLINE void measure(const Scene& scene, const Box<float>& truth) {
    LocalColumns<Box, float, kCapacity> boxes;
    gather(scene.predictions, anchor, size, boxes.view());
    for (int i = 0; i < size; i += kLanes) pair_iou(splat(truth), boxes.view().batch(i)).store_unaligned(iou + i);
  }
};

namespace {

// Bisects for a value above `low` that `count` of `values` reach, and few more; failing that, gives
// `low`. Whatever pads `values` to a whole batch must not exceed `low`.
FASTDET_INLINE float reached_by(const float* values, int size, int32_t count, float low, float high) {
  for (int step = 0; step < 6; ++step) {
    const float middle = (low + high) * 0.5f;
    int reaching = 0;
    for (int i = 0; i < size; i += kLanes) reaching += __builtin_popcount(bits_of(load(values + i) >= Floats(middle)));
    const bool enough = reaching >= count;
    low = enough ? middle : low, high = enough ? high : middle;
  }
  return low;
}

}  // namespace

BoxMatcher::BoxMatcher(Workspace& workspace, const Simota& op, const AnchorTable& table)
    : op_(&op), table_(&table), highest_(workspace, op), best_(workspace, op.topk), classes_(workspace, op) {}

void BoxMatcher::match(const Scene& scene, int32_t box) {
  scene_ = &scene;
  truth_ = scene.truth(box);
  classes_.switch_to(scene.image);
  Shortlist list;
  int64_t next_tile = list_preferred(0, list);
  // The preferred anchors give a floor that spares most tiles.
  best_.reset(highest_.find_k(scene, truth_.target.box, reached_by(list.iou, list.size, op_->topk, 0, 1)));
  rank(list, true);
  while (next_tile < table_->tiles) {
    next_tile = list_preferred(next_tile, list);
    rank(list, true);
  }
  if (best_.missing()) borrow(list);
  best_.claim(scene.claims, box);
}

// Fills the list with preferred anchors from `first_tile` on. Returns the tile to go on from.
int64_t BoxMatcher::list_preferred(int64_t first_tile, Shortlist& list) const {
  const auto target = splat(truth_.target);
  const auto test = [&, rule = op_->rule](const auto& where) { return is_preferred(where, target, rule); };
  const AnchorTable table = *table_;
  int64_t next_tile = table.tiles;
  table.hulls.for_each_tile(test, [&](int64_t tile) {
    if (tile < first_tile) return;
    if (!list.has_room_for_tile()) return void(next_tile = min(next_tile, tile));
    list.add(tile, table.anchor_bits(tile, test) & scene_->usable[tile]);
  });
  list.measure(*scene_, truth_.target.box);
  return next_tile;
}

// Fills the places that preferred anchors left, from the other eligible ones.
void BoxMatcher::borrow(Shortlist& list) {
  const Simota& op = *op_;
  const auto target = splat(truth_.target);
  const float* const least_class_costs = classes_.least_costs();
  const auto flush = [&] {
    list.measure(*scene_, truth_.target.box);
    rank(list, false);
  };
  const auto scan = [&](int64_t tile, float least_overlap_cost) {
    const Floats limit(best_.cost_limit(false));
    const float* least = least_class_costs + tile * kTile;
    uint32_t bits =
        scene_->usable[tile] & tile_bits([&](int i) { return load(least + i) + Floats(least_overlap_cost) <= limit; });
    if (!bits) return;
    bits &= tile_bits([&](int i) {
      const auto anchors = table_->anchors.batch(tile * kTile + i);
      const Floats iou = pair_iou(target.box, scene_->predictions.batch(tile * kTile + i));
      return load(least + i) + least_iou_cost(op, iou) <= limit && is_eligible(anchors, target, iou, op.rule) &&
             !is_preferred(anchors, target, op.rule);
    });
    list.add(tile, bits);
    if (list.size >= (best_.missing() ? best_.missing() : kTile) || !list.has_room_for_tile()) flush();
  };

  // Stores the least IoU costs of a batch of tiles or groups, and tells which are low enough.
  const auto screen = [&](const auto& regions, const auto& hulls, float* least) {
    const Floats bound = iou_bound(target.box, hulls), cost = least_iou_cost(op, bound);
    cost.store_unaligned(least);
    return is_eligible(regions, target, bound, op.rule) && cost <= Floats(best_.cost_limit(false));
  };

  const int64_t best_tile = highest_.best_tile();
  if (best_tile >= 0) scan(best_tile, least_iou_cost(op, 1.0f));
  const auto& regions = table_->hulls;
  const auto& hulls = scene_->hulls;
  for (int64_t first = 0; first < hulls.group_count; first += kLanes) {
    float least[kTile];
    for_each_bit(bits_of(screen(regions.groups.batch(first), hulls.groups.batch(first), least)), [&](int group) {
      const int64_t tile = (first + group) * kTile;
      const uint32_t promising = tile_bits(
          [&](int i) { return screen(regions.tiles.batch(tile + i), hulls.tiles.batch(tile + i), least + i); });
      for_each_bit(promising, [&](int i) {
        if (tile + i != best_tile) scan(tile + i, least[i]);
      });
    });
  }
  flush();
}

// Offers the list to best_ and empties it. Class sums are the dear part, so the anchors that look
// best without theirs go first, and usually rule out the rest.
void BoxMatcher::rank(Shortlist& list, bool preferred) {
  constexpr int kCapacity = Shortlist::kCapacity;
  const Simota& op = *op_;
  const int size = list.size;
  list.size = 0;
  if (!size) return;

  float cls[kCapacity], obj[kCapacity], sums[kCapacity], merit[kCapacity];
  gather(op.pred_cls, offset_of(op.pred_cls, scene_->image, 0, truth_.label), op.pred_cls.stride[1], list.anchor, size,
         cls);
  gather(op.pred_obj, offset_of(op.pred_obj, 0, scene_->image, 0), op.pred_obj.stride[2], list.anchor, size, obj);
  fill_last_batch(sums, size, kNaN);
  for (int i = 0; i < size; ++i) sums[i] = classes_.miss_sum(list.anchor[i]);

  LocalColumns<PairCost, float, kCapacity> local;
  const auto costs = local.view();
  Floats top(-kInfinity);
  for (int i = 0; i < size; i += kLanes) {
    const auto cost = pair_cost(op, load(cls + i), load(obj + i), load(list.iou + i));
    costs.set(i, cost);
    const Floats value = -cost.total(op, load(sums + i));  // NaN fails every test below
    value.store_unaligned(merit + i);
    top = select(value > top, value, top);
  }

  const auto offer = [&](float least, int32_t tie_limit, float above) {
    int32_t chosen[kCapacity], unknown[kCapacity];
    float unknown_obj[kCapacity + kLanes];
    int chosen_count = 0, unknown_count = 0;
    for (int first = 0; first < size; first += kLanes) {
      const Floats value = load(merit + first);
      const auto is_earlier = xsimd::batch_bool_cast<float>(load(list.anchor + first) < Batch<int32_t>(tie_limit));
      const auto may_enter = value > Floats(least) || (value == Floats(least) && is_earlier);
      for_each_bit(bits_of(may_enter && value < Floats(above)), [&](int lane) {
        const int i = chosen[chosen_count++] = first + lane;
        unknown[unknown_count] = list.anchor[i], unknown_obj[unknown_count] = obj[i];
        unknown_count += sums[i] < 0;
      });
    }
    Floats(0).store_unaligned(unknown_obj + unknown_count);
    classes_.fold(unknown, unknown_obj, unknown_count);
    for (int j = 0; j < chosen_count; ++j) {
      const int32_t anchor = list.anchor[chosen[j]];
      const float cost = costs.at(chosen[j]).total(op, classes_.miss_sum(anchor));
      if (cost == cost) best_.offer(preferred, cost, anchor);
    }
  };
  float cutoff = kInfinity;
  if (best_.missing() && best_.missing() < size) {
    const float best = highest_lane(top);
    cutoff = reached_by(merit, size, best_.missing(), best - 4, best);
    offer(cutoff, INT32_MAX, kInfinity);
  }
  offer(-best_.cost_limit(preferred), best_.worst_index(), cutoff);

  // An anchor that box after box looks at in vain is cheaper to rule out by its least class cost.
  if (preferred) return;
  int32_t frequent[kCapacity];
  int count = 0;
  for (int i = 0; i < size; ++i) {
    if (classes_.is_worth_folding(list.anchor[i])) obj[count] = obj[i], frequent[count++] = list.anchor[i];
  }
  classes_.fold(frequent, obj, count);
}

}  // namespace fastdet::FASTDET_ISA
