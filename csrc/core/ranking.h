// One order for every selection, so that all back ends break ties alike.
#pragma once

#include <type_traits>

#include "core/maths.h"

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

  // Highest score first, and NaN last.
  static FASTDET_INLINE Rank by_score(Real score, int32_t index) {
    return pack(score == score, score == score ? -score : Real(0), index);
  }
  static FASTDET_INLINE Real score(Rank rank) { return Real(0) - cost(rank); }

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

}  // namespace fastdet
