// Sums over an anchor's classes: the one part of SimOTA whose cost grows with their number.
#include "cpu/load.h"
#include "cpu/simota.h"

namespace fastdet::FASTDET_ISA {

ClassCache::ClassCache(Workspace& workspace, const Simota& op)
    : op_(&op),
      image_(-1),
      miss_sums_(workspace.take<float>(round_up(op.pred_cls.size[1], kTile))),
      least_costs_(workspace.take<float>(round_up(op.pred_cls.size[1], kTile))),
      patience_(kUnknownSum - 2 - float(op.pred_cls.size[2] / 32)) {}

void ClassCache::switch_to(int64_t image) {
  if (image == image_) return;
  image_ = image, has_least_costs_ = false;
  float* const sums = miss_sums_;
  for (int64_t i = 0, end = op_->pred_cls.size[1]; i < end; i += kLanes) Floats(kUnknownSum).store_unaligned(sums + i);
}

const float* ClassCache::least_costs() {
  if (has_least_costs_) return least_costs_;
  has_least_costs_ = true;
  const Simota op = *op_;
  const int64_t anchors = op.pred_cls.size[1];
  float *const least = least_costs_, *const sums = miss_sums_;
  for (int64_t i = round_up(anchors, kLanes); i < round_up(anchors, kTile); ++i) least[i] = 0;
  float scratch[kTile * kTile] = {};
  for (int64_t first = 0; first < anchors; first += kTile * kTile) {
    const int64_t count = min<int64_t>(kTile * kTile, anchors - first);
    const float* obj = op.pred_obj.data ? view_run(op.pred_obj, offset_of(op.pred_obj, 0, image_, first),
                                                   op.pred_obj.stride[2], count, 0.0f, scratch)
                                        : scratch;
    for (int64_t i = 0; i < count; i += kLanes) {
      select(load(sums + first + i) < Floats(0), least_class_cost(op, load(obj + i)), load(least + first + i))
          .store_unaligned(least + first + i);
    }
  }
  return least;
}

template <bool FromLogits, bool HasObjectness>
ClassFold<float> ClassCache::fold_row(int32_t anchor, float objectness) const {
  constexpr int kGroup = kFactorsPerLog * kLanes, kChunk = 8 * kGroup;
  constexpr Scoring scoring{FromLogits, HasObjectness};
  const Tensor& cls = op_->pred_cls;
  float scratch[kChunk];
  auto fold = ClassFold<Floats>::empty();
  for (int64_t start = 0; start < cls.size[2]; start += kChunk) {
    const int length = int(min<int64_t>(kChunk, cls.size[2] - start));
    const float* scores =
        view_run(cls, offset_of(cls, image_, anchor, start), cls.stride[2], length, scoring.lowest(), scratch);
    int c = 0;
    const auto score = [&](int i) { return load(scores + c + i * kLanes); };
    for (; c + kGroup <= length; c += kGroup) fold.add(scoring, Floats(objectness), kFactorsPerLog, score);
    if (c < length) fold.add(scoring, Floats(objectness), int(divide_up(length - c, kLanes)), score);
  }
  return merge_lanes(fold);
}

void ClassCache::fold(const int32_t* anchors, const float* obj, int count) {
  const Simota& op = *op_;
  const Scoring scoring = scoring_of(op);
  const auto row =
      scoring.from_logits
          ? (scoring.has_objectness ? &ClassCache::fold_row<true, true> : &ClassCache::fold_row<true, false>)
          : (scoring.has_objectness ? &ClassCache::fold_row<false, true> : &ClassCache::fold_row<false, false>);
  for (int i = 0; i < count; ++i) prefetch_run(op.pred_cls, offset_of(op.pred_cls, image_, anchors[i], 0));
  for (int first = 0; first < count; first += kLanes) {
    const int size = min(kLanes, count - first);
    float objectness[kLanes], least[kLanes];
    scoring.objectness(load(obj + first)).store_unaligned(objectness);
    LocalColumns<ClassFold, float, kLanes> local;
    const auto folds = local.view();
    folds.set(0, ClassFold<Floats>::empty());
    for (int i = 0; i < size; ++i) folds.set(i, (this->*row)(anchors[first + i], objectness[i]));
    least_class_cost(op, load(obj + first), folds.batch(0)).store_unaligned(least);
    for (int i = 0; i < size; ++i)
      miss_sums_[anchors[first + i]] = folds.at(i).miss_sum, least_costs_[anchors[first + i]] = least[i];
  }
}

}  // namespace fastdet::FASTDET_ISA
