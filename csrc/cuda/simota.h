// What SimOTA's three kernels share.
#pragma once

#include "core/simota.h"
#include "cuda/scene.h"

namespace fastdet::cuda {

// [B, pitch], worked out by whichever block first needs them. Blocks that race write equal values.
struct ClassCache {
  float *miss_sums, *least_costs;
};

// The second kernel.
void claim_anchors(const Context& context, const Simota& op, const Scratch& scratch, const ClassCache& cache);

}  // namespace fastdet::cuda
