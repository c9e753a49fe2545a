// A logit's softplus and sigmoid, from one exp.
#pragma once

#include "core/maths.h"

namespace fastdet {

template <class T> struct Logit {
  T softplus, sigmoid;

  FASTDET_INLINE explicit Logit(T x) {
    const T small = exp(-abs(x));
    softplus = at_least(x, T(0)) + log(T(1) + small);
    sigmoid = select(x > T(0), T(1), small) / (T(1) + small);
  }

  // The focal loss, with a gamma of 2, against a target of 0. A logit of -inf costs nothing, so it pads a row.
  FASTDET_INLINE T miss() const { return softplus * (sigmoid * sigmoid); }
};

}  // namespace fastdet
