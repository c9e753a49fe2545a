// dynamic_k_match: each box streams its rows twice, to find k and then its k best anchors.
#include "cpu/load.h"
#include "cpu/runtime.h"
#include "cpu/selection.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kChunk = 512;

// One row of a [B, G, A] tensor, read a chunk at a time.
template <class Real> struct Row {
  const Tensor& tensor;
  int64_t image, box;
  Real scratch[kChunk];

  FASTDET_INLINE Row(const Tensor& tensor, int64_t image, int64_t box) : tensor(tensor), image(image), box(box) {}

  // Whole tiles may be read; what lies past `count` means nothing.
  FASTDET_INLINE const Real* read(int64_t first, int count) {
    const int64_t offset = offset_of(tensor, image, box, first);
    if (count % kTile == 0) return view_run(tensor, offset, tensor.stride[2], count, Real(0), scratch);
    memset(scratch + count / kTile * kTile, 0, kTile * sizeof(Real));
    load_run(tensor, offset, tensor.stride[2], count, Real(0), scratch);
    return scratch;
  }
};

template <class Real> FASTDET_INLINE uint32_t allowed_bits(const Real* cost, int count) {
  return tile_bits<Real>([&](int i) { return is_allowed(load(cost + i)); }) & low_bits(count);
}

template <class Real> int32_t find_k(const DynamicK& op, int64_t image, int64_t box, HighestValues& highest) {
  Row<Real> costs(op.cost, image, box);
  Row<float> ious(op.iou, image, box);
  highest.reset(op.topk, 0);
  for (int64_t first = 0; first < op.cost.size[2]; first += kChunk) {
    const int count = int(min<int64_t>(kChunk, op.cost.size[2] - first));
    const float* iou = ious.read(first, count);
    const Real* cost = nullptr;
    for (int tile = 0; tile < count; tile += kTile) {
      float capped[kTile];
      const uint32_t higher = tile_bits([&](int i) {
        const Floats value = at_most(load(iou + tile + i), Floats(1));
        value.store_unaligned(capped + i);
        return value > Floats(highest.floor());
      });
      if (!higher) continue;
      if (!cost) cost = costs.read(first, count);
      highest.push(higher & allowed_bits(cost + tile, count - tile), capped);
    }
  }
  return dynamic_k(highest.sum());
}

template <class Real> void take_best(const DynamicK& op, int64_t image, int64_t box, BestRanks<Real>& best) {
  Row<Real> costs(op.cost, image, box);
  Row<float> preferences(op.preferred, image, box);
  for (int64_t first = 0; first < op.cost.size[2]; first += kChunk) {
    const int count = int(min<int64_t>(kChunk, op.cost.size[2] - first));
    const Real* cost = costs.read(first, count);
    const float* preference = op.preferred.data ? preferences.read(first, count) : nullptr;
    for (int tile = 0; tile < count; tile += kTile) {
      const auto within_limit = [&](bool preferred) {
        const Batch<Real> limit(best.cost_limit(preferred));
        return tile_bits<Real>([&](int i) { return load(cost + tile + i) <= limit; });
      };
      const uint32_t preferred =
          preference ? tile_bits([&](int i) { return load(preference + tile + i) != Floats(0); }) : 0;
      uint32_t promising = within_limit(false) & ~preferred;
      if (preferred) promising |= within_limit(true) & preferred;
      if (!promising) continue;
      for_each_bit(promising & allowed_bits(cost + tile, count - tile),
                   [&](int i) { best.offer(preferred >> i & 1, cost[tile + i], int32_t(first + tile + i)); });
    }
  }
}

template <class Real> void match(const Context& context, const DynamicK& op) {
  const int64_t images = op.cost.size[0], boxes = op.cost.size[1], anchors = op.cost.size[2],
                pitch = round_up(anchors, kTile);
  if (!images || !anchors) return;
  const int64_t rows_per_task = divide_up(1 << 16, anchors);
  const int threads = images * boxes > rows_per_task ? min(context.threads, kMostThreads) : 1;
  int32_t* claims;
  HighestValues highest_of[kMostThreads];
  BestRanks<Real> best_of[kMostThreads];
  Workspace::carve(context, [&](Workspace& workspace) {
    claims = workspace.take<int32_t>(images * pitch);
    for (int i = 0; i < threads; ++i) highest_of[i] = {workspace, op.topk}, best_of[i] = {workspace, op.topk};
  });
  clear_claims(claims, images * pitch);

  parallel_ranges(threads, images * boxes, rows_per_task, [&](int64_t begin, int64_t end, int worker) {
    HighestValues highest = highest_of[worker];
    BestRanks<Real> best = best_of[worker];
    for (int64_t row = begin; row < end; ++row) {
      const int64_t image = row / boxes, box = row % boxes;
      best.reset(find_k<Real>(op, image, box, highest));
      take_best(op, image, box, best);
      best.claim(claims + image * pitch, int32_t(box));
    }
  });

  const int64_t chunks = divide_up(anchors, kChunk);
  parallel_for(threads, images * chunks, [&](int64_t task, int) {
    const int64_t image = task / chunks, begin = task % chunks * kChunk, end = min(anchors, begin + kChunk);
    const int32_t* claim = claims + image * pitch;
    write_background(op.matches, image * anchors + begin, end - begin);
    for (int64_t first = begin; first < end; first += kTile) {
      for_each_bit(~claim_bits(claim + first, kUnclaimed),
                   [&](int i) { write_claim<Real>(op, image, first + i, claim[first + i]); });
    }
  });
}

}  // namespace

void dynamic_k_match(const Context& context, const DynamicK& op) {
  op.cost.dtype == DType::Float64 ? match<double>(context, op) : match<float>(context, op);
}

}  // namespace fastdet::FASTDET_ISA
