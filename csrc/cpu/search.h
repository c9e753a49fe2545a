// A box's cheapest anchors and an anchor's cheapest box, for any cost with a lower bound (core/assigner.h).
#pragma once

#include "cpu/load.h"
#include "cpu/scene.h"

namespace fastdet::FASTDET_ISA {

// A batch of anchors, tiles or groups. It reads only what a bound asks for.
template <template <class> class Points, template <class> class Boxes> struct Places {
  const Columns<Points>& points;
  const Columns<Boxes>& boxes;
  int64_t first;

  FASTDET_INLINE AnchorHull<Floats> region() const { return hull_of(points.batch(first)); }
  FASTDET_INLINE BoxHull<Floats> hull() const { return hull_of(boxes.batch(first)); }
};

// One anchor, in every lane.
struct OneAnchor {
  Anchor<float> point;
  Box<float> prediction;

  FASTDET_INLINE AnchorHull<Floats> region() const { return hull_of(splat(point)); }
  FASTDET_INLINE BoxHull<Floats> hull() const { return hull_of(splat(prediction)); }
};

// Anchors whose bounds are low enough.
struct Shortlist {
  static constexpr int kCapacity = 2 * kTile;

  int size;
  int32_t anchor[kCapacity];
  float least_cost[kCapacity];
};

class alignas(64) AnchorSearch {
 public:
  AnchorSearch() = default;

  FASTDET_INLINE AnchorSearch(Workspace& workspace, const Problem& op, const AnchorTable& table)
      : table_(&table),
        best_(workspace, op.topk),
        group_costs_(workspace.take<float>(round_up(table.hulls.group_count, kTile))) {}

  FASTDET_INLINE const AnchorTable& table() const { return *table_; }
  FASTDET_INLINE const BestRanks<float>& best() const { return best_; }
  FASTDET_INLINE float limit() const { return best_.cost_limit(true); }

  FASTDET_INLINE void offer(float cost, int32_t anchor) {
    if (is_allowed(cost)) best_.offer(true, cost, anchor);
  }

  // Leaves in best() the `count` cheapest usable anchors from `begin` up to `end`. The most promising
  // places come first, and rule out the rest. `rank(shortlist)` offers each anchor at its true cost.
  template <class Op, class Rank>
  FASTDET_INLINE void run(const Op& op, const Scene& scene, int32_t box, int32_t count, int64_t begin, int64_t end,
                          Rank rank) {
    const AnchorTable& table = *table_;
    const auto target = splat(scene.targets.at(box));
    best_.reset(count);
    if (begin == end) return;
    Shortlist list;
    list.size = 0;
    const auto flush = [&] {
      if (list.size) rank(list);
      list.size = 0;
    };

    const auto scan = [&](int64_t tile) {
      const int64_t first = tile * kTile;
      const uint32_t wanted = scene.usable[tile] & low_bits(end - first) & ~low_bits(max<int64_t>(begin - first, 0));
      if (!wanted) return;
      const Floats most(limit());
      float costs[kTile];
      const uint32_t promising = tile_bits([&](int i) {
        const Floats cost = least_cost(op, target, Places<Anchor, Box>{table.anchors, scene.predictions, first + i});
        cost.store_unaligned(costs + i);
        return cost <= most;
      });
      for_each_bit(wanted & promising, [&](int i) {
        list.anchor[list.size] = int32_t(first + i), list.least_cost[list.size++] = costs[i];
      });
      if (list.size >= (best_.missing() ? min(best_.missing(), kLanes) : kLanes)) flush();
    };

    const auto bound = [&](const Columns<AnchorHull>& regions, const Columns<BoxHull>& hulls, int64_t first,
                           int64_t size, float* costs) {
      for (int64_t i = 0; i < size; i += kLanes) {
        const Floats cost = least_cost(op, target, Places<AnchorHull, BoxHull>{regions, hulls, first + i});
        select(is_allowed(cost), cost, Floats(kInfinity)).store_unaligned(costs + i);
      }
    };
    const int64_t first_tile = begin / kTile, end_tile = divide_up(end, kTile), groups = table.hulls.group_count;
    bound(table.hulls.groups, scene.hulls.groups, 0, groups, group_costs_);
    cheapest_first(group_costs_, groups, first_tile / kTile, divide_up(end_tile, kTile), [&](int64_t group) {
      const int64_t first = group * kTile;
      float tile_costs[kTile];
      bound(table.hulls.tiles, scene.hulls.tiles, first, kTile, tile_costs);
      cheapest_first(tile_costs, kTile, first_tile - first, end_tile - first, [&](int64_t i) { scan(first + i); });
    });
    flush();
  }

  // Visits the indices from `begin` up to `end` whose costs are within the limit. Spoils `costs`.
  template <class Visit>
  FASTDET_INLINE void cheapest_first(float* costs, int64_t size, int64_t begin, int64_t end, Visit visit) const {
    for (int64_t i = 0; i < min(begin, size); ++i) costs[i] = kInfinity;
    for (int64_t i = end; i < round_up(size, kLanes); ++i) costs[i] = kInfinity;
    for (;;) {
      Floats lanes(kInfinity);
      for (int64_t i = 0; i < size; i += kLanes) lanes = min(lanes, load(costs + i));
      const float cheapest = lowest_lane(lanes);
      if (!is_allowed(cheapest) || cheapest > limit()) return;
      for (int64_t first = 0; first < size; first += kLanes) {
        const Floats own = load(costs + first);
        const auto is_cheapest = own == Floats(cheapest);
        select(is_cheapest, Floats(kInfinity), own).store_unaligned(costs + first);
        for_each_bit(bits_of(is_cheapest), [&](int i) { visit(first + i); });
      }
    }
  }

 private:
  const AnchorTable* table_;
  BestRanks<float> best_;
  float* group_costs_;
};

// The box with the lowest `cost(box)`. `least(targets)` bounds a batch of them; either is NaN for one that stays out.
template <class Least, class Cost> FASTDET_INLINE int32_t cheapest_box(const Scene& scene, Least least, Cost cost) {
  using Order = Ranking<float>;
  Order::Rank best = Order::kNone;
  for (int32_t first = 0; first < scene.boxes; first += kLanes) {
    const uint32_t promising = bits_of(least(scene.targets.batch(first)) <= Floats(Order::cost_limit(best, true)));
    for_each_bit(promising & low_bits(scene.boxes - first), [&](int i) {
      const float own = cost(first + i);
      if (own == own) best = min(best, Order::pack(true, own, first + i));
    });
  }
  return Order::index(best);
}

// The shortlist's values of one class, padded to a whole batch.
FASTDET_INLINE void gather_class(const Problem& op, const Scene& scene, int32_t box, const Shortlist& list, float* to) {
  gather(op.pred_cls, offset_of(op.pred_cls, scene.image, 0, scene.labels[box]), op.pred_cls.stride[1], list.anchor,
         list.size, to);
}

}  // namespace fastdet::FASTDET_ISA
