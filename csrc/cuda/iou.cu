// box_iou and its gradient.
#include "cuda/device.h"

namespace fastdet::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 32;  // a block scores up to kRows x kThreads pairs

template <IouKind Kind, class Real>
FASTDET_DEVICE Shape<Real> read_shape(const Tensor& boxes, BoxFormat format, int64_t image, int64_t index) {
  return shape_of<Kind>(to_corners(read_box<Real>(boxes, image, index), format));
}

template <IouKind Kind, class Real>
__global__ void __launch_bounds__(kThreads) aligned_scores(const BoxPairs pairs, Real* scores) {
  const int64_t count = pairs.first.size[1], row = block_index() * kThreads + thread_index();
  if (row >= pairs.first.size[0] * count) return;
  const int64_t image = row / count, index = row % count;
  scores[row] = overlap_score<Kind>(read_shape<Kind, Real>(pairs.first, pairs.format, image, index),
                                    read_shape<Kind, Real>(pairs.second, pairs.format, image, index));
}

// A thread keeps one box of the second set and walks down the block's rows, so stores coalesce.
// With few columns, `width` is below kThreads and the spare threads take rows of their own.
template <IouKind Kind, class Real>
__global__ void __launch_bounds__(kThreads) pairwise_scores(const BoxPairs pairs, int width, Real* scores) {
  const int64_t rows = pairs.first.size[1], columns = pairs.second.size[1];
  const int64_t across = divide_up(columns, width), down = divide_up(rows, kRows);
  const int64_t image = block_index() / (across * down), top = block_index() / across % down * kRows;
  const int64_t column = block_index() % across * width + thread_index() % width;
  const int height = int(min<int64_t>(kRows, rows - top));

  auto& first = shared<Shape<Real>[kRows]>();
  if (thread_index() < height)
    first[thread_index()] = read_shape<Kind, Real>(pairs.first, pairs.format, image, top + thread_index());
  sync_block();
  if (column >= columns) return;
  const Shape<Real> second = read_shape<Kind, Real>(pairs.second, pairs.format, image, column);
  for (int row = thread_index() / width; row < height; row += kThreads / width) {
    scores[(image * rows + top + row) * columns + column] = overlap_score<Kind>(first[row], second);
  }
}

// `Lanes` threads add up one box's pairs, in a fixed order: no float atomics, so no run-to-run change.
template <IouKind Kind, class Real, int Lanes>
__global__ void __launch_bounds__(kThreads) gradients(const BoxIouBackward op) {
  const BoxPairs& pairs = op.pairs;
  const GradientSides sides = sides_of(op);
  const int64_t count = sides.own.size[1], row = (block_index() * kThreads + thread_index()) / Lanes;
  const bool active = row < sides.own.size[0] * count;
  Box<Real> sum{};
  if (active) {
    const int64_t image = row / count, index = row % count;
    const Shape<Real> own = read_shape<Kind, Real>(sides.own, pairs.format, image, index);
    for (int64_t j = thread_index() % Lanes; j < sides.upstream.size[2]; j += Lanes) {
      const Shape<Real> other = read_shape<Kind, Real>(sides.other, pairs.format, image, pairs.aligned ? index : j);
      sum = sum + overlap_gradient<Kind>(own, other, op.of_first, element<Real>(sides.upstream, image, index, j));
    }
  }
  sum = reduce<Lanes>(sum, [](const Box<Real>& a, const Box<Real>& b) { return a + b; });
  if (active && thread_index() % Lanes == 0)
    write_box(static_cast<Real*>(op.gradient) + 4 * row, stored_gradient(sum, pairs.format));
}

template <IouKind Kind, class Real> void launch_scores(const Context& context, const BoxPairs& pairs, Real* scores) {
  const int64_t images = pairs.first.size[0], rows = pairs.first.size[1], columns = pairs.second.size[1];
  if (pairs.aligned)
    return launch(context, aligned_scores<Kind, Real>, divide_up(images * rows, kThreads), kThreads, pairs, scores);
  int width = kThreads / kRows;
  while (width < kThreads && width < columns) width *= 2;
  launch(context, pairwise_scores<Kind, Real>, images * divide_up(rows, kRows) * divide_up(columns, width), kThreads,
         pairs, width, scores);
}

template <IouKind Kind, class Real> void launch_gradients(const Context& context, const BoxIouBackward& op) {
  const Tensor upstream = sides_of(op).upstream;
  const int64_t boxes = upstream.size[0] * upstream.size[1];
  if (upstream.size[2] <= kWarp)
    return launch(context, gradients<Kind, Real, 1>, divide_up(boxes, kThreads), kThreads, op);
  launch(context, gradients<Kind, Real, kWarp>, divide_up(boxes * kWarp, kThreads), kThreads, op);
}

}  // namespace

void box_iou(const Context& context, const BoxIou& op) {
  with_kind(op.pairs.kind, op.pairs.in_double, [&](auto kind, auto zero) {
    launch_scores<decltype(kind)::value>(context, op.pairs, static_cast<decltype(zero)*>(op.scores));
  });
}

void box_iou_backward(const Context& context, const BoxIouBackward& op) {
  with_kind(op.pairs.kind, op.pairs.in_double,
            [&](auto kind, auto zero) { launch_gradients<decltype(kind)::value, decltype(zero)>(context, op); });
}

}  // namespace fastdet::cuda
