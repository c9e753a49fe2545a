// Which anchors a ground-truth box may take, and tests that rule out a whole tile of anchors at once.
#pragma once

#include "core/box.h"

namespace fastdet {

// Consecutive anchors that share a hull: a warp on the GPU, one word of mask bits on the CPU.
constexpr int kTile = 32;

template <class T> struct Anchor {
  T x, y, reach_x, reach_y;  // reach: the centre radius in pixels
};

template <class T> struct AnchorHull {
  Box<T> points;
  T reach_x, reach_y;  // the largest

  static FASTDET_INLINE AnchorHull empty() { return {nowhere<T>(), T(0), T(0)}; }
};

template <class T> struct Target {
  Box<T> box;
  T center_x, center_y;
};

template <class T> FASTDET_INLINE Anchor<T> no_anchor() { return {T(kInfinity), T(kInfinity), T(0), T(0)}; }
FASTDET_INLINE Target<float> no_target() { return {nowhere<float>(), kNaN, kNaN}; }
FASTDET_INLINE bool takes_part(const Target<float>& target) { return target.box.x1 < target.box.x2; }

// Replaces NaN, which would spoil a hull, by values that match just as little.
template <class T> FASTDET_INLINE Anchor<T> make_anchor(T x, T y, T stride_x, T stride_y, float radius) {
  const T reach_x = stride_x * T(radius), reach_y = stride_y * T(radius);
  return {select(x == x, x, T(kInfinity)), select(y == y, y, T(kInfinity)), select(reach_x > T(0), reach_x, T(0)),
          select(reach_y > T(0), reach_y, T(0))};
}

template <class T> FASTDET_INLINE Anchor<T> center_of(const Box<T>& b) {
  return make_anchor((b.x1 + b.x2) * T(0.5f), (b.y1 + b.y2) * T(0.5f), T(0), T(0), 0);
}

// `centers` may be absent. An empty or non-finite box gives no_target().
FASTDET_INLINE Target<float> read_target(const Tensor& boxes, const Tensor& centers, BoxFormat format, int64_t image,
                                         int64_t index) {
  const Box<float> stored = read_box<float>(boxes, image, index), box = to_corners(stored, format);
  float center[2] = {stored.x1, stored.y1};
  if (centers.data) {
    read_row(centers, image, index, center);
  } else if (format != BoxFormat::Cxcywh) {
    center[0] = (box.x1 + box.x2) * 0.5f, center[1] = (box.y1 + box.y2) * 0.5f;
  }
  const bool finite = is_finite(box) && abs(center[0]) < kInfinity && abs(center[1]) < kInfinity;
  return finite && box.x1 < box.x2 && box.y1 < box.y2 ? Target<float>{box, center[0], center[1]} : no_target();
}

template <class T> FASTDET_INLINE AnchorHull<T> hull_of(const Anchor<T>& a) {
  return {{a.x, a.y, a.x, a.y}, a.reach_x, a.reach_y};
}

template <class T> FASTDET_INLINE AnchorHull<T> hull_of(const AnchorHull<T>& h) { return h; }

template <class T> FASTDET_INLINE AnchorHull<T> merge(const AnchorHull<T>& a, const AnchorHull<T>& b) {
  return {hull(a.points, b.points), max(a.reach_x, b.reach_x), max(a.reach_y, b.reach_y)};
}

// For a hull, "in" means that one of its anchors may be. Rounding is monotonic, so none is missed.
template <class T> FASTDET_INLINE auto in_box(const AnchorHull<T>& h, const Target<T>& t) {
  return overlaps(h.points, t.box);
}

template <class T> FASTDET_INLINE auto in_center(const AnchorHull<T>& h, const Target<T>& t) {
  return max(h.points.x1 - t.center_x, t.center_x - h.points.x2) < h.reach_x &&
         max(h.points.y1 - t.center_y, t.center_y - h.points.y2) < h.reach_y;
}

template <class T> FASTDET_INLINE auto in_box(const Anchor<T>& a, const Target<T>& t) { return in_box(hull_of(a), t); }

template <class T> FASTDET_INLINE auto in_center(const Anchor<T>& a, const Target<T>& t) {
  return abs(a.x - t.center_x) < a.reach_x && abs(a.y - t.center_y) < a.reach_y;
}

// From the target's centre to the nearest point of the hull.
template <class T> FASTDET_INLINE T distance(const AnchorHull<T>& h, const Target<T>& t) {
  const T x = at_least(max(h.points.x1 - t.center_x, t.center_x - h.points.x2), T(0));
  const T y = at_least(max(h.points.y1 - t.center_y, t.center_y - h.points.y2), T(0));
  return sqrt(x * x + y * y);
}

enum class CandidateRule { BoxOrCenter, Center };

// `where` is an Anchor or an AnchorHull.
template <class Where, class T>
FASTDET_INLINE auto is_candidate(const Where& where, const Target<T>& t, CandidateRule rule) {
  const auto central = in_center(where, t);
  return rule == CandidateRule::Center ? central : central || in_box(where, t);
}

template <class Where, class T>
FASTDET_INLINE auto is_preferred(const Where& where, const Target<T>& t, CandidateRule rule) {
  const auto central = in_center(where, t);
  return rule == CandidateRule::Center ? central : central && in_box(where, t);
}

}  // namespace fastdet
