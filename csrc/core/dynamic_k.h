// The order in which boxes take anchors, and the record of who took which.
#pragma once

#include <type_traits>

#include "core/backend.h"

namespace fastdet {

// (not preferred, cost, index) packed into one integer: lower is better. Adding a penalty to the
// cost instead would round the cost away.
template <class Real> struct Ranking {
  using Bits = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  using Rank = std::conditional_t<sizeof(Real) == 4, uint64_t, unsigned __int128>;
  static constexpr int kCostBits = 8 * sizeof(Real), kIndexBits = 31;
  static constexpr Bits kSign = Bits(1) << (kCostBits - 1);
  static constexpr Rank kNone = ~Rank(0);

  // `cost` is not NaN.
  static FASTDET_INLINE Rank pack(bool preferred, Real cost, int32_t index) {
    const Bits bits = bit_cast<Bits>(cost + Real(0));  // adding 0 turns -0 into +0
    const Bits ordered = bits & kSign ? ~bits : bits | kSign;
    return (Rank(!preferred) << kCostBits | ordered) << kIndexBits | Rank(index);
  }

  static FASTDET_INLINE int32_t index(Rank rank) { return int32_t(rank & 0x7fffffff); }

  static FASTDET_INLINE Real cost(Rank rank) {
    const Bits ordered = Bits(rank >> kIndexBits);
    return bit_cast<Real>(ordered & kSign ? Bits(ordered ^ kSign) : Bits(~ordered));
  }

  // The highest cost with which a pair could still come before `rank`.
  static FASTDET_INLINE Real cost_limit(Rank rank, bool preferred) {
    const bool rank_preferred = !(rank >> (kCostBits + kIndexBits));
    if (rank == kNone || (preferred && !rank_preferred)) return Real(kInfinity);
    return preferred == rank_preferred ? cost(rank) : Real(kNaN);
  }
};

// `iou_sum` adds IoUs of at most 1, highest first.
FASTDET_INLINE int32_t dynamic_k(float iou_sum) { return iou_sum < 1 ? 1 : int32_t(iou_sum); }

// An anchor's claim is one of these, or the index of the one box that took it.
constexpr int32_t kUnclaimed = -1, kContested = -2;

// ---- dynamic_k_match, where the cost is the caller's own

template <class T> FASTDET_INLINE auto is_allowed(T cost) { return cost < T(kInfinity); }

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
