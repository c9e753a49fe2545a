// Hulls at two levels, so that a search looks at little besides what it finds.
#pragma once

#include "core/workspace.h"
#include "cpu/simd.h"

namespace fastdet::FASTDET_ISA {

// One for each tile of 32 items, and one for each group of 32 tiles. Both are padded with
// Hull::empty(). A `test` takes a batch of hulls; a group must pass if any of its tiles would.
template <template <class> class Hull> struct Hulls {
  int64_t tile_count, group_count;
  Columns<Hull> tiles, groups;

  static FASTDET_INLINE Hulls take(Workspace& workspace, int64_t items) {
    const int64_t tiles = divide_up(items, kTile), groups = divide_up(tiles, kTile);
    return {tiles, groups, Columns<Hull>::take(workspace, tiles), Columns<Hull>::take(workspace, groups)};
  }

  // Sets a group's hulls; `hull_of_tile(tile)` gives the Hull<float> of each of its tiles.
  template <class HullOfTile> FASTDET_INLINE void set_group(int64_t group, HullOfTile hull_of_tile) const {
    const int64_t first = group * kTile;
    for (int64_t tile = first; tile < first + kTile; ++tile)
      tiles.set(tile, tile < tile_count ? hull_of_tile(tile) : Hull<float>::empty());
    auto lanes = tiles.batch(first);
    for (int i = kLanes; i < kTile; i += kLanes) lanes = merge(lanes, tiles.batch(first + i));
    groups.set(group, merge_lanes(lanes));
    if (group + 1 < group_count) return;
    for (int64_t i = group_count; i < round_up(group_count, kLanes); ++i) groups.set(i, Hull<float>::empty());
  }

  template <class Test, class Visit> FASTDET_INLINE void for_each_group(Test test, Visit visit) const {
    for (int64_t first = 0; first < group_count; first += kLanes) {
      for_each_bit(bits_of(test(groups.batch(first))), [&](int i) { visit(first + i); });
    }
  }

  template <class Test> FASTDET_INLINE uint32_t tile_bits_in(int64_t group, Test test) const {
    return tile_bits([&](int i) { return test(tiles.batch(group * kTile + i)); });
  }

  template <class Test, class Visit> FASTDET_INLINE void for_each_tile(Test test, Visit visit) const {
    for_each_group(test, [&](int64_t group) {
      for_each_bit(tile_bits_in(group, test), [&](int i) { visit(group * kTile + i); });
    });
  }
};

}  // namespace fastdet::FASTDET_ISA
