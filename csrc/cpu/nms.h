// Greedy NMS without sorting by score first.
//
// A box that outranks every remaining box that it overlaps is certain to be kept. So from any box,
// climb to its best neighbour until there is none better; keep that one and remove its neighbours.
// A box starts a climb at most once, boxes are visited in spatial order, and only the kept are sorted.
#pragma once

#include "cpu/box_tree.h"

namespace fastdet::FASTDET_ISA {

template <class Real, class Rank> class Suppressor {
 public:
  Suppressor() = default;
  Suppressor(Workspace& workspace, int64_t capacity);

  BoxTree<Real> tree;  // the caller fills its boxes and labels

  struct Kept {
    const Rank* ranks;  // best first
    int64_t count;
  };

  // `ranks` goes by index. `count` is above 0.
  Kept run(const Rank* ranks, int64_t count, int32_t classes, IouKind kind, Real threshold);

 private:
  struct Neighbours {
    int32_t tile;
    uint32_t bits;
  };

  template <IouKind Kind> void mark_kept(const Rank* ranks, Real threshold);

  int32_t* climb_;  // positions, each outranked by the next
  Neighbours* neighbours_;
  uint32_t* is_kept_;  // a bit for each index
  Rank *kept_, *spare_;
};

}  // namespace fastdet::FASTDET_ISA
