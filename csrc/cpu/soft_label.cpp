#include "core/soft_label.h"

#include "cpu/assigner.h"
#include "cpu/highest_ious.h"
#include "cpu/search.h"

namespace fastdet::FASTDET_ISA {
namespace {

struct SoftScene : Scene {
  float* miss_sums;  // threads that race write equal values

  SoftScene() = default;
  SoftScene(Workspace& workspace, const Problem& op)
      : Scene(workspace, op), miss_sums(workspace.take<float>(hulls.group_count * kTile * kTile)) {}

  float miss_sum(const SoftLabel& op, int64_t anchor) const {
    float sum;
    __atomic_load(miss_sums + anchor, &sum, __ATOMIC_RELAXED);
    if (!(sum < 0)) return sum;
    constexpr int64_t kChunk = 256;
    auto lanes = MissSum<Floats>::empty();
    for (int64_t first = 0; first < op.classes; first += kChunk) {
      const int64_t count = min(kChunk, op.classes - first);
      float scratch[kChunk];
      const float* logits = view_run(op.pred_cls, offset_of(op.pred_cls, image, anchor, first), op.pred_cls.stride[2],
                                     count, -kInfinity, scratch);
      for (int64_t i = 0; i < count; i += kLanes) lanes.add(load(logits + i));
    }
    sum = merge_lanes(lanes).sum;
    __atomic_store(miss_sums + anchor, &sum, __ATOMIC_RELAXED);
    return sum;
  }
};

struct Assigner {
  using Image = SoftScene;

  struct Matcher {
    AnchorSearch search;
    HighestIous highest;
    const SoftLabel* op;

    Matcher() = default;
    Matcher(Workspace& workspace, const SoftLabel& op, const AnchorTable& table)
        : search(workspace, op, table), highest(workspace, op), op(&op) {}

    void match(const Image& scene, int32_t box) {
      const int32_t k = highest.find_k(scene, scene.targets.at(box).box, 0);
      search.run(*op, scene, box, k, 0, scene.anchors, [&](const Shortlist& list) { rank(scene, box, list); });
      search.best().claim(scene.claims, box);
    }

    // Class sums are the dear part, so the anchors go in the order of their costs without them.
    void rank(const Image& scene, int32_t box, const Shortlist& list) {
      constexpr int kCapacity = Shortlist::kCapacity;
      float cls[kCapacity];
      LocalColumns<Box, float, kCapacity> predictions;
      LocalColumns<Anchor, float, kCapacity> anchors;
      LocalColumns<SoftCost, float, kCapacity> costs;
      gather_class(*op, scene, box, list, cls);
      gather(scene.predictions, list.anchor, list.size, predictions.view());
      gather(search.table().anchors, list.anchor, list.size, no_anchor<Floats>(), anchors.view());
      const auto target = splat(scene.targets.at(box));
      float least[kCapacity];
      for (int i = 0; i < list.size; i += kLanes) {
        const auto cost = soft_cost(*op, target, anchors.view().batch(i), predictions.view().batch(i), load(cls + i));
        costs.view().set(i, cost);
        select(is_allowed(cost.rest), cost.rest, Floats(kInfinity)).store_unaligned(least + i);
      }
      search.cheapest_first(least, list.size, 0, list.size, [&](int64_t i) {
        search.offer(costs.view().at(i).total(scene.miss_sum(*op, list.anchor[i])), list.anchor[i]);
      });
    }
  };

  static void read_anchors(const SoftLabel& op, const AnchorTable& table) { table.fill(op.anchors, kOneStride); }

  static void mark(const SoftLabel&, const AnchorTable& table, const Image& scene, int64_t group) {
    mark_pool(table, scene, group, [](const auto& where, const auto& target) { return in_box(where, target); });
    for (int i = 0; i < kTile * kTile; ++i) scene.miss_sums[group * kTile * kTile + i] = kUnknownSum;
  }

  static void finish(const SoftLabel& op, const AnchorTable& table, const Image& scene, int threads) {
    write_assignment(op, scene, threads, [&](int64_t anchor) {
      const OneAnchor place{table.anchors.at(anchor), scene.predictions.at(anchor)};
      const auto cost = [&](int32_t box) {
        const float cls = element<float>(op.pred_cls, scene.image, anchor, scene.labels[box]);
        return soft_cost(op, scene.targets.at(box), place.point, place.prediction, cls).total(scene.miss_sums[anchor]);
      };
      scene.claims[anchor] =
          cheapest_box(scene, [&](const auto& targets) { return least_cost(op, targets, place); }, cost);
    });
  }
};

}  // namespace

void dynamic_soft_label_assign(const Context& context, const SoftLabel& op) { assign_batch<Assigner>(context, op); }

}  // namespace fastdet::FASTDET_ISA
