#include "cpu/box_tree.h"

#include "cpu/sort.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kSamples = 16, kMostRefinements = 6;
constexpr int64_t kFewBoxes = 4 * kTile;  // quicker to search than to sort

template <class Real> FASTDET_INLINE bool is_valid(Real low, Real high) {
  return high - low > 0 && high - low < Real(kInfinity);
}

// Cuts a stretch of one axis into 2^bits cells, for the boxes' doubled centres.
template <class Real> struct Cells {
  Real start, scale, last_cell;

  FASTDET_INLINE Cells(Real start, Real span, int bits)
      : start(start), scale((1 << bits) / span), last_cell((1 << bits) - 1) {}

  // The cell's bits, spread out to interleave with the other axis's.
  FASTDET_INLINE uint32_t cell(Real low, Real high) const {
    const Real place = (low + high - start) * scale;
    uint32_t bits = int32_t(min(place > 0 ? place : 0, last_cell));
    bits = (bits | bits << 8) & 0x00ff00ff, bits = (bits | bits << 4) & 0x0f0f0f0f;
    bits = (bits | bits << 2) & 0x33333333;
    return (bits | bits << 1) & 0x55555555;
  }
};

// What is typical along one axis, by a sample: a few far or huge boxes do not move it.
template <class Real> struct Axis {
  Real first, span, typical_side;

  Axis(const Real* low, const Real* high, int64_t count) {
    Real centers[kSamples], sides[kSamples];
    for (int i = 0; i < kSamples; ++i) {
      const int64_t index = (uint64_t(uint32_t(i * 0x9e3779b9u)) * count) >> 32;  // evenly, but with no period
      const bool valid = is_valid(low[index], high[index]);
      centers[i] = valid ? low[index] + high[index] : 0, sides[i] = valid ? high[index] - low[index] : 0;
    }
    first = nth_lowest(centers, 1), span = nth_lowest(centers, kSamples - 2) - first;
    typical_side = nth_lowest(sides, kSamples / 2);
  }

  static FASTDET_INLINE Real nth_lowest(const Real* values, int n) {
    Real found = -kInfinity;
    for (int i = 0; i < kSamples; ++i) {
      int below = 0;
      for (int j = 0; j < kSamples; j += kLanesOf<Real>)
        below += __builtin_popcount(bits_of(load(values + j) < Batch<Real>(values[i])));
      found = max(found, below <= n ? values[i] : found);
    }
    return found;
  }

  FASTDET_INLINE Cells<Real> cells(int bits) const { return {first - span * Real(0.35), span * Real(1.7), bits}; }

  FASTDET_INLINE uint32_t size_class(Real low, Real high) const {
    const Real side = high - low;
    return (side > typical_side * Real(0.25)) + (side > typical_side * 4) + (side > typical_side * 16);
  }
};

// Sorts each long run of equal keys again, on a grid over just its own boxes. Otherwise groups that
// lie far apart would each fill one cell, and stay in no order.
template <class Real>
void refine(Columns<Box, Real> boxes, uint64_t* keys, uint64_t* spare, int64_t count, int rounds) {
  for (int64_t begin = 0; rounds && begin + kFewBoxes < count; begin += kTile) {
    const uint64_t key = keys[begin] >> 32;
    if (keys[begin + kFewBoxes] >> 32 != key) continue;
    int64_t end = begin;
    Box<Real> centers = nowhere<Real>();
    for (; end < count && keys[end] >> 32 == key; ++end) {
      const Box<Real> b = boxes.at(uint32_t(keys[end]));
      if (is_valid(b.x1, b.x2) && is_valid(b.y1, b.y2))
        centers = hull(centers, {b.x1 + b.x2, b.y1 + b.y2, b.x1 + b.x2, b.y1 + b.y2});
    }
    const int64_t size = end - begin;
    if (const Real span = max(width(centers), height(centers)); span > 0) {
      const int bits = min(bit_width(size) / 2 + 1, 16);
      const Cells<Real> x(centers.x1, span, bits), y(centers.y1, span, bits);
      for (int64_t i = begin; i < end; ++i) {
        const Box<Real> b = boxes.at(uint32_t(keys[i]));
        keys[i] = uint64_t(y.cell(b.y1, b.y2) << 1 | x.cell(b.x1, b.x2)) << 32 | uint32_t(keys[i]);
      }
      memmove(keys + begin, sort_items(keys + begin, spare, size, 32), size * sizeof *keys);
      refine(boxes, keys + begin, spare, size, rounds - 1);
    }
    begin = end - kTile;
  }
}

}  // namespace

template <class Real>
BoxTree<Real>::BoxTree(Workspace& workspace, int64_t capacity)
    : boxes(Columns<Box, Real>::take(workspace, capacity)),
      labels(workspace.take<int32_t>(capacity)),
      entries_(Columns<Entry, Real>::take(workspace, capacity)),
      keys_(workspace.take<uint64_t>(capacity)),
      spare_keys_(workspace.take<uint64_t>(capacity)) {
  int level = 0;
  for (int64_t width = divide_up(capacity, kTile);; width = divide_up(width, kTile), ++level) {
    present_[level] = workspace.take<uint32_t>(width);
    if (width <= 1) break;
    branches_[level] = Columns<Branch, Real>::take(workspace, width);
  }
}

// By label, then shape, then along a Z-order curve. A tile of mixed sizes would have a useless hull.
template <class Real> void BoxTree<Real>::sort_boxes(int64_t count, int32_t classes) {
  uint64_t* const keys = order_ = keys_;
  if (count <= kFewBoxes) {
    for (int64_t i = 0; i < count; ++i) keys[i] = i;
    return;
  }
  const int label_shift = max(bit_width(classes - 1) - 16, 0), label_bits = bit_width(classes - 1) - label_shift;
  const int wanted_bits = count <= 2048 ? 7 : max(bit_width(count) + 1, 18);             // one pass of the sort, or two
  const int cell_bits = max(min(wanted_bits - label_bits / 2, 28 - label_bits), 0) / 2;  // the key has 32 bits
  const Real *x1 = boxes.column(0), *y1 = boxes.column(1), *x2 = boxes.column(2), *y2 = boxes.column(3);
  const Axis<Real> x(x1, x2, count), y(y1, y2, count);
  const Cells<Real> across = x.cells(cell_bits), down = y.cells(cell_bits);
#pragma omp simd
  for (int32_t i = 0; i < int32_t(count); ++i) {
    const uint32_t shape = x.size_class(x1[i], x2[i]) << 2 | y.size_class(y1[i], y2[i]);
    keys[i] =
        uint64_t(shape << 2 * cell_bits | down.cell(y1[i], y2[i]) << 1 | across.cell(x1[i], x2[i])) << 32 | uint32_t(i);
  }
  if (classes > 1) {
    const int32_t* const label = labels;
    for (int64_t i = 0; i < count; ++i) keys[i] |= uint64_t(label[i] >> label_shift) << (36 + 2 * cell_bits);
  }
  order_ = sort_items(keys_, spare_keys_, count, 32);
  refine(boxes, order_, order_ == keys_ ? spare_keys_ : keys_, count, kMostRefinements);
}

template <class Real> void BoxTree<Real>::build(int64_t count, int32_t classes) {
  using Lanes = Batch<Real>;
  sort_boxes(count, classes);
  const Columns<Entry, Real> entries = entries_;
  const Columns<Box, Real> from = boxes, to{entries.data, entries.pitch};  // an Entry starts with its box
  const uint64_t* const order = order_;
  Real* const label = entries.column(5);
  for (int64_t i = count / kLanesOf<Real> * kLanesOf<Real>; i < round_up(count, kTile); i += kLanesOf<Real>) {
    entries.set(i, Entry<Lanes>{nowhere<Lanes>(), Lanes(0), Lanes(0)});
  }
  for (int64_t i = 0; i < count; ++i) to.set(i, from.at(int32_t(order[i])));
  if (classes > 1) {
    for (int64_t i = 0; i < count; ++i) label[i] = as_ordered_float(labels[int32_t(order[i])]);
  } else {
    memset(label, 0, count * sizeof(Real));
  }

  for (int64_t children = count, level = 0;; children = widths_[level++]) {
    const int64_t width = widths_[level] = divide_up(children, kTile);
    for (int64_t node = 0; node < width; ++node) {
      present_[level][node] = low_bits(children - node * kTile);
      const auto child = [&](int64_t i) {
        if (level) return branches_[level - 1].batch(i);
        const Box<Lanes> given = to.batch(i);
        const Box<Lanes> box = select_box(area(given) + poison(given) > Lanes(0), given, nowhere<Lanes>());
        entries.set(i, Entry<Lanes>{box, area(box), load(label + i)});
        return Branch<Lanes>{hull_of(box), load(label + i), load(label + i)};
      };
      Branch<Lanes> lanes = child(node * kTile);
      for (int i = kLanesOf<Real>; i < kTile; i += kLanesOf<Real>) lanes = merge(lanes, child(node * kTile + i));
      if (width > 1) branches_[level].set(node, merge_lanes(lanes));
    }
    depth_ = int(level);
    if (width <= 1) return;
    for (int64_t i = width; i < round_up(width, kTile); ++i) branches_[level].set(i, Branch<Real>::empty());
  }
}

template <class Real> bool BoxTree<Real>::find_vicinity(int32_t tile, Vicinity& vicinity) const {
  if (!depth_) return false;
  const auto own = splat(branches_[0].at(tile));
  const auto found = vicinity.branches.view();
  for (int i = 0; i < kTile; i += kLanesOf<Real>) found.set(i, Branch<Batch<Real>>::empty());
  int size = 0;
  descend(
      [&](const auto& others) {
        return overlaps(own.hull.box, others.hull.box) && others.min_label <= own.max_label &&
               others.max_label >= own.min_label;
      },
      [&](int32_t other) {
        if (size < kTile) vicinity.tiles[size] = other, found.set(size, branches_[0].at(other));
        ++size;
      });
  return (vicinity.size = size) <= kTile;
}

template class BoxTree<float>;
template class BoxTree<double>;

}  // namespace fastdet::FASTDET_ISA
