// A spatial index for NMS: boxes in tiles of 32 neighbours, under a tree of hulls 32 wide.
//
// The order of the boxes is only a heuristic. The hulls are exact, so a poor order costs only time.
#pragma once

#include "core/nms.h"
#include "core/workspace.h"
#include "cpu/simd.h"

namespace fastdet::FASTDET_ISA {

// Exact, and in the same order, for numbers below 2^30: so that integers can share a batch with boxes.
FASTDET_INLINE float as_ordered_float(int32_t number) { return bit_cast<float>(number + 0x00800000); }

template <class T> struct Entry {
  Box<T> box;  // nowhere() unless it can overlap another
  T area, label;

  FASTDET_INLINE Shape<T> shape() const { return {box, area, T(0)}; }
};

template <class T> struct Branch {
  BoxHull<T> hull;
  T min_label, max_label;

  static FASTDET_INLINE Branch empty() { return {BoxHull<T>::empty(), T(kInfinity), T(0)}; }
};

template <class T> FASTDET_INLINE Branch<T> merge(const Branch<T>& a, const Branch<T>& b) {
  return {merge(a.hull, b.hull), min(a.min_label, b.min_label), max(a.max_label, b.max_label)};
}

// A box has an index, as it came, and a position, in the tree.
template <class Real> class BoxTree {
 public:
  BoxTree() = default;
  BoxTree(Workspace& workspace, int64_t capacity);

  // For the caller to fill before build(), by index.
  Columns<Box, Real> boxes;
  int32_t* labels;

  // Labels are below `classes`; with one class they are not read.
  void build(int64_t count, int32_t classes);

  FASTDET_INLINE int64_t tiles() const { return widths_[0]; }
  FASTDET_INLINE int32_t index_at(int64_t position) const { return int32_t(order_[position]); }
  FASTDET_INLINE const Columns<Entry, Real>& entries() const { return entries_; }

  // A bit for each of the tile's boxes that has not been removed.
  FASTDET_INLINE uint32_t present(int64_t tile) const { return present_[0][tile]; }

  FASTDET_INLINE void remove(int64_t tile, uint32_t bits) {
    for (int level = 0; !(present_[level][tile] &= ~bits) && level < depth_; ++level)
      bits = 1u << tile % kTile, tile /= kTile;
  }

  // Calls `visit(tile)` wherever a present box of the same label may have an IoU above `threshold`.
  template <class Visit> FASTDET_INLINE void search(const Entry<Batch<Real>>& near, Real threshold, Visit visit) const {
    descend([&](const auto& branches) { return may_match(near, branches, threshold); }, visit);
  }

  // The tiles that one tile overlaps. Its boxes need search only those, and not the whole tree.
  struct Vicinity {
    int size;
    int32_t tiles[kTile];
    LocalColumns<Branch, Real, kTile> branches;
  };

  // False if there are too many.
  bool find_vicinity(int32_t tile, Vicinity& vicinity) const;

  template <class Visit>
  FASTDET_INLINE void search(Vicinity& vicinity, const Entry<Batch<Real>>& near, Real threshold, Visit visit) const {
    uint32_t found = 0;
    for (int i = 0; i < vicinity.size; i += kLanesOf<Real>)
      found |= bits_of(may_match(near, vicinity.branches.view().batch(i), threshold)) << i;
    for_each_bit(found, [&](int i) { visit(vicinity.tiles[i]); });
  }

 private:
  static FASTDET_INLINE auto may_match(const Entry<Batch<Real>>& near, const Branch<Batch<Real>>& branches,
                                       Real threshold) {
    return may_exceed(near.box, branches.hull, Batch<Real>(threshold)) && branches.min_label <= near.label &&
           branches.max_label >= near.label;
  }

  template <class Test, class Visit> FASTDET_INLINE void descend(Test test, Visit visit) const {
    if (!depth_) return visit(0);
    struct Node {
      int32_t level, index;
    } stack[kMostLevels * kTile];
    stack[0] = {depth_, 0};
    for (int size = 1; size;) {
      const Node node = stack[--size];
      const auto& children = branches_[node.level - 1];
      const int32_t first = node.index * kTile;
      const uint32_t found =
          present_[node.level][node.index] & tile_bits<Real>([&](int i) { return test(children.batch(first + i)); });
      if (node.level == 1) {
        for_each_bit(found, [&](int i) { visit(first + i); });
      } else {
        for_each_bit(found, [&](int i) { stack[size++] = {node.level - 1, first + i}; });
      }
    }
  }

  static constexpr int kMostLevels = 6;  // 32^6 boxes

  void sort_boxes(int64_t count, int32_t classes);

  int depth_;                       // of the root; tiles are level 0
  int64_t widths_[kMostLevels];     // the nodes of each level
  uint32_t* present_[kMostLevels];  // for each node, a bit a child
  Columns<Branch, Real> branches_[kMostLevels];
  Columns<Entry, Real> entries_;
  uint64_t *keys_, *spare_keys_, *order_;
};

}  // namespace fastdet::FASTDET_ISA
