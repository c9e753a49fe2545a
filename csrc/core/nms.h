// When one box suppresses another, and by how much it lowers a score.
#pragma once

#include "core/backend.h"
#include "core/box_hull.h"
#include "core/ranking.h"

namespace fastdet {

// The same both ways round. Never true for an empty, inverted or non-finite box, as `threshold` is not negative.
template <class T> FASTDET_INLINE auto suppresses(const Shape<T>& a, const Shape<T>& b, IouKind kind, T threshold) {
  return (kind == IouKind::Diou ? overlap_score<IouKind::Diou>(a, b) : overlap_score<IouKind::Iou>(a, b)) > threshold;
}

// Whether float32 would round some of these scores together.
FASTDET_INLINE bool is_wide(const Tensor& scores) {
  return scores.dtype == DType::Float64 || scores.dtype == DType::Int64 || scores.dtype == DType::Int32;
}

// For float64, where it is 0 or infinite beyond these bounds anyway. xsimd's exp casts its argument to an integer.
template <class T> FASTDET_INLINE T bounded_exp(T x) { return exp(min(max(x, T(-800)), T(800))); }

// Soft-NMS works in float64 but ranks in the precision of its result. Scores that tie on paper then
// tie in fact, whatever the order of their factors and the last bit of a back end's exp.
FASTDET_INLINE Ranking<double>::Rank soft_rank(const SoftNms& op, double score, int32_t index) {
  return Ranking<double>::by_score(op.scores.dtype == DType::Float64 ? score : double(float(score)), index);
}

template <class T> FASTDET_INLINE T decay(const SoftNms& op, T iou) {
  return op.gaussian ? bounded_exp(-(iou * iou) / T(op.sigma)) : select(iou > T(op.threshold), T(1) - iou, T(1));
}

}  // namespace fastdet
