// Greedy NMS without sorting by score first. Two methods share the work:
//
// Sweeps. Keep the best box and test all the others against it. Nothing is faster while each kept
// box removes a good share of them.
//
// Climbs, for what is left. A box that outranks every remaining box that it overlaps is certain to be
// kept. So from any box, climb to its best neighbour until there is none better; keep that one and
// remove its neighbours. No box is climbed to twice, boxes are visited in spatial order, and only the
// kept are sorted.
#pragma once

#include "cpu/box_tree.h"

namespace fastdet::FASTDET_ISA {

template <class Real, class Rank> class Suppressor {
 public:
  Suppressor() = default;
  Suppressor(Workspace& workspace, int64_t capacity);

  // For the caller to fill by index, before each run: `ranks`, and the tree's boxes and labels.
  BoxTree<Real> tree;
  Rank* ranks;

  // Returns how many are kept, and leaves their ranks in `kept`, best first. `count` is above 0.
  int64_t run(int64_t count, int32_t classes, IouKind kind, Real threshold);

  Rank* kept;

 private:
  struct Neighbours {
    int32_t tile;
    uint32_t bits;
  };

  template <IouKind Kind> int64_t sweep(int64_t& count, Real threshold);
  template <IouKind Kind> void climb(Real threshold);

  Real* priorities_;  // the leading bits of the ranks; infinite once a sweep has dealt with a box
  int32_t* path_;     // positions, each outranked by the next
  Neighbours* neighbours_;
  uint32_t* is_kept_;  // a bit for each index
};

}  // namespace fastdet::FASTDET_ISA
