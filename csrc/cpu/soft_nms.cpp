// Soft-NMS: the tree finds the boxes that a kept one overlaps, and a tournament over its tiles the next best.
#include "cpu/box_tree.h"
#include "cpu/load.h"

namespace fastdet::FASTDET_ISA {
namespace {

using Order = Ranking<double>;
using Doubles = Batch<double>;
constexpr double kGone = -1;  // below every min_score

struct Contestant {
  Order::Rank rank;
  int64_t position;
};

struct Tournament {
  BoxTree<double> tree;
  double* scores;       // by position
  Contestant* winners;  // node i plays 2i and 2i + 1; the tiles start at tree.tiles()

  // After a change in the tile's scores.
  void replay(const SoftNms& op, int64_t tile) {
    const double* own = scores + tile * kTile;
    Doubles lanes = load(own);
    for (int i = kLanesOf<double>; i < kTile; i += kLanesOf<double>) lanes = max(lanes, load(own + i));
    const Doubles near_top(highest_lane(lanes) * (1 - 1e-6) - 1e-44);  // all that may round to the same float
    Contestant best{Order::kNone, 0};
    for_each_bit(tree.present(tile) & tile_bits<double>([&](int i) { return load(own + i) >= near_top; }), [&](int i) {
      const Order::Rank rank = soft_rank(op, own[i], tree.index_at(tile * kTile + i));
      if (rank < best.rank) best = {rank, tile * kTile + i};
    });
    for (int64_t node = tree.tiles() + tile; winners[node].rank != best.rank; node /= 2) {
      winners[node] = best;
      if (node == 1) break;
      if (winners[node ^ 1].rank < best.rank) best = winners[node ^ 1];
    }
  }

  // Passes the tile's scores through `update(score, i)`, and removes the boxes that fall too low.
  template <class Update> FASTDET_INLINE void rescore(int64_t tile, double min_score, Update update) {
    double* own = scores + tile * kTile;
    tree.remove(tile, ~tile_bits<double>([&](int i) {
                  const Doubles score = update(load(own + i), i);
                  const auto stays = score >= Doubles(min_score) && load(own + i) >= Doubles(0);
                  select(stays, score, Doubles(kGone)).store_unaligned(own + i);
                  return stays;
                }));
  }
};

}  // namespace

void soft_nms(const Context& context, const SoftNms& op) {
  const int64_t count = op.boxes.size[1], tiles = divide_up(count, kTile);
  *op.count = 0;
  if (!count) return;
  Tournament game;
  Workspace::Spare spare;
  Workspace::carve(
      context,
      [&](Workspace& workspace) {
        game = {{workspace, count}, workspace.take<double>(tiles * kTile), workspace.take<Contestant>(2 * tiles)};
      },
      &spare);
  BoxTree<double>& tree = game.tree;
  load_boxes(op.boxes, 0, 0, count, tree.boxes);
  tree.build(count, 1);
  for (int64_t i = 0; i < tiles * kTile; ++i)
    game.scores[i] = i < count ? element<double>(op.scores, 0, 0, tree.index_at(i)) : kGone;
  for (int64_t i = 0; i < 2 * tiles; ++i) game.winners[i] = {Order::kNone, 0};
  for (int64_t tile = 0; tile < tiles; ++tile) {
    game.rescore(tile, op.min_score, [](Doubles score, int) { return score; });
    game.replay(op, tile);
  }

  const double threshold = op.gaussian ? 0 : op.threshold;
  for (Contestant best; (best = game.winners[1]).rank != Order::kNone;) {
    write_kept(op, (*op.count)++, Order::index(best.rank), game.scores[best.position]);
    game.scores[best.position] = kGone;
    tree.remove(best.position / kTile, 1u << best.position % kTile);
    const auto kept = splat(tree.entries().at(best.position));
    tree.search(kept, threshold, [&](int64_t tile) {
      bool changed = false;
      game.rescore(tile, op.min_score, [&](Doubles score, int i) {
        const Doubles iou = pair_iou(kept.box, tree.entries().batch(tile * kTile + i).box);
        if (!any(iou > Doubles(threshold) && score >= Doubles(0))) return score;
        changed = true;
        return score * decay(op, iou);
      });
      if (changed) game.replay(op, tile);
    });
    game.replay(op, best.position / kTile);
  }
}

}  // namespace fastdet::FASTDET_ISA
