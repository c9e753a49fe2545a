#include "core/atss.h"

#include "cpu/assigner.h"
#include "cpu/search.h"

namespace fastdet::FASTDET_ISA {
namespace {

struct Assigner {
  struct Image : Scene {
    Picks* picks;  // one a box
    Pick* lists;

    Image() = default;
    Image(Workspace& workspace, const Atss& op)
        : Scene(workspace, op),
          picks(workspace.take<Picks>(op.gt_boxes.size[1])),
          lists(workspace.take<Pick>(op.gt_boxes.size[1] * most_picks(op))) {}
  };

  struct Matcher {
    AnchorSearch search;
    const Atss* op;

    Matcher() = default;
    Matcher(Workspace& workspace, const Atss& op, const AnchorTable& table) : search(workspace, op, table), op(&op) {}

    void match(const Image& scene, int32_t box) {
      const Box<float> truth = scene.targets.at(box).box;
      Pick* const list = scene.lists + box * most_picks(*op);
      int32_t count = 0;
      for (int level = 0; level < op->levels.count; ++level) {
        search.run(*op, scene, box, op->topk, op->levels.start[level], op->levels.start[level + 1],
                   [&](const Shortlist& near) {
                     for (int i = 0; i < near.size; ++i) search.offer(near.least_cost[i], near.anchor[i]);
                   });
        for (int32_t i = 0; i < search.best().size(); ++i) {
          const int32_t anchor = Ranking<float>::index(search.best()[i]);
          list[count++] = {anchor, pair_iou(truth, scene.predictions.at(anchor))};
        }
      }
      const Picks picks = scene.picks[box] = with_threshold(list, count);
      for (int32_t i = 0; i < count; ++i) {
        if (picks.takes(list[i], truth, search.table().anchors.at(list[i].anchor)))
          claim_anchor(scene.claims + list[i].anchor, box);
      }
    }
  };

  static void read_anchors(const Atss& op, const AnchorTable& table) {
    table.fill_with_centers(op.pred_boxes, op.format);
  }

  static void mark(const Atss& op, const AnchorTable&, const Scene& scene, int64_t group) {
    mark_valid(op, scene, group);
  }

  static void finish(const Atss& op, const AnchorTable& table, const Image& scene, int threads) {
    write_assignment(op, scene, threads, [&](int64_t anchor) {
      const OneAnchor place{table.anchors.at(anchor), scene.predictions.at(anchor)};
      scene.claims[anchor] = cheapest_box(
          scene, [&](const auto& targets) { return least_contest_cost(op, targets, place); },
          [&](int32_t box) { return scene.picks[box].contest_cost(int32_t(anchor)); });
    });
  }
};

}  // namespace

void atss_assign(const Context& context, const Atss& op) { assign_batch<Assigner>(context, op); }

}  // namespace fastdet::FASTDET_ISA
