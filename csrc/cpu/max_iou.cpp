#include "core/max_iou.h"

#include "cpu/assigner.h"
#include "cpu/search.h"

namespace fastdet::FASTDET_ISA {
namespace {

struct Assigner {
  struct Image : Scene {
    Favourite* favourites;  // one a box

    Image() = default;
    Image(Workspace& workspace, const Problem& op)
        : Scene(workspace, op), favourites(workspace.take<Favourite>(op.gt_boxes.size[1])) {}
  };

  struct Matcher {
    AnchorSearch search;
    const MaxIou* op;

    Matcher() = default;
    Matcher(Workspace& workspace, const MaxIou& op, const AnchorTable& table) : search(workspace, op, table), op(&op) {}

    void match(const Image& scene, int32_t box) {
      const Box<float> truth = scene.targets.at(box).box;
      search.run(*op, scene, box, 1, 0, scene.anchors, [&](const Shortlist& list) {
        for (int i = 0; i < list.size; ++i)
          search.offer(-pair_iou(truth, scene.predictions.at(list.anchor[i])), list.anchor[i]);
      });
      scene.favourites[box] = favourite_of(*op, search.best().size() ? search.best()[0] : Ranking<float>::kNone);
    }
  };

  static void read_anchors(const MaxIou&, const AnchorTable&) {}  // their points play no part

  static void mark(const MaxIou& op, const AnchorTable&, const Scene& scene, int64_t group) {
    mark_valid(op, scene, group);
  }

  static void finish(const MaxIou& op, const AnchorTable&, const Image& scene, int threads) {
    const int64_t first_row = scene.image * scene.anchors;
    for_anchor_ranges(scene, threads, [&](int64_t begin, int64_t end) {
      write_background(op.matches, first_row + begin, end - begin);
      fill_minus_one(op.labels + first_row + begin, end - begin);
      for (int64_t tile = begin / kTile; tile * kTile < end; ++tile) match_tile(op, scene, tile);
    });
  }

  static void match_tile(const MaxIou& op, const Image& scene, int64_t tile) {
    const int64_t first = tile * kTile, row = scene.image * scene.anchors + first,
                  count = min<int64_t>(kTile, scene.anchors - first);
    const auto hull = splat(scene.hulls.tiles.at(tile).box);
    float highest[kTile] = {};
    int32_t best_box[kTile] = {}, claimant[kTile];
    uint32_t claimed = 0;
    scene.for_each_box(
        [&](const auto& targets) { return overlaps(targets.box, hull); },
        [&](int32_t box) {
          const auto truth = splat(scene.targets.at(box).box);
          const Favourite favourite = scene.favourites[box];
          uint32_t ties = tile_bits([&](int i) {
            const Floats iou = pair_iou(truth, scene.predictions.batch(first + i)), before = load(highest + i);
            select(xsimd::batch_bool_cast<int32_t>(iou > before), Batch<int32_t>(box), load(best_box + i))
                .store_unaligned(best_box + i);
            max(iou, before).store_unaligned(highest + i);
            return iou == Floats(favourite.iou);
          });
          if (!op.all_ties) ties &= uint32_t(favourite.anchor / kTile == tile) << favourite.anchor % kTile;
          for_each_bit(ties, [&](int i) { claimant[i] = box; });
          claimed |= ties;
        });

    const uint32_t positive = claimed | tile_bits([&](int i) { return is_positive(op, load(highest + i)); });
    const uint32_t negative = scene.usable[tile] & tile_bits([&](int i) { return is_negative(op, load(highest + i)); });
    store_bools(~(positive | negative), count, op.ignored + row);
    count == kTile ? memcpy(op.matches.iou + row, highest, sizeof highest)
                   : memcpy(op.matches.iou + row, highest, count * sizeof(float));
    for_each_bit(positive, [&](int i) {
      const int32_t box = claimed >> i & 1 ? claimant[i] : best_box[i];
      write_match(op.matches, row + i, scene.gt_index[box], highest[i]);
      op.labels[row + i] = scene.labels[box];
    });
  }
};

}  // namespace

void max_iou_assign(const Context& context, const MaxIou& op) { assign_batch<Assigner>(context, op); }

}  // namespace fastdet::FASTDET_ISA
