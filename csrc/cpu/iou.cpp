// box_iou and its gradient. A chunk of one side lies across the lanes; the other side is broadcast.
#include "core/backend.h"
#include "cpu/load.h"
#include "cpu/runtime.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kChunk = 256;
constexpr int64_t kPairsPerTask = 1 << 15;  // about 20 us, well above the cost of handing out a task

template <IouKind Kind, class Real> struct Shapes {
  LocalColumns<Shape, Real, kChunk> local;

  void load(const Tensor& boxes, BoxFormat format, int64_t image, int64_t first, int count) {
    const Columns<Box, Real> stored{local.storage, kChunk};  // a Shape starts with its box
    load_boxes(boxes, image, first, count, stored);
    for (int i = 0; i < count; i += kLanesOf<Real>)
      local.view().set(i, shape_of<Kind>(to_corners(stored.batch(i), format)));
  }

  FASTDET_INLINE Shape<Batch<Real>> batch(int i) { return local.view().batch(i); }
  FASTDET_INLINE Shape<Batch<Real>> broadcast(int i) { return splat(local.view().at(i)); }
};

FASTDET_INLINE int chunk_size(int64_t begin, int64_t end) { return int(min<int64_t>(kChunk, end - begin)); }

// Calls `task(image, begin, end)` on ranges of each image's `count` items, which cost `pairs_each` pairs.
template <class Task>
void split(const Context& context, int64_t images, int64_t count, int64_t pairs_each, int64_t least, Task task) {
  const int64_t step = round_up(divide_up(kPairsPerTask, max<int64_t>(pairs_each, 1)), least),
                ranges = divide_up(count, step);
  const int64_t together = divide_up(kPairsPerTask, max<int64_t>(min(step, count) * pairs_each, kChunk));
  parallel_ranges(context.threads, images * ranges, together, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) task(i / ranges, i % ranges * step, min(count, (i % ranges + 1) * step));
  });
}

// Stores `count` values, a batch at a time.
template <class Real, class Values> FASTDET_INLINE void store_run(Real* __restrict to, int count, Values values) {
  constexpr int lanes = kLanesOf<Real>;
  int i = 0;
  for (; i + lanes <= count; i += lanes) values(i).store_unaligned(to + i);
  if (i == count) return;
  if (i) return values(count - lanes).store_unaligned(to + count - lanes);  // overlaps the batch before
  Real few[lanes];
  values(0).store_unaligned(few);
  for (; i < count; ++i) to[i] = few[i];
}

template <IouKind Kind, class Real> void aligned_scores(const Context& context, const BoxPairs& pairs, Real* scores) {
  const int64_t count = pairs.first.size[1];
  split(context, pairs.first.size[0], count, 4, kChunk, [&](int64_t image, int64_t begin, int64_t end) {
    Shapes<Kind, Real> first, second;
    for (; begin < end; begin += kChunk) {
      const int size = chunk_size(begin, end);
      first.load(pairs.first, pairs.format, image, begin, size);
      second.load(pairs.second, pairs.format, image, begin, size);
      store_run(scores + image * count + begin, size,
                [&](int i) { return overlap_score<Kind>(first.batch(i), second.batch(i)); });
    }
  });
}

// `scores` points at the block's first pair, in a matrix `pitch` wide.
template <IouKind Kind, class Real>
void score_block(Shapes<Kind, Real>& first, int rows, Shapes<Kind, Real>& second, int columns, Real* scores,
                 int64_t pitch) {
  if (columns >= kLanesOf<Real> || columns >= rows) {
    for (int row = 0; row < rows; ++row) {
      const auto shape = first.broadcast(row);
      store_run(scores + row * pitch, columns, [&](int i) { return overlap_score<Kind>(shape, second.batch(i)); });
    }
    return;
  }
  for (int column = 0; column < columns; ++column) {  // too few columns to fill the lanes
    const auto shape = second.broadcast(column);
    Real values[kChunk];
    store_run(values, rows, [&](int i) { return overlap_score<Kind>(first.batch(i), shape); });
    for (int row = 0; row < rows; ++row) scores[row * pitch + column] = values[row];
  }
}

template <IouKind Kind, class Real> void pairwise_scores(const Context& context, const BoxPairs& pairs, Real* scores) {
  const int64_t images = pairs.first.size[0], rows = pairs.first.size[1], columns = pairs.second.size[1];
  const auto fill = [&](int64_t image, int64_t top, int64_t bottom, int64_t left, int64_t right) {
    Shapes<Kind, Real> first, second;
    for (int64_t row = top; row < bottom; row += kChunk) {
      first.load(pairs.first, pairs.format, image, row, chunk_size(row, bottom));
      for (int64_t column = left; column < right; column += kChunk) {
        second.load(pairs.second, pairs.format, image, column, chunk_size(column, right));
        score_block(first, chunk_size(row, bottom), second, chunk_size(column, right),
                    scores + (image * rows + row) * columns + column, columns);
      }
    }
  };
  if (rows >= kChunk) {
    split(context, images, rows, columns, 64,
          [&](int64_t image, int64_t top, int64_t bottom) { fill(image, top, bottom, 0, columns); });
  } else {
    split(context, images, columns, rows, kChunk,
          [&](int64_t image, int64_t left, int64_t right) { fill(image, 0, rows, left, right); });
  }
}

template <class Real> void write_gradients(Columns<Box, Real> corners, int count, BoxFormat format, Real* to) {
  for (int i = 0; i < count; ++i) write_box(to + 4 * i, stored_gradient(corners.at(i), format));
}

// Gradients of the boxes that lie across the lanes. One task sums all of a box's pairs, in order.
template <IouKind Kind, class Real> void lane_gradients(const Context& context, const BoxIouBackward& op) {
  const BoxPairs& pairs = op.pairs;
  const GradientSides sides = sides_of(op);
  const int64_t count = sides.upstream.size[1], others = sides.upstream.size[2], stride = sides.upstream.stride[1];
  // Across the rows of the upstream gradient, only a few at a time stay in the cache.
  const int step = stride > 1 && others > 1 ? kTile : kChunk;

  split(context, sides.own.size[0], count, 4 * others, step, [&](int64_t image, int64_t begin, int64_t end) {
    Shapes<Kind, Real> own, other;
    LocalColumns<Box, Real, kChunk> local;
    const auto sums = local.view();
    Real scratch[kChunk];
    for (; begin < end; begin += step) {
      const int size = int(min<int64_t>(step, end - begin));
      own.load(sides.own, pairs.format, image, begin, size);
      for (int i = 0; i < size; i += kLanesOf<Real>) sums.set(i, splat(Box<Real>{}));
      for (int64_t j = 0; j < others; ++j) {
        if (j % kChunk == 0)
          other.load(sides.other, pairs.format, image, pairs.aligned ? begin : j,
                     pairs.aligned ? size : chunk_size(j, others));
        const Real* upstream =
            view_run(sides.upstream, offset_of(sides.upstream, image, begin, j), stride, size, Real(0), scratch);
        for (int i = 0; i < size; i += kLanesOf<Real>) {
          const auto partner = pairs.aligned ? other.batch(i) : other.broadcast(j % kChunk);
          sums.set(i, sums.batch(i) + overlap_gradient<Kind>(own.batch(i), partner, op.of_first, load(upstream + i)));
        }
      }
      write_gradients(sums, size, pairs.format, static_cast<Real*>(op.gradient) + 4 * (image * count + begin));
    }
  });
}

}  // namespace

void box_iou(const Context& context, const BoxIou& op) {
  with_kind(op.pairs.kind, op.pairs.in_double, [&](auto kind, auto zero) {
    const auto scores = static_cast<decltype(zero)*>(op.scores);
    op.pairs.aligned ? aligned_scores<kind.value>(context, op.pairs, scores)
                     : pairwise_scores<kind.value>(context, op.pairs, scores);
  });
}

void box_iou_backward(const Context& context, const BoxIouBackward& op) {
  with_kind(op.pairs.kind, op.pairs.in_double,
            [&](auto kind, auto zero) { lane_gradients<kind.value, decltype(zero)>(context, op); });
}

}  // namespace fastdet::FASTDET_ISA
