// Per-box selection on the GPU: a block finds a box's best ranks, and claims their anchors.
#pragma once

#include "core/dynamic_k.h"
#include "cuda/device.h"

namespace fastdet::cuda {

constexpr int kBoxWarps = 4, kBoxThreads = kBoxWarps * kWarp;

// The `count` lowest ranks from `least` on that one warp has seen. Lane i holds the i-th.
template <class Real> class WarpBest {
 public:
  using Order = Ranking<Real>;
  using Rank = typename Order::Rank;

  FASTDET_DEVICE WarpBest(int count, Rank least) : count_(count), least_(least) {}

  // Pairs that cost more than this cannot enter.
  FASTDET_DEVICE Real cost_limit(bool preferred) const { return Order::cost_limit(worst_, preferred); }
  FASTDET_DEVICE Rank own() const { return own_; }

  // Every lane calls this; those with `valid` offer a pair.
  FASTDET_DEVICE void offer(bool valid, bool preferred, Real cost, int32_t anchor) {
    const Rank rank = Order::pack(preferred, cost, anchor);
    uint32_t pending = ballot(valid && rank >= least_ && rank < worst_);
    if (!pending) return;
    for (; pending; pending &= pending - 1) {
      const Rank incoming = shuffle(rank, lowest_bit(pending)), before = shuffle(own_, lane_index() + kWarp - 1);
      if (incoming < own_) own_ = lane_index() > 0 && incoming < before ? before : incoming;
    }
    worst_ = shuffle(own_, count_ - 1);
  }

 private:
  int count_;
  Rank least_, own_ = Order::kNone, worst_ = Order::kNone;
};

template <class Rank> struct MergeSpace {
  Rank lists[kBoxWarps][kWarp], merged[kWarp];
};

// Finds the block's `count` lowest ranks and returns how many there are. In `scan(WarpBest&)` the
// warps offer each pair once between them; then every thread gets `take(ranks, size)`, best first.
// A warp holds 32 ranks, so a higher count takes further rounds of both.
template <class Real, class Scan, class Take> FASTDET_DEVICE int32_t select_best(int32_t count, Scan scan, Take take) {
  using Rank = typename Ranking<Real>::Rank;
  auto& space = shared<MergeSpace<Rank>>();
  Rank least = 0;
  int32_t found = 0;
  while (found < count) {
    const int wanted = min(count - found, kWarp);
    WarpBest<Real> best(wanted, least);
    scan(best);
    space.lists[warp_index()][lane_index()] = best.own();
    sync_block();  // every list is written, and the last round's ranks are no longer read

    int place = 0, size = 0;
    for (int i = 0; i < wanted; ++i) {
      for (const auto& list : space.lists) place += list[i] < best.own(), size += list[i] != Ranking<Real>::kNone;
    }
    size = min(size, wanted);
    if (lane_index() < wanted && place < size) space.merged[place] = best.own();
    sync_block();  // the ranks are merged

    take(space.merged, size);
    found += size;
    if (size < wanted) break;
    least = space.merged[size - 1] + 1;
  }
  return found;
}

// The k of a box whose `scan(WarpBest<float>&)` calls offer_iou for each of its pairs.
template <class Scan> FASTDET_DEVICE int32_t find_k(int32_t topk, Scan scan) {
  float sum = 0;
  select_best<float>(topk, scan, [&](const Ranking<float>::Rank* ranks, int size) {
    for (int i = 0; i < size; ++i) sum -= Ranking<float>::cost(ranks[i]);
  });
  return dynamic_k(sum);
}

FASTDET_DEVICE void offer_iou(WarpBest<float>& highest, float iou, int32_t anchor) {
  highest.offer(iou > 0, true, -iou, anchor);
}

// Records that `box` takes an anchor, and tells whether it was the first to.
FASTDET_DEVICE bool claim(int32_t* slot, int32_t box) {
  if (atomic_compare_exchange(slot, kUnclaimed, box) == kUnclaimed) return true;
  atomic_exchange(slot, kContested);
  return false;
}

}  // namespace fastdet::cuda
