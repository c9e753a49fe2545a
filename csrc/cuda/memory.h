// Reading and filling that several kernels need.
#pragma once

#include "cuda/device.h"

namespace fastdet::cuda {

constexpr int kClassesInFlight = 10;  // loads that a thread starts before it waits for one
constexpr int kLanesPerRow = 8;       // which read a full 32-byte sector of float32 at a time

// Every `step`-th class score of an anchor from `first` on: `count` of them, then `filler`.
struct ClassRun {
  int32_t anchor, first, step, count;
  float scores[kClassesInFlight];

  FASTDET_DEVICE ClassRun(const Tensor& cls, int64_t image, int32_t anchor, int32_t first, int32_t step, float filler)
      : anchor(anchor), first(first), step(step), count((int32_t(cls.size[2]) - first + step - 1) / step) {
    for (float& score : scores) score = filler;
    read_run(cls, offset_of(cls, image, anchor, first), step * cls.stride[2], scores, count);
  }
};

// Each lane that `wants` it gets the Fold of its anchor's classes; `add(fold, run, extra)` takes in some of them.
template <class Fold, class Add>
FASTDET_DEVICE Fold fold_classes(const Tensor& cls, int64_t image, bool wants, int32_t anchor, float filler,
                                 float own_extra, Add add) {
  constexpr int kRowsPerWarp = kWarp / kLanesPerRow;
  Fold result = Fold::empty();
  for (uint32_t pending = ballot(wants); pending;) {
    const int turn = pending >> lane_index() & 1 ? bits_before_lane(pending) : kRowsPerWarp;
    int owner = -1;
    for (int group = 0; group < kRowsPerWarp; ++group, pending &= pending - 1) {
      if (group == lane_index() / kLanesPerRow) owner = lowest_bit(pending);
    }
    const int32_t row = shuffle(anchor, max(owner, 0));
    const float extra = shuffle(own_extra, max(owner, 0));

    Fold fold = Fold::empty();
    for (int32_t first = lane_index() % kLanesPerRow; owner >= 0 && first < cls.size[2];
         first += kClassesInFlight * kLanesPerRow)
      add(fold, ClassRun(cls, image, row, first, kLanesPerRow, filler), extra);
    fold = merge_lanes<kLanesPerRow>(fold);
    fold = shuffle(fold, turn * kLanesPerRow);
    if (turn < kRowsPerWarp) result = fold;
  }
  return result;
}

void fill(const Context& context, int32_t* values, int64_t count, int32_t value);

}  // namespace fastdet::cuda
