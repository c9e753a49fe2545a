// Reading and filling that several kernels need.
#pragma once

#include "cuda/device.h"

namespace fastdet::cuda {

// Every Step-th class score of an anchor from `first` on; `filler` past the last class.
template <int Step, int N>
FASTDET_DEVICE void read_classes(const Tensor& cls, int64_t image, int64_t anchor, int64_t first, float filler,
                                 float (&scores)[N]) {
  for (float& score : scores) score = filler;
  if (first + (N - 1) * Step < cls.size[2])
    return read_run(cls, offset_of(cls, image, anchor, first), Step * cls.stride[2], scores);
#pragma unroll
  for (int i = 0; i < N - 1; ++i) {
    if (first + i * Step < cls.size[2]) scores[i] = element<float>(cls, image, anchor, first + i * Step);
  }
}

// Each lane that `wants` it gets the Fold of its anchor's classes; `add(fold, scores, extra)` takes in N
// of them. Eight lanes read one row: a full 32-byte sector of float32 at a time.
template <class Fold, int N, class Add>
FASTDET_DEVICE Fold fold_classes(const Tensor& cls, int64_t image, bool wants, int32_t anchor, float filler,
                                 float own_extra, Add add) {
  constexpr int kLanesPerRow = 8, kRowsPerWarp = kWarp / kLanesPerRow;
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
    for (int64_t first = lane_index() % kLanesPerRow; owner >= 0 && first < cls.size[2]; first += N * kLanesPerRow) {
      float scores[N];
      read_classes<kLanesPerRow>(cls, image, row, first, filler, scores);
      add(fold, scores, extra);
    }
    fold = merge_lanes<kLanesPerRow>(fold);
    fold = shuffle(fold, turn * kLanesPerRow);
    if (turn < kRowsPerWarp) result = fold;
  }
  return result;
}

void fill(const Context& context, int32_t* values, int64_t count, int32_t value);

}  // namespace fastdet::cuda
