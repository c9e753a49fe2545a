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
  uint32_t* usable;               // a word a tile: in the pool, with a finite prediction
  Columns<Box> predictions;       // nowhere() unless usable; unset in a tile with none
  Columns<PredictionHull> hulls;  // one a tile
  int32_t* claims;                // they count boxes as `targets` does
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
  void fold_classes(const int32_t* anchors, const float* obj, int count);

  const Simota* op_;
  const AnchorTable* table_;
  const Scene* scene_;
  Truth truth_;
  HighestValues highest_;
  BestRanks<float> best_;
  float* iou_bounds_;  // of each tile, for this box
  int64_t best_tile_;  // where that bound is highest
  // For each anchor, worked out on demand and kept while the image stays the same.
  int64_t cached_image_;
  float *miss_sums_, *least_class_costs_;
};

}  // namespace fastdet::FASTDET_ISA
