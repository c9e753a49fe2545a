#include "core/task_aligned.h"

#include "cpu/assigner.h"
#include "cpu/search.h"

namespace fastdet::FASTDET_ISA {
namespace {

struct Assigner {
  struct Image : Scene {
    Win* wins;            // one an anchor
    int32_t* first_wins;  // one a box

    Image() = default;
    Image(Workspace& workspace, const Problem& op)
        : Scene(workspace, op),
          wins(workspace.take<Win>(anchors)),
          first_wins(workspace.take<int32_t>(op.gt_boxes.size[1])) {}
  };

  struct Matcher {
    AnchorSearch search;
    const TaskAligned* op;

    Matcher() = default;
    Matcher(Workspace& workspace, const TaskAligned& op, const AnchorTable& table)
        : search(workspace, op, table), op(&op) {}

    void match(const Scene& scene, int32_t box) {
      search.run(*op, scene, box, op->topk, 0, scene.anchors, [&](const Shortlist& list) { rank(scene, box, list); });
      search.best().claim(scene.claims, box);
    }

    void rank(const Scene& scene, int32_t box, const Shortlist& list) {
      float cls[Shortlist::kCapacity], costs[Shortlist::kCapacity];
      LocalColumns<Box, float, Shortlist::kCapacity> predictions;
      gather_class(*op, scene, box, list, cls);
      gather(scene.predictions, list.anchor, list.size, predictions.view());
      const auto truth = splat(scene.targets.at(box).box);
      for (int i = 0; i < list.size; i += kLanes)
        aligned_cost(*op, load(cls + i), aligned_overlap(truth, predictions.view().batch(i)))
            .store_unaligned(costs + i);
      for (int i = 0; i < list.size; ++i) search.offer(costs[i], list.anchor[i]);
    }
  };

  static void read_anchors(const TaskAligned& op, const AnchorTable& table) { table.fill(op.anchors, 0); }

  static void mark(const TaskAligned& op, const AnchorTable&, const Scene& scene, int64_t group) {
    mark_valid(op, scene, group);
  }

  static void finish(const TaskAligned& op, const AnchorTable& table, const Image& scene, int threads) {
    static_assert(Win::kEnd == -1);
    fill_minus_one(scene.first_wins, scene.boxes);
    for_anchor_ranges(scene, threads, [&](int64_t begin, int64_t end) {
      memset(op.scores + scene.image * scene.anchors + begin, 0, (end - begin) * sizeof(float));
      for (int64_t tile = begin / kTile; tile * kTile < end; ++tile)
        scene.for_each_positive(tile, [&](int64_t anchor) { record_win(op, table, scene, anchor); });
    });
    for (int32_t box = 0; box < scene.boxes; ++box) {
      score_wins(op, scene.wins, scene.first_wins[box], op.scores + scene.image * scene.anchors,
                 [&](int32_t anchor) { scene.claims[anchor] = kUnclaimed; });
    }
    write_assignment(op, scene, threads, [](int64_t) {});
    for (int64_t i = 0; i < op.num_positives[scene.image]; ++i) {
      const int64_t anchor = op.positive_index[scene.image * op.positive_slots + i];
      op.matches.iou[scene.image * scene.anchors + anchor] = scene.wins[anchor].overlap;
    }
  }

  static void record_win(const TaskAligned& op, const AnchorTable& table, const Image& scene, int64_t anchor) {
    const OneAnchor place{table.anchors.at(anchor), scene.predictions.at(anchor)};
    int32_t& box = scene.claims[anchor];
    if (box == kContested) {
      box = cheapest_box(
          scene, [&](const auto& targets) { return least_contest_cost(op, targets, place); },
          [&](int32_t rival) { return -aligned_overlap(scene.targets.at(rival).box, place.prediction); });
    }
    const int32_t next = __atomic_exchange_n(scene.first_wins + box, int32_t(anchor), __ATOMIC_RELAXED);
    scene.wins[anchor] = make_win(op, scene.image, anchor, scene.truth(box), place.prediction, next);
  }
};

}  // namespace

void task_aligned_assign(const Context& context, const TaskAligned& op) { assign_batch<Assigner>(context, op); }

}  // namespace fastdet::FASTDET_ISA
