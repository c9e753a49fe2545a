#include "cpu/nms.h"

#include "cpu/load.h"
#include "cpu/sort.h"

namespace fastdet::FASTDET_ISA {

template <class Real, class Rank>
Suppressor<Real, Rank>::Suppressor(Workspace& workspace, int64_t capacity)
    : tree(workspace, capacity),
      climb_(workspace.take<int32_t>(capacity)),
      neighbours_(workspace.take<Neighbours>(divide_up(capacity, kTile) + 1)),
      is_kept_(workspace.take<uint32_t>(divide_up(capacity, kTile))),
      kept_(workspace.take<Rank>(capacity)),
      spare_(workspace.take<Rank>(capacity)) {}

template <class Real, class Rank>
template <IouKind Kind>
void Suppressor<Real, Rank>::mark_kept(const Rank* ranks, Real threshold) {
  const Columns<Entry, Real> entries = tree.entries();
  for (int64_t start = 0; start < tree.tiles(); ++start) {
    for (int64_t height = 0; height || tree.present(start);) {
      if (!height) climb_[height++] = int32_t(start * kTile + __builtin_ctz(tree.present(start)));
      const int32_t position = climb_[height - 1], own_tile = position / kTile;
      const uint32_t own_bit = 1u << position % kTile;
      if (!(tree.present(own_tile) & own_bit)) {
        --height;
        continue;
      }

      const auto own = splat(entries.at(position));
      Neighbours* end = neighbours_;
      tree.search(own, threshold, [&](int32_t tile) {
        const uint32_t bits =
            tree.present(tile) & ~(tile == own_tile ? own_bit : 0) & tile_bits<Real>([&](int i) {
              const auto others = entries.batch(int64_t(tile) * kTile + i);
              return suppresses(own.shape(), others.shape(), Kind, Batch<Real>(threshold)) && others.label == own.label;
            });
        *end = {tile, bits};
        end += bits != 0;
      });

      const int32_t index = tree.index_at(position);
      int32_t best = position;
      Rank best_rank = end == neighbours_ ? 0 : ranks[index];
      for (const Neighbours* found = neighbours_; found < end; ++found) {
        for_each_bit(found->bits, [&](int i) {
          const Rank rank = ranks[tree.index_at(found->tile * kTile + i)];
          best = rank < best_rank ? found->tile * kTile + i : best, best_rank = min(best_rank, rank);
        });
      }
      if (best != position) {
        climb_[height++] = best;
        continue;
      }
      is_kept_[index / 32] |= 1u << index % 32;
      tree.remove(own_tile, own_bit);
      for (const Neighbours* found = neighbours_; found < end; ++found) tree.remove(found->tile, found->bits);
      --height;
    }
  }
}

template <class Real, class Rank>
auto Suppressor<Real, Rank>::run(const Rank* ranks, int64_t count, int32_t classes, IouKind kind, Real threshold)
    -> Kept {
  int64_t kept = 0;
  if (threshold >= 1) {  // no IoU is higher, but the hulls of equal boxes cannot show that
    memcpy(kept_, ranks, (kept = count) * sizeof(Rank));
  } else {
    tree.build(count, classes);
    memset(is_kept_, 0, tree.tiles() * sizeof(uint32_t));
    kind == IouKind::Diou ? mark_kept<IouKind::Diou>(ranks, threshold) : mark_kept<IouKind::Iou>(ranks, threshold);
    for (int64_t word = 0; word < tree.tiles(); ++word)
      for_each_bit(is_kept_[word], [&](int i) { kept_[kept++] = ranks[word * 32 + i]; });
  }
  return {sort_items(kept_, spare_, kept, Ranking<Real>::kIndexBits), kept};
}

template class Suppressor<float, uint64_t>;

namespace {

// Numbers the classes from 0, and returns a bound on those numbers.
int32_t number_classes(const Context& context, const Tensor& classes, int32_t* labels) {
  if (!classes.data) return 1;
  const int64_t count = classes.size[2], stride = classes.stride[2];
  int64_t low = INT64_MAX, high = INT64_MIN;
  with_data(classes, [&](auto* data) {
    for (int64_t i = 0; i < count; ++i)
      low = min(low, int64_t(data[i * stride])), high = max(high, int64_t(data[i * stride]));
    for (int64_t i = 0; i < count; ++i) labels[i] = int32_t(uint64_t(int64_t(data[i * stride])) - uint64_t(low));
  });
  if (uint64_t(high) - uint64_t(low) < 1 << 16) return int32_t(high - low + 1);

  using Item = unsigned __int128;
  Item *items, *spare;
  Workspace::carve(
      context, [&](Workspace& workspace) { items = workspace.take<Item>(count), spare = workspace.take<Item>(count); });
  for (int64_t i = 0; i < count; ++i) items[i] = Item(uint64_t(element<int64_t>(classes, 0, 0, i))) << 32 | uint32_t(i);
  items = sort_items(items, spare, count, 32);
  int32_t label = 0;
  for (int64_t i = 0; i < count; ++i) labels[uint32_t(items[i])] = label += i && items[i] >> 32 != items[i - 1] >> 32;
  return label + 1;
}

template <class Real, class Score> void suppress(const Context& context, const Nms& op) {
  using Order = Ranking<Score>;
  using Rank = typename Order::Rank;
  const int64_t count = op.boxes.size[1];
  Suppressor<Real, Rank> suppressor;
  Rank* ranks;
  Workspace::Spare spare;
  Workspace::carve(
      context, [&](Workspace& workspace) { suppressor = {workspace, count}, ranks = workspace.take<Rank>(count); },
      &spare);

  load_boxes(op.boxes, 0, 0, count, suppressor.tree.boxes);
  for (int32_t first = 0; first < count; first += 256) {
    Score scratch[256];
    const int32_t size = int32_t(min<int64_t>(256, count - first));
    const Score* scores =
        view_run(op.scores, offset_of(op.scores, 0, 0, first), op.scores.stride[2], size, Score(0), scratch);
#pragma omp simd
    for (int32_t i = 0; i < size; ++i) ranks[first + i] = Order::by_score(scores[i], first + i);
  }
  const int32_t classes = number_classes(context, op.classes, suppressor.tree.labels);
  const auto kept = suppressor.run(ranks, count, classes, op.kind, Real(op.threshold));
  for (int64_t i = 0; i < kept.count; ++i) op.kept[i] = Order::index(kept.ranks[i]);
  *op.count = kept.count;
}

}  // namespace

void nms(const Context& context, const Nms& op) {
  if (!op.boxes.size[1]) return void(*op.count = 0);
  if (op.boxes.dtype == DType::Float64)
    return is_wide(op.scores) ? suppress<double, double>(context, op) : suppress<double, float>(context, op);
  is_wide(op.scores) ? suppress<float, double>(context, op) : suppress<float, float>(context, op);
}

}  // namespace fastdet::FASTDET_ISA
