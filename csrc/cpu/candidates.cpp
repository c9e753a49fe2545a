#include "cpu/candidates.h"

#include "cpu/load.h"
#include "cpu/runtime.h"

namespace fastdet::FASTDET_ISA {
namespace {

// `batch_at(i)` gives the anchors from i on.
template <class BatchAt> FASTDET_INLINE void store(const AnchorTable& table, BatchAt batch_at) {
  const Columns<Anchor> to = table.anchors;
  for (int64_t group = 0; group < table.hulls.group_count; ++group) {
    table.hulls.set_group(group, [&](int64_t tile) {
      auto lanes = AnchorHull<Floats>::empty();
      for (int64_t i = tile * kTile; i < (tile + 1) * kTile; i += kLanes) {
        const Anchor<Floats> batch = batch_at(i);
        to.set(i, batch);
        lanes = merge(lanes, hull_of(batch));
      }
      return merge_lanes(lanes);
    });
  }
}

}  // namespace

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
  store(*this, [&](int64_t i) {
    return make_anchor(load(x + i), load(y + i), load(stride_x + i), load(stride_y + i), center_radius);
  });
}

void AnchorTable::fill_with_centers(const Tensor& boxes, BoxFormat format) const {
  const Columns<Box> stored{anchors.data, anchors.pitch};
  for (int64_t i = count / kLanes * kLanes; i < tiles * kTile; i += kLanes) stored.set(i, splat(Box<float>{}));
  load_boxes(boxes, 0, 0, count, stored);
  for (int64_t i = count; i < tiles * kTile; ++i) stored.column(0)[i] = kNaN;
  store(*this, [&](int64_t i) { return center_of(to_corners(stored.batch(i), format)); });
}

namespace {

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
