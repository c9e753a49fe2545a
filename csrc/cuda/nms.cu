// nms and batched_nms: one launch for a small input; a sort and a launch for each chunk for a large one.
#include "core/workspace.h"
#include "cuda/nms.h"

namespace fastdet::cuda {
namespace {

constexpr int64_t kMostForOneBlock = 4 * kNmsThreads;

template <class Real> struct Boxes {
  const Nms& op;

  FASTDET_DEVICE Entry<Real> entry(int32_t index) const {
    return make_entry(read_box<Real>(op.boxes, 0, index),
                      op.classes.data ? element<int64_t>(op.classes, 0, 0, index) : 0);
  }
};

template <class Real> __global__ void __launch_bounds__(kNmsThreads) suppress_all(const Nms op) {
  const Boxes<Real> boxes{op};
  const Suppressor<Real, Boxes<Real>> suppressor{boxes, op.kind, Real(op.threshold), op.kept};
  const auto rank_at = [&](int32_t i) { return Ranking<float>::by_score(element<float>(op.scores, 0, 0, i), i); };
  const int64_t count = suppressor.run(int32_t(op.boxes.size[1]), rank_at, INT32_MAX, op.boxes.size[1]);
  if (thread_index() == 0) *op.count = count;
}

struct Progress {
  const int64_t* order;
  bool* alive;      // by place in that order; written from round 1 on
  int64_t* counts;  // kept after each round
};

// The blocks test the chunks from `round` on against what the round before kept. That was the last
// test for the first of them, which goes on to keep its own survivors.
template <class Real>
__global__ void __launch_bounds__(kNmsThreads) suppress_round(const Nms op, const Progress progress, int64_t round) {
  const Boxes<Real> boxes{op};
  const Suppressor<Real, Boxes<Real>> suppressor{boxes, op.kind, Real(op.threshold), op.kept};
  const int64_t total = op.boxes.size[1], place = (round + block_index()) * kNmsThreads + thread_index();
  const int64_t begin = round > 1 ? progress.counts[round - 2] : 0, end = round > 0 ? progress.counts[round - 1] : 0;
  const bool was_alive = place < total && (round <= 1 || progress.alive[place]);
  const int64_t index = was_alive ? progress.order[place] : 0;
  const Entry<Real> own = was_alive ? boxes.entry(int32_t(index)) : Entry<Real>{};
  const bool alive = suppressor.survives(own, was_alive, begin, end);
  if (block_index() > 0) {
    if (was_alive) progress.alive[place] = alive;
    return;
  }
  const int64_t count = suppressor.append(own, alive, index, end, total);
  if (thread_index() == 0) *op.count = progress.counts[round] = count;
}

template <class Real> void suppress(const Context& context, const Nms& op) {
  const int64_t total = op.boxes.size[1], chunks = divide_up(total, kNmsThreads);
  if (!total || (total <= kMostForOneBlock && !is_wide(op.scores)))
    return launch(context, suppress_all<Real>, 1, kNmsThreads, op);
  Progress progress;
  progress.order = static_cast<const int64_t*>(context.evaluate(context.owner, op.order.function));
  Workspace::carve(context, [&](Workspace& workspace) {
    progress.alive = workspace.take<bool>(total), progress.counts = workspace.take<int64_t>(chunks);
  });
  for (int64_t round = 0; round < chunks; ++round)
    launch(context, suppress_round<Real>, round ? chunks - round : 1, kNmsThreads, op, progress, round);
}

}  // namespace

void nms(const Context& context, const Nms& op) {
  op.boxes.dtype == DType::Float64 ? suppress<double>(context, op) : suppress<float>(context, op);
}

}  // namespace fastdet::cuda
