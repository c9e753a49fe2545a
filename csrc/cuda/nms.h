// The steps of greedy NMS on a chunk of sorted boxes, a thread for each box.
#pragma once

#include "core/nms.h"
#include "cuda/device.h"

namespace fastdet::cuda {

template <class Real> struct alignas(16) Entry {
  Box<Real> box;
  int64_t label;
};

template <class Real> struct Rivalry {
  IouKind kind;
  Real threshold;

  // Which of a warp's worth of `others`, `among` those bits, would suppress `own`. Without All, at most one.
  template <bool All>
  FASTDET_DEVICE uint32_t rivals(const Entry<Real>* others, uint32_t among, const Entry<Real>& own) const {
    if (!among) return 0;
    // Most pairs are apart. Finding them without a branch lets the loads overlap.
    uint32_t touching = 0, found = 0;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) {
      const Entry<Real> other = others[i];
      touching |= uint32_t((other.label == own.label) & overlaps(other.box, own.box)) << i;
    }
    for (touching &= among; touching && (All || !found); touching &= touching - 1) {
      const int i = lowest_bit(touching);
      const auto a = shape_of<IouKind::Iou>(others[i].box), b = shape_of<IouKind::Iou>(own.box);
      found |= uint32_t(suppresses(a, b, kind, threshold)) << i;
    }
    return found;
  }
};

// A list that a whole block adds to. Every thread holds the count.
template <int Warps> struct KeptList {
  int64_t* values;
  int64_t count, limit;

  // Appends the survivors of one warp, of which `rivals` are each lane's earlier ones, and gives them to all.
  FASTDET_DEVICE uint32_t settle(int warp, bool alive, uint32_t rivals, int64_t value) {
    auto& survivors = shared<uint32_t[Warps]>();
    if (warp == warp_index()) {
      // Each round settles at least one more lane, and greedy NMS is the only fixed point.
      uint32_t bits = ballot(alive);
      for (uint32_t last = 0; bits != last;) last = bits, bits = ballot(alive && !(rivals & last));
      const int64_t slot = count + bits_before_lane(bits);
      if (bits >> lane_index() & 1 && slot < limit) values[slot] = value;
      if (lane_index() == 0) survivors[warp] = bits;
    }
    sync_block();  // this warp's survivors are known
    count = min(count + count_bits(survivors[warp]), limit);
    return survivors[warp];
  }
};

}  // namespace fastdet::cuda
