// Per-box selection on the CPU: the highest values, the best ranks, and the claims on anchors.
#pragma once

#include "core/dynamic_k.h"
#include "core/workspace.h"
#include "cpu/simd.h"

namespace fastdet::FASTDET_ISA {

// The `count` highest of a stream of values. They are buffered and ordered by counting, since
// sorted insertion would mispredict a branch on nearly every one.
class HighestValues {
 public:
  HighestValues() = default;

  FASTDET_INLINE HighestValues(Workspace& workspace, int32_t most)
      : values_(workspace.take<float>(2 * int64_t(most) + 3 * kTile)),
        sorted_(workspace.take<float>(int64_t(most) + 1)) {}

  // As if `count` copies of `floor` had been pushed.
  FASTDET_INLINE void reset(int32_t count, float floor) { count_ = count, size_ = 0, floor_ = floor; }

  // Values up to this one change nothing.
  FASTDET_INLINE float floor() const { return floor_; }

  // Takes the values of a tile that `bits` marks, all above floor().
  FASTDET_INLINE void push(uint32_t bits, const float* tile) {
    float* end = values_ + size_;
    for_each_bit(bits, [&](int i) { *end++ = tile[i]; });
    size_ = end - values_;
    if (size_ >= 2 * int64_t(count_) + 4) settle();
  }

  // Adds them up, highest first.
  FASTDET_INLINE float sum() {
    settle();
    float total = 0;
    for (int32_t i = 0; i < count_; ++i) total += sorted_[i];
    return total;
  }

 private:
  void settle();

  float *values_, *sorted_;
  int64_t size_;
  int32_t count_;
  float floor_;
};

// Records that `box` takes an anchor. The outcome is the same in whatever order boxes come.
FASTDET_INLINE void claim_anchor(int32_t* claim, int32_t box) {
  int32_t expected = kUnclaimed;
  if (!__atomic_compare_exchange_n(claim, &expected, box, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    __atomic_store_n(claim, kContested, __ATOMIC_RELAXED);
  }
}

// The `count` lowest of a stream of ranks, in order.
template <class Real> class BestRanks {
 public:
  using Order = Ranking<Real>;
  using Rank = typename Order::Rank;

  BestRanks() = default;
  FASTDET_INLINE BestRanks(Workspace& workspace, int32_t most) : ranks_(workspace.take<Rank>(most)) {}

  FASTDET_INLINE void reset(int32_t count) { count_ = count, size_ = 0, worst_ = Order::kNone; }
  FASTDET_INLINE int32_t missing() const { return count_ - size_; }

  // Pairs that cost more than this cannot enter.
  FASTDET_INLINE Real cost_limit(bool preferred) const { return Order::cost_limit(worst_, preferred); }

  // Nor can those that cost just that, from this anchor on.
  FASTDET_INLINE int32_t worst_index() const { return Order::index(worst_); }

  FASTDET_INLINE void offer(bool preferred, Real cost, int32_t anchor) {
    const Rank rank = Order::pack(preferred, cost, anchor);
    if (rank >= worst_) return;
    int32_t slot = size_ < count_ ? size_++ : size_ - 1;
    for (; slot > 0 && ranks_[slot - 1] > rank; --slot) ranks_[slot] = ranks_[slot - 1];
    ranks_[slot] = rank;
    if (size_ == count_) worst_ = ranks_[size_ - 1];
  }

  FASTDET_INLINE int32_t size() const { return size_; }
  FASTDET_INLINE Rank operator[](int32_t place) const { return ranks_[place]; }

  FASTDET_INLINE void claim(int32_t* claims, int32_t box) const {
    for (int32_t i = 0; i < size_; ++i) claim_anchor(claims + Order::index(ranks_[i]), box);
  }

 private:
  Rank* ranks_;
  Rank worst_;
  int32_t count_, size_;
};

template <class T> FASTDET_INLINE void fill_minus_one(T* to, int64_t count) {
  if (count) memset(to, 0xff, count * sizeof(T));  // an empty tensor has no address
}

FASTDET_INLINE void clear_claims(int32_t* claims, int64_t count) {
  static_assert(kUnclaimed == -1);
  fill_minus_one(claims, count);
}

// Which of a tile's claims are `value`.
FASTDET_INLINE uint32_t claim_bits(const int32_t* tile, int32_t value) {
  return tile_bits([&](int i) { return xsimd::batch_bool_cast<float>(load(tile + i) == Batch<int32_t>(value)); });
}

FASTDET_INLINE void write_background(const Matches& out, int64_t first_row, int64_t count) {
  fill_minus_one(out.gt_index + first_row, count);
  memset(out.iou + first_row, 0, count * sizeof(float));
  memset(out.foreground + first_row, 0, count);
}

}  // namespace fastdet::FASTDET_ISA
