#include "cpu/nms.h"

#include "cpu/load.h"
#include "cpu/sort.h"

namespace fastdet::FASTDET_ISA {

template <class Real, class Rank>
Suppressor<Real, Rank>::Suppressor(Workspace& workspace, int64_t capacity)
    : tree(workspace, capacity),
      ranks(workspace.take<Rank>(capacity)),
      kept(workspace.take<Rank>(capacity)),
      priorities_(workspace.take<Real>(round_up(capacity, kTile))),
      path_(workspace.take<int32_t>(capacity)),
      neighbours_(workspace.take<Neighbours>(divide_up(capacity, kTile) + 1)),
      is_kept_(workspace.take<uint32_t>(divide_up(capacity, kTile))) {}

// For one class. Returns how many it kept; the boxes still undecided move up, and `count` becomes their number.
template <class Real, class Rank>
template <IouKind Kind>
int64_t Suppressor<Real, Rank>::sweep(int64_t& count, Real threshold) {
  using Lanes = Batch<Real>;
  constexpr int64_t kSweepsPerTree = 100;  // about what they cost, box for box
  const Columns<Box, Real> boxes = tree.boxes;
  Real* const priorities = priorities_;
  Rank* const rank = ranks;
  const int64_t total = count, padded = round_up(total, kTile);
  Lanes lowest(kInfinity);
#pragma omp simd
  for (int64_t i = 0; i < total; ++i)
    priorities[i] = as_ordered_float(int32_t(rank[i] >> (sizeof(Rank) == 8 ? 34 : 66)));
  for (int64_t i = total; i < padded; ++i) priorities[i] = kInfinity, boxes.set(i, nowhere<Real>());
  Real* const areas = tree.entries().data;  // free until the tree is built
  for (int64_t i = 0; i < padded; i += kLanesOf<Real>) {
    shape_of<Kind>(boxes.batch(i)).area.store_unaligned(areas + i);
    lowest = min(lowest, load(priorities + i));
  }

  int64_t found = 0, removed = 0;
  for (; removed < total && (found - 1) * total <= removed * kSweepsPerTree; ++found) {
    const Lanes least(lowest_lane(lowest));
    int64_t best = -1;
    for (int64_t first = 0; first < padded; first += kTile) {
      for_each_bit(tile_bits<Real>([&](int i) { return load(priorities + first + i) == least; }), [&](int i) {
        if (best < 0 || rank[first + i] < rank[best]) best = first + i;
      });
    }
    kept[found] = rank[best], priorities[best] = kInfinity;
    const Shape<Lanes> own = splat(Shape<Real>{boxes.at(best), areas[best], 0});
    lowest = Lanes(kInfinity), removed = total;
    for (int64_t i = 0; i < padded; i += kLanesOf<Real>) {
      const auto goes =
          suppresses(own, Shape<Lanes>{boxes.batch(i), load(areas + i), Lanes(0)}, Kind, Lanes(threshold));
      const Lanes priority = select(goes, Lanes(kInfinity), load(priorities + i));
      priority.store_unaligned(priorities + i);
      lowest = min(lowest, priority);
      removed -= __builtin_popcount(bits_of(priority < Lanes(kInfinity)));
    }
  }

  count = 0;
  for (int64_t first = 0; removed < total && first < padded; first += kTile) {
    for_each_bit(tile_bits<Real>([&](int i) { return load(priorities + first + i) < Lanes(kInfinity); }),
                 [&](int i) { boxes.set(count, boxes.at(first + i)), rank[count++] = rank[first + i]; });
  }
  return found;
}

template <class Real, class Rank> template <IouKind Kind> void Suppressor<Real, Rank>::climb(Real threshold) {
  const Columns<Entry, Real> entries = tree.entries();
  typename BoxTree<Real>::Vicinity vicinity;
  for (int32_t start = 0; start < tree.tiles(); ++start) {
    // A few boxes are quicker to look up one by one.
    const bool has_vicinity = __builtin_popcount(tree.present(start)) > 4 && tree.find_vicinity(start, vicinity);
    for (int64_t height = 0; height || tree.present(start);) {
      if (!height) path_[height++] = start * kTile + __builtin_ctz(tree.present(start));
      const uint32_t position = path_[height - 1], own_bit = 1u << position % kTile;
      const int32_t own_tile = position / kTile;
      if (!(tree.present(own_tile) & own_bit)) {
        --height;
        continue;
      }

      const auto own = splat(entries.at(position));
      Neighbours* end = neighbours_;
      const auto look_in = [&](int32_t tile) {
        const int64_t first = int64_t(tile) * kTile;
        uint32_t bits = tree.present(tile) & ~(tile == own_tile ? own_bit : 0);
        bits &= tile_bits<Real>([&](int i) {
          const auto others = entries.batch(first + i);
          return overlaps(own.box, others.box) && others.label == own.label;
        });
        if (!bits) return;
        bits &= tile_bits<Real>([&](int i) {
          return suppresses(own.shape(), entries.batch(first + i).shape(), Kind, Batch<Real>(threshold));
        });
        *end = {tile, bits};
        end += bits != 0;
      };
      has_vicinity&& own_tile == start ? tree.search(vicinity, own, threshold, look_in)
                                       : tree.search(own, threshold, look_in);

      const uint32_t index = tree.index_at(position);
      int32_t best = position;
      Rank best_rank = end == neighbours_ ? 0 : ranks[index];
      for (const Neighbours* found = neighbours_; found < end; ++found) {
        for_each_bit(found->bits, [&](int i) {
          const Rank rank = ranks[tree.index_at(found->tile * kTile + i)];
          best = rank < best_rank ? found->tile * kTile + i : best, best_rank = min(best_rank, rank);
        });
      }
      if (best != int32_t(position)) {
        path_[height++] = best;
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
int64_t Suppressor<Real, Rank>::run(int64_t count, int32_t classes, IouKind kind, Real threshold) {
  constexpr int64_t kMostToSweep = 4096;  // beyond which a kept box rarely removes a hundredth
  const bool is_diou = kind == IouKind::Diou;
  int64_t swept = 0, climbed = 0;
  if (classes == 1 && count <= kMostToSweep)
    swept = is_diou ? sweep<IouKind::Diou>(count, threshold) : sweep<IouKind::Iou>(count, threshold);
  Rank* const rest = kept + swept;
  if (threshold >= 1) {  // no IoU is higher, but the hulls of equal boxes cannot show that
    memcpy(rest, ranks, (climbed = count) * sizeof(Rank));
  } else if (count) {
    tree.build(count, classes);
    memset(is_kept_, 0, tree.tiles() * sizeof(uint32_t));
    is_diou ? climb<IouKind::Diou>(threshold) : climb<IouKind::Iou>(threshold);
    for (int64_t word = 0; word < tree.tiles(); ++word)
      for_each_bit(is_kept_[word], [&](int i) { rest[climbed++] = ranks[word * 32 + i]; });
  }
  memmove(rest, sort_items(rest, ranks, climbed, Ranking<Real>::kIndexBits), climbed * sizeof(Rank));
  return swept + climbed;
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
  Workspace::Spare spare;
  Workspace::carve(context, [&](Workspace& workspace) { suppressor = {workspace, count}; }, &spare);

  Rank* const ranks = suppressor.ranks;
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
  const int64_t kept = *op.count = suppressor.run(count, classes, op.kind, Real(op.threshold));
  for (int64_t i = 0; i < kept; ++i) op.kept[i] = Order::index(suppressor.kept[i]);
}

}  // namespace

void nms(const Context& context, const Nms& op) {
  if (!op.boxes.size[1]) return void(*op.count = 0);
  if (op.boxes.dtype == DType::Float64)
    return is_wide(op.scores) ? suppress<double, double>(context, op) : suppress<double, float>(context, op);
  is_wide(op.scores) ? suppress<float, double>(context, op) : suppress<float, float>(context, op);
}

}  // namespace fastdet::FASTDET_ISA
