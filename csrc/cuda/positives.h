// Sharing out an image's anchors and positives among threads, and adding up their losses in a fixed order.
#pragma once

#include "core/positives.h"
#include "cuda/memory.h"

namespace fastdet::cuda {

constexpr int kLossThreads = 256;

// A thread takes one anchor, and kLanesPerRow threads share one slot of the positives.
FASTDET_INLINE int64_t blocks_per_image(const Positives& positives) {
  return divide_up(max(positives.labels.size[2], positives.index.size[2] * kLanesPerRow), kLossThreads);
}

struct LossShare {
  int64_t image, anchor;
  bool has_anchor;
  Positive positive;

  FASTDET_DEVICE explicit LossShare(const Positives& positives) {
    const int32_t blocks = int32_t(blocks_per_image(positives)), block = int32_t(block_index());
    image = block / blocks;
    anchor = int64_t(block % blocks) * kLossThreads + thread_index();
    has_anchor = anchor < positives.labels.size[2];
    positive = read_positive(positives, image, anchor / kLanesPerRow);
  }

  // True in one of each positive's threads.
  FASTDET_DEVICE bool leads() const { return positive.anchor >= 0 && thread_index() % kLanesPerRow == 0; }

  // Calls `take(label, logit)` for this thread's share of its positive's classes.
  template <class Take> FASTDET_DEVICE void for_each_class(const Tensor& cls, Take take) const {
    if (positive.anchor < 0) return;
    for (int32_t first = thread_index() % kLanesPerRow; first < cls.size[2]; first += kClassesInFlight * kLanesPerRow) {
      const ClassRun run(cls, image, positive.anchor, first, kLanesPerRow, 0);
#pragma unroll
      for (int i = 0; i < kClassesInFlight; ++i) {
        if (i < run.count) take(first + i * kLanesPerRow, run.scores[i]);
      }
    }
  }
};

// Gives thread 0 the `merge` of every thread's record. The whole block calls this, once.
template <class Record> FASTDET_DEVICE Record merge_block(const Record& own) {
  auto& of_warp = shared<Record[kLossThreads / kWarp]>();
  Record merged = merge_lanes(own);
  if (lane_index() == 0) of_warp[warp_index()] = merged;
  sync_block();  // every warp has its sum
  for (int warp = 1; warp < kLossThreads / kWarp && thread_index() == 0; ++warp) merged = merge(merged, of_warp[warp]);
  return merged;
}

}  // namespace fastdet::cuda
