// What SimOTA's passes share on the CPU.
#pragma once

#include "core/simota.h"
#include "cpu/candidates.h"
#include "cpu/selection.h"

namespace fastdet::FASTDET_ISA {

// One image, between the passes.
struct Scene {
  int64_t image;
  int32_t boxes;            // those that take part; the next three list them in order
  Columns<Target> targets;  // padded with no_target()
  int32_t *labels, *gt_index;
  uint32_t* usable;          // a word a tile: in the pool, with a finite prediction
  Columns<Box> predictions;  // nowhere() unless usable; unset in a tile with none
  Hulls<BoxHull> hulls;
  int32_t* claims;  // they count boxes as `targets` does
};

// What is known so far of each anchor's class scores, in one image. Each thread has its own.
class ClassCache {
 public:
  ClassCache() = default;
  ClassCache(Workspace& workspace, const Simota& op);

  void switch_to(int64_t image);

  // Works out these anchors' miss sums. `obj` holds their objectness, padded to a whole batch.
  void fold(const int32_t* anchors, const float* obj, int count);

  // Negative until folded.
  FASTDET_INLINE float miss_sum(int32_t anchor) const { return miss_sums_[anchor]; }

  // For each anchor, below its weighted class cost for every label. Folding tightens it.
  const float* least_costs();

  // Counts a look at an anchor that its miss sum might have spared. True once that would have paid.
  FASTDET_INLINE bool is_worth_folding(int32_t anchor) {
    return miss_sums_[anchor] < 0 && (miss_sums_[anchor] -= 1) < patience_;
  }

 private:
  template <bool FromLogits, bool HasObjectness> ClassFold<float> fold_row(int32_t anchor, float objectness) const;

  const Simota* op_;
  int64_t image_;
  float *miss_sums_, *least_costs_;
  bool has_least_costs_;
  float patience_;
};

// The second pass, box by box. Each thread has its own.
class alignas(64) BoxMatcher {
 public:
  BoxMatcher() = default;
  BoxMatcher(Workspace& workspace, const Simota& op, const AnchorTable& table);

  // Finds the box's k, and claims its k best anchors.
  void match(const Scene& scene, int32_t box);

 private:
  struct Shortlist;

  int64_t list_preferred(int64_t first_tile, Shortlist& list) const;
  int32_t find_k(const Shortlist& preferred);
  void borrow(Shortlist& list);
  void rank(Shortlist& list, bool preferred);

  const Simota* op_;
  const AnchorTable* table_;
  const Scene* scene_;
  Truth truth_;
  HighestValues highest_;
  BestRanks<float> best_;
  ClassCache classes_;
  float* iou_bounds_;  // of each tile in the groups that find_k looks at
  int64_t best_tile_;  // where that bound is highest; may be -1
};

// The third pass: the box that wins each of a tile's `contested` anchors (simota_contest.cpp).
void settle_contests(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t tile, uint32_t contested);

}  // namespace fastdet::FASTDET_ISA
