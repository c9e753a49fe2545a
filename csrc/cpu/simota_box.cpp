// SimOTA's second pass. Every shortcut here skips only work that cannot change the result.
#include "cpu/load.h"
#include "cpu/simota.h"

namespace fastdet::FASTDET_ISA {

// Eligible anchors on their way to being ranked.
struct BoxMatcher::Shortlist {
  static constexpr int kCapacity = 4 * kTile;

  int size = 0;
  int32_t anchor[kCapacity];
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
    : op_(&op),
      table_(&table),
      highest_(workspace, op.topk),
      best_(workspace, op.topk),
      iou_bounds_(workspace.take<float>(table.hulls.pitch)),
      cached_image_(-1),
      miss_sums_(workspace.take<float>(table.tiles * kTile)),
      least_class_costs_(workspace.take<float>(table.tiles * kTile)) {}

void BoxMatcher::match(const Scene& scene, int32_t box) {
  scene_ = &scene;
  truth_ = {scene.targets.at(box), scene.labels[box]};
  if (cached_image_ != scene.image) {
    cached_image_ = scene.image;
    for (int64_t i = 0; i < table_->tiles * kTile; i += kLanes) Floats(kUnknownSum).store_unaligned(miss_sums_ + i);
    memset(least_class_costs_, 0, table_->tiles * kTile * sizeof(float));
  }
  Shortlist list;
  int64_t next_tile = list_preferred(0, list);
  best_.reset(find_k(list));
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
  for (int64_t group = first_tile / kTile * kTile; group < next_tile; group += kTile) {
    uint32_t near = table.hull_bits(group, test) & ~low_bits(max<int64_t>(first_tile - group, 0));
    for (; near; near &= near - 1) {
      const int64_t tile = group + __builtin_ctz(near);
      if (!list.has_room_for_tile()) {
        next_tile = tile;
        break;
      }
      list.add(tile, table.anchor_bits(tile, test) & scene_->usable[tile]);
    }
  }
  list.measure(*scene_, truth_.target.box);
  return next_tile;
}

int32_t BoxMatcher::find_k(const Shortlist& preferred) {
  const auto truth = splat(truth_.target.box);
  const Columns<PredictionHull> hulls = scene_->hulls;
  const Columns<Box> predictions = scene_->predictions;
  float* const bounds = iou_bounds_;
  Floats highest_lanes(0);
  for (int64_t i = 0; i < hulls.pitch; i += kLanes) {
    const Floats bound = iou_bound(truth, hulls.batch(i));
    bound.store_unaligned(bounds + i);
    highest_lanes = max(highest_lanes, bound);
  }
  const float highest_bound = reduce_max(highest_lanes);
  uint32_t found = 0;
  for (best_tile_ = 0; !(found = bits_of(load(bounds + best_tile_) == Floats(highest_bound)));) best_tile_ += kLanes;
  best_tile_ += __builtin_ctz(found);
  if (highest_bound * op_->topk < 1.9f) return 1;

  // The preferred anchors give a floor that spares most tiles.
  highest_.reset(op_->topk, reached_by(preferred.iou, preferred.size, op_->topk, 0, 1));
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
  scan(best_tile_);
  for (int64_t group = 0; group < table_->tiles; group += kTile) {
    const Floats floor(highest_.floor());
    for_each_bit(tile_bits([&](int i) { return load(bounds + group + i) > floor; }), [&](int i) {
      if (group + i != best_tile_) scan(group + i);
    });
  }
  return dynamic_k(highest_.sum());
}

// Fills the places that preferred anchors left, from the other eligible ones.
void BoxMatcher::borrow(Shortlist& list) {
  const Simota& op = *op_;
  const auto target = splat(truth_.target);
  const auto flush = [&] {
    list.measure(*scene_, truth_.target.box);
    rank(list, false);
  };
  const auto scan = [&](int64_t tile, float least_overlap_cost) {
    const Floats limit(best_.cost_limit(false));
    const float* least = least_class_costs_ + tile * kTile;
    uint32_t bits =
        scene_->usable[tile] & tile_bits([&](int i) { return load(least + i) + Floats(least_overlap_cost) <= limit; });
    if (!bits) return;
    bits &= tile_bits([&](int i) {
      const auto anchors = table_->anchors.batch(tile * kTile + i);
      const Floats iou = pair_iou(target.box, scene_->predictions.batch(tile * kTile + i));
      const auto eligible = is_eligible(anchors, target, iou, op.rule) && !is_preferred(anchors, target, op.rule);
      if (!(bits_of(eligible) & bits >> i)) return eligible;
      return eligible && load(least + i) + iou_cost(op, iou) <= limit;
    });
    list.add(tile, bits);
    if (list.size >= (best_.missing() ? best_.missing() : kTile) || !list.has_room_for_tile()) flush();
  };

  if (best_tile_ < table_->tiles) scan(best_tile_, 0);
  for (int64_t group = 0; group < table_->tiles; group += kTile) {
    float least[kTile];
    const Floats limit(best_.cost_limit(false));
    const uint32_t promising = tile_bits([&](int i) {
      const Floats bound = load(iou_bounds_ + group + i);
      const auto reachable = is_eligible(table_->hulls.batch(group + i), target, bound, op.rule);
      if (!any(reachable)) return reachable;
      const Floats cost = least_iou_cost(op, bound);
      cost.store_unaligned(least + i);
      return reachable && cost <= limit;
    });
    for_each_bit(promising, [&](int i) {
      if (group + i != best_tile_) scan(group + i, least[i]);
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
  if (op.pred_obj.data) {
    gather(op.pred_obj, offset_of(op.pred_obj, 0, scene_->image, 0), op.pred_obj.stride[2], list.anchor, size, obj);
  } else {
    memset(obj, 0, sizeof obj);
  }
  fill_last_batch(sums, size, kNaN);
  for (int i = 0; i < size; ++i) sums[i] = miss_sums_[list.anchor[i]];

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

  const auto offer = [&](float least, float above) {
    int32_t chosen[kCapacity], unknown[kCapacity];
    float unknown_obj[kCapacity + kLanes];
    int chosen_count = 0, unknown_count = 0;
    for (int first = 0; first < size; first += kLanes) {
      const Floats value = load(merit + first);
      for_each_bit(bits_of(value >= Floats(least) && value < Floats(above)), [&](int lane) {
        const int i = chosen[chosen_count++] = first + lane;
        unknown[unknown_count] = list.anchor[i], unknown_obj[unknown_count] = obj[i];
        unknown_count += sums[i] < 0;
      });
    }
    Floats(0).store_unaligned(unknown_obj + unknown_count);
    fold_classes(unknown, unknown_obj, unknown_count);
    for (int j = 0; j < chosen_count; ++j) {
      const int32_t anchor = list.anchor[chosen[j]];
      const float cost = costs.at(chosen[j]).total(op, miss_sums_[anchor]);
      if (cost == cost) best_.offer(preferred, cost, anchor);
    }
  };
  float cutoff = kInfinity;
  if (best_.missing() && best_.missing() < size) {
    const float best = reduce_max(top);
    cutoff = reached_by(merit, size, best_.missing(), best - 4, best);
    offer(cutoff, kInfinity);
  }
  offer(-best_.cost_limit(preferred), cutoff);

  // An anchor that box after box looks at in vain is cheaper to rule out by its least class cost.
  if (preferred) return;
  int32_t frequent[kCapacity];
  int count = 0;
  const float patience = -3 - float(op.pred_cls.size[2] / 32);
  for (int i = 0; i < size; ++i) {
    float& sum = miss_sums_[list.anchor[i]];
    if (sum < 0 && (sum -= 1) < patience) obj[count] = obj[i], frequent[count++] = list.anchor[i];
  }
  fold_classes(frequent, obj, count);
}

// Works out these anchors' miss sums and least class costs. `obj` is padded to whole batches.
void BoxMatcher::fold_classes(const int32_t* anchors, const float* obj, int count) {
  constexpr int kGroup = kFactorsPerLog * kLanes, kChunk = 8 * kGroup;
  const Simota& op = *op_;
  const Scoring scoring = scoring_of(op);
  const int64_t classes = op.pred_cls.size[2];
  for (int first = 0; first < count; first += kLanes) {
    const int size = min(kLanes, count - first);
    float objectness[kLanes], scratch[kChunk];
    scoring.objectness(load(obj + first)).store_unaligned(objectness);
    LocalColumns<ClassFold, float, kLanes> local;
    const auto folds = local.view();
    folds.set(0, ClassFold<Floats>::empty());
    for (int i = 0; i < size; ++i) {
      auto fold = ClassFold<Floats>::empty();
      for (int64_t start = 0; start < classes; start += kChunk) {
        const int length = int(min<int64_t>(kChunk, classes - start));
        const int64_t offset = offset_of(op.pred_cls, scene_->image, anchors[first + i], start);
        const float* scores = view_run(op.pred_cls, offset, op.pred_cls.stride[2], length, scoring.lowest(), scratch);
        for (int c = 0; c < length; c += kGroup) {
          fold.add(scoring, Floats(objectness[i]), int(divide_up(length - c, kLanes)),
                   [&](int j) { return load(scores + c + j * kLanes); });
        }
      }
      folds.set(i, ClassFold<float>{reduce_add(fold.miss_sum), reduce_max(fold.best_score),
                                    reduce_min(fold.least_complement)});
    }
    float least[kLanes];
    least_class_cost(op, folds.batch(0), load(obj + first)).store_unaligned(least);
    for (int i = 0; i < size; ++i)
      miss_sums_[anchors[first + i]] = folds.at(i).miss_sum, least_class_costs_[anchors[first + i]] = least[i];
  }
}

}  // namespace fastdet::FASTDET_ISA
