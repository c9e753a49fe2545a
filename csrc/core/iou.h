// The IoU family and its gradients.
#pragma once

#include <type_traits>

#include "core/box.h"

namespace fastdet {

enum class IouKind { Iou, Giou, Diou, Ciou, Iof };

// What depends on one box alone, worked out once for all its pairs.
template <class T> struct Shape {
  Box<T> box;
  T area;   // NaN for a non-finite box, which then reaches every result
  T angle;  // atan2(width, height); CIoU only
};

template <IouKind Kind, class T> FASTDET_INLINE Shape<T> shape_of(const Box<T>& box) {
  T angle(0);
  if constexpr (Kind == IouKind::Ciou) {
    // Adding 0 turns a height of -0 into +0.
    angle = select(width(box) > T(0), atan(width(box) / (height(box) + T(0))), T(0));
  }
  return {box, area(box) + poison(box), angle};
}

constexpr double kAspectScale = 0.40528473456935108578;  // 4 / pi^2

// The quantities of a pair. Each kind uses a few; the compiler drops the others.
template <class T> struct Pair {
  Box<T> overlap, around;
  T inter, united, iou, dx, dy, distance, diagonal, turn, aspect, alpha;

  FASTDET_INLINE Pair(const Shape<T>& a, const Shape<T>& b)
      : overlap(intersection(a.box, b.box)),
        around(hull(a.box, b.box)),
        inter(area(overlap)),
        united(a.area + b.area - inter),
        iou(ratio(inter, united)),
        dx(((a.box.x1 + a.box.x2) - (b.box.x1 + b.box.x2)) * T(0.5)),
        dy(((a.box.y1 + a.box.y2) - (b.box.y1 + b.box.y2)) * T(0.5)),
        distance(dx * dx + dy * dy),
        diagonal(width(around) * width(around) + height(around) * height(around)),
        turn(a.angle - b.angle),
        aspect(T(kAspectScale) * (turn * turn)),
        alpha(ratio(aspect, T(1) - iou + aspect)) {}
};

template <IouKind Kind, class T> FASTDET_INLINE T overlap_score(const Shape<T>& first, const Shape<T>& second) {
  const Pair<T> p(first, second);
  if constexpr (Kind == IouKind::Iou) return p.iou;
  if constexpr (Kind == IouKind::Giou) return p.iou - ratio(area(p.around) - p.united, area(p.around));
  if constexpr (Kind == IouKind::Diou) return p.iou - ratio(p.distance, p.diagonal);
  if constexpr (Kind == IouKind::Ciou) return p.iou - ratio(p.distance, p.diagonal) - p.alpha * p.aspect;
  if constexpr (Kind == IouKind::Iof) return ratio(p.inter, first.area) + poison(second.box);
}

// a's share in the gradient of max(a, b). A tie splits it, as in torch.
template <class T> FASTDET_INLINE T share_of_max(T a, T b) { return select(a > b, T(1), select(a == b, T(0.5), T(0))); }

// The chain rule through width and height. A side of 0 passes nothing on.
template <class T> FASTDET_INLINE Box<T> corner_gradient(const Box<T>& box, T d_width, T d_height) {
  const T x = select(box.x2 > box.x1, d_width, T(0)), y = select(box.y2 > box.y1, d_height, T(0));
  return {-x, -y, x, y};
}

// `upstream` times the score's gradient by the corners of `own`; 0 if either box is not finite.
template <IouKind Kind, class T>
FASTDET_INLINE Box<T> overlap_gradient(const Shape<T>& own, const Shape<T>& other, bool own_is_first, T upstream) {
  const Pair<T> p(own, other);
  const Box<T>&a = own.box, &b = other.box;
  T d_inter, d_area;
  T d_hull_width(0), d_hull_height(0), d_x(0), d_y(0), d_angle(0);
  if constexpr (Kind == IouKind::Iof) {
    d_inter = ratio(upstream, own_is_first ? own.area : other.area);
    d_area = own_is_first ? -d_inter * ratio(p.inter, own.area) : T(0);
  } else {
    const T per_union = ratio(upstream, p.united);
    d_area = -per_union * p.iou;
    if constexpr (Kind == IouKind::Giou) {
      const T per_hull = ratio(upstream, area(p.around)), d_hull = -per_hull * ratio(p.united, area(p.around));
      d_area = d_area + per_hull;
      d_hull_width = d_hull * height(p.around), d_hull_height = d_hull * width(p.around);
    }
    d_inter = per_union - d_area;
  }
  if constexpr (Kind == IouKind::Diou || Kind == IouKind::Ciou) {
    const T per_diagonal = ratio(upstream, p.diagonal), d_diagonal = per_diagonal * ratio(p.distance, p.diagonal);
    d_hull_width = T(2) * d_diagonal * width(p.around), d_hull_height = T(2) * d_diagonal * height(p.around);
    d_x = -per_diagonal * p.dx, d_y = -per_diagonal * p.dy;
  }
  if constexpr (Kind == IouKind::Ciou) {
    d_angle = ratio(-upstream * p.alpha * T(2 * kAspectScale) * p.turn, width(a) * width(a) + height(a) * height(a));
  }

  const Box<T> sides = corner_gradient(a, (d_area + d_angle) * height(a), (d_area - d_angle) * width(a));
  const Box<T> inner = corner_gradient(p.overlap, d_inter * height(p.overlap), d_inter * width(p.overlap));
  const Box<T> outer = corner_gradient(p.around, d_hull_width, d_hull_height);
  const Box<T> share{share_of_max(a.x1, b.x1), share_of_max(a.y1, b.y1), share_of_max(b.x2, a.x2),
                     share_of_max(b.y2, a.y2)};
  Box<T> total = sides + Box<T>{inner.x1 * share.x1, inner.y1 * share.y1, inner.x2 * share.x2, inner.y2 * share.y2};
  if constexpr (Kind != IouKind::Iou && Kind != IouKind::Iof) {
    total = total + Box<T>{outer.x1 * (T(1) - share.x1) + d_x, outer.y1 * (T(1) - share.y1) + d_y,
                           outer.x2 * (T(1) - share.x2) + d_x, outer.y2 * (T(1) - share.y2) + d_y};
  }
  return select_box(own.area + other.area >= T(0), total, Box<T>{T(0), T(0), T(0), T(0)});
}

// Calls `use(kind, zero)` with the kind as a compile-time constant and a zero of the working precision.
template <class Use> static void with_kind(IouKind kind, bool in_double, Use use) {
  const auto call = [&](auto constant) { in_double ? use(constant, 0.0) : use(constant, 0.0f); };
  switch (kind) {
    case IouKind::Iou:
      return call(std::integral_constant<IouKind, IouKind::Iou>());
    case IouKind::Giou:
      return call(std::integral_constant<IouKind, IouKind::Giou>());
    case IouKind::Diou:
      return call(std::integral_constant<IouKind, IouKind::Diou>());
    case IouKind::Ciou:
      return call(std::integral_constant<IouKind, IouKind::Ciou>());
    case IouKind::Iof:
      return call(std::integral_constant<IouKind, IouKind::Iof>());
  }
}

}  // namespace fastdet
