#include "cpu/candidates.h"

#include "cpu/load.h"
#include "cpu/runtime.h"

namespace fastdet::FASTDET_ISA {

void AnchorTable::fill(const Tensor& from, float center_radius) const {
  // A row of three reads as a box whose fourth number is the next row's first, which goes unused.
  const bool one_stride = from.size[2] == 3;
  const int64_t as_boxes = !one_stride                                  ? count
                           : from.stride[2] == 1 && from.stride[1] == 3 ? max<int64_t>(count - 1, 0) / kTile * kTile
                                                                        : 0;
  const Columns<Box> stored{anchors.data, anchors.pitch};
  for (int64_t i = count / kLanes * kLanes; i < tiles * kTile; i += kLanes) stored.set(i, splat(Box<float>{}));
  load_boxes(from, 0, 0, as_boxes, stored);
  for (int k = 0; k < 3; ++k)
    load_run(from, offset_of(from, 0, as_boxes, k), from.stride[1], count - as_boxes, 0.0f,
             stored.column(k) + as_boxes);
  for (int64_t i = count; i < tiles * kTile; ++i) stored.column(0)[i] = kNaN;

  const float *x = stored.column(0), *y = stored.column(1), *stride_x = stored.column(2),
              *stride_y = stored.column(one_stride ? 2 : 3);
  const Columns<Anchor> to = anchors;
  for (int64_t group = 0; group < hulls.group_count; ++group) {
    hulls.set_group(group, [&](int64_t tile) {
      auto lanes = AnchorHull<Floats>::empty();
      for (int64_t i = tile * kTile; i < (tile + 1) * kTile; i += kLanes) {
        const auto batch = make_anchor(load(x + i), load(y + i), load(stride_x + i), load(stride_y + i), center_radius);
        to.set(i, batch);
        lanes = merge(lanes, hull_of(batch));
      }
      return merge_lanes(lanes);
    });
  }
}

namespace {

// Spreads each bit over a byte (little-endian).
FASTDET_INLINE void store_bools(uint32_t bits, int64_t count, bool* to) {
  uint64_t bytes[kTile / 8];
  for (int i = 0; i < kTile / 8; ++i) {
    const uint64_t own_bit = (bits >> 8 * i & 0xff) * 0x0101010101010101ull & 0x8040201008040201ull;
    bytes[i] = (own_bit + 0x7f7f7f7f7f7f7f7full) >> 7 & 0x0101010101010101ull;
  }
  count >= kTile ? memcpy(to, bytes, kTile) : memcpy(to, bytes, count);
}

// `test` takes a batch of anchors or of hulls.
template <class Test> FASTDET_INLINE void write_mask(const AnchorTable& table, Test test, bool* row) {
  memset(row, 0, table.count);
  table.hulls.for_each_tile(test, [&](int64_t tile) {
    store_bools(table.anchor_bits(tile, test), table.count - tile * kTile, row + tile * kTile);
  });
}

}  // namespace

void candidate_masks(const Context& context, const CandidateMasks& op) {
  const int64_t anchors = op.anchors.size[1], boxes = op.gt_boxes.size[1], rows = op.gt_boxes.size[0] * boxes;
  if (!anchors || !rows) return;
  AnchorTable table;
  Workspace::carve(context, [&](Workspace& workspace) { table = AnchorTable::take(workspace, anchors); });
  table.fill(op.anchors, op.center_radius);
  parallel_ranges(context.threads, rows, divide_up(1 << 18, anchors), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const auto target = splat(read_target(op.gt_boxes, Tensor{}, op.format, row / boxes, row % boxes));
      write_mask(table, [&](const auto& where) { return in_box(where, target); }, op.in_box + row * anchors);
      write_mask(table, [&](const auto& where) { return in_center(where, target); }, op.in_center + row * anchors);
    }
  });
}

}  // namespace fastdet::FASTDET_ISA
