// One image between an assigner's passes, and the first pass, which fills it.
#pragma once

#include "core/assigner.h"
#include "cpu/candidates.h"
#include "cpu/selection.h"

namespace fastdet::FASTDET_ISA {

struct Scene {
  Scene() = default;
  Scene(Workspace& workspace, const Problem& op);

  int64_t image;
  int32_t boxes;            // those that take part; the next three list them in order
  Columns<Target> targets;  // padded with no_target()
  int32_t *labels, *gt_index;
  int64_t anchors;
  Columns<Box> predictions;  // nowhere() unless usable; unset in a tile with none
  Hulls<BoxHull> hulls;
  uint32_t* usable;  // a word a tile: in the pool, with a finite prediction
  int32_t* claims;   // they count boxes as `targets` does

  FASTDET_INLINE Truth truth(int32_t box) const { return {targets.at(box), labels[box]}; }

  // Calls `visit(box)` for those that pass `test`, which takes a batch of targets.
  template <class Test, class Visit> FASTDET_INLINE void for_each_box(Test test, Visit visit) const {
    for (int32_t first = 0; first < boxes; first += kTile) {
      for_each_bit(tile_bits([&](int i) { return test(targets.batch(first + i)); }), [&](int i) { visit(first + i); });
    }
  }

  template <class Visit> FASTDET_INLINE void for_each_positive(int64_t tile, Visit visit) const {
    if (!usable[tile]) return;
    for_each_bit(~claim_bits(claims + tile * kTile, kUnclaimed), [&](int i) { visit(tile * kTile + i); });
  }
};

void list_targets(const Problem& op, int64_t image, Scene& scene);

// Leaves a group's pool in scene.usable: the anchors for which `test(where, target)` holds with any box.
template <class Test>
FASTDET_INLINE void mark_pool(const AnchorTable& table, const Scene& scene, int64_t group, Test test) {
  const auto region = splat(table.hulls.groups.at(group));
  uint32_t pool[kTile] = {}, open = ~0u;  // the tiles with anchors still to gain
  scene.for_each_box([&](const auto& targets) { return test(region, targets); },
                     [&](int32_t box) {
                       const auto target = splat(scene.targets.at(box));
                       const auto test_box = [&](const auto& where) { return test(where, target); };
                       for_each_bit(open & table.hulls.tile_bits_in(group, test_box), [&](int i) {
                         pool[i] |= table.anchor_bits(group * kTile + i, test_box);
                         open &= ~(uint32_t(pool[i] == ~0u) << i);
                       });
                     });
  memcpy(scene.usable + group * kTile, pool, sizeof pool);
}

// The same for an assigner whose pool is every valid anchor.
void mark_valid(const Problem& op, const Scene& scene, int64_t group);

// Reads the predictions of a group's pool, and takes their hulls.
void load_group(const Problem& op, const Scene& scene, int64_t group);

}  // namespace fastdet::FASTDET_ISA
