// How many anchors a box takes, and the record of who took which.
#pragma once

#include "core/backend.h"
#include "core/ranking.h"

namespace fastdet {

// `iou_sum` adds IoUs of at most 1, highest first.
FASTDET_INLINE int32_t dynamic_k(float iou_sum) { return iou_sum < 1 ? 1 : int32_t(iou_sum); }

// An anchor's claim is one of these, or the index of the one box that took it.
constexpr int32_t kUnclaimed = -1, kContested = -2;

template <class T> FASTDET_INLINE auto is_allowed(T cost) { return cost < T(kInfinity); }

// ---- dynamic_k_match, where the cost is the caller's own

// Writes an anchor's result, after settling any contest for it.
template <class Real> FASTDET_INLINE void write_claim(const DynamicK& op, int64_t image, int64_t anchor, int32_t box) {
  if (box == kContested) {
    auto best = Ranking<Real>::kNone;
    for (int32_t rival = 0; rival < op.cost.size[1]; ++rival) {
      const Real cost = element<Real>(op.cost, image, rival, anchor);
      const bool preferred = op.preferred.data && element<bool>(op.preferred, image, rival, anchor);
      if (is_allowed(cost)) best = min(best, Ranking<Real>::pack(preferred, cost, rival));
    }
    box = Ranking<Real>::index(best);
  }
  write_match(op.matches, image * op.cost.size[2] + anchor, box,
              box < 0 ? 0 : element<float>(op.iou, image, box, anchor));
}

}  // namespace fastdet
