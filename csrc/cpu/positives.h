// Walking an image's positives, and rows of logits, a SIMD batch at a time.
#pragma once

#include "core/positives.h"
#include "cpu/load.h"

namespace fastdet::FASTDET_ISA {

// Calls `visit(positives, count)` with up to kLanes at a time, in order.
template <class Visit> FASTDET_INLINE void for_each_batch_of(const Positives& all, int64_t image, Visit visit) {
  Positive positives[kLanes];
  int count = 0;
  for (int64_t slot = 0; slot < all.index.size[2]; ++slot) {
    positives[count] = read_positive(all, image, slot);
    count += positives[count].anchor >= 0;
    if (count == kLanes) visit(positives, count), count = 0;
  }
  if (count) visit(positives, count);
}

// The lanes beyond `count` repeat the last record, so that they hold ordinary numbers.
template <template <class> class Record, class Read> FASTDET_INLINE Record<Floats> read_batch(int count, Read read) {
  LocalColumns<Record, float, kLanes> local;
  for (int lane = 0; lane < count; ++lane) local.view().set(lane, read(lane));
  for (int lane = count; lane < kLanes; ++lane) local.view().set(lane, local.view().at(count - 1));
  return local.view().batch(0);
}

template <template <class> class Record> FASTDET_INLINE Record<float> lane_of(const Record<Floats>& batch, int lane) {
  return make_record<Record>([&](size_t i) { return field(batch, i).data[lane]; });
}

// The cross-entropies of the logits along the last dimension, at logits[i, j].
class BceRow {
 public:
  static constexpr int kRun = 256;

  FASTDET_INLINE BceRow(const Tensor& logits, int64_t i, int64_t j) : logits_(logits), i_(i), j_(j) {}

  // `set_targets(first, count, targets)` gives a run's targets, which start as 0.
  template <class SetTargets> FASTDET_INLINE float sum(SetTargets set_targets) const {
    float total = 0;
    for_each_run(set_targets, [&](int64_t, int count, const float* logits, float* targets) {
      Floats sums(0);
      for (int c = 0; c < count; c += kLanes) {
        const Floats losses = bce_term(load(logits + c), load(targets + c)).loss;
        sums += c + kLanes <= count ? losses : select(mask_of(low_bits(count - c)), losses, Floats(0));
      }
      total += reduce_add(sums);
    });
    return total;
  }

  template <class SetTargets>
  FASTDET_INLINE void store_gradient(SetTargets set_targets, float factor, const Tensor& gradient) const {
    for_each_run(set_targets, [&](int64_t first, int count, const float* logits, float* targets) {
      for (int c = 0; c < count; c += kLanes)
        (bce_term(load(logits + c), load(targets + c)).slope * factor).store_unaligned(targets + c);
      store_run(gradient, offset_of(gradient, i_, j_, first), targets, count);
    });
  }

 private:
  template <class SetTargets, class Use> FASTDET_INLINE void for_each_run(SetTargets set_targets, Use use) const {
    for (int64_t first = 0; first < logits_.size[2]; first += kRun) {
      const int count = int(min<int64_t>(kRun, logits_.size[2] - first));
      float scratch[kRun], targets[kRun];
      memset(targets, 0, round_up(count, kLanes) * sizeof(float));
      set_targets(first, count, targets);
      use(first, count, view_run(logits_, offset_of(logits_, i_, j_, first), logits_.stride[2], count, 0.0f, scratch),
          targets);
    }
  }

  const Tensor& logits_;
  int64_t i_, j_;
};

}  // namespace fastdet::FASTDET_ISA
