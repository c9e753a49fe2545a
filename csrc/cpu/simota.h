// What SimOTA's passes share on the CPU.
#pragma once

#include "core/simota.h"
#include "cpu/highest_ious.h"

namespace fastdet::FASTDET_ISA {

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
  void borrow(Shortlist& list);
  void rank(Shortlist& list, bool preferred);

  const Simota* op_;
  const AnchorTable* table_;
  const Scene* scene_;
  Truth truth_;
  HighestIous highest_;
  BestRanks<float> best_;
  ClassCache classes_;
};

// The third pass: the box that wins each of a tile's `contested` anchors (simota_contest.cpp).
void settle_contests(const Simota& op, const AnchorTable& table, const Scene& scene, int64_t tile, uint32_t contested);

}  // namespace fastdet::FASTDET_ISA
