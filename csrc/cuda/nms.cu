// nms and batched_nms: a sort, then two launches for each chunk. In the first, the whole GPU compares the
// chunk with itself and with the boxes kept so far. In the second, one block settles it by those bits alone.
#include "core/workspace.h"
#include "cuda/nms.h"

namespace fastdet::cuda {
namespace {

// A group is a warp's worth of boxes. ThreadSanitizer is too slow on blocks of 1,024 threads.
#ifdef __SANITIZE_THREAD__
constexpr int kGroups = 8;
#else
constexpr int kGroups = 32;
#endif
constexpr int kChunk = kGroups * kWarp;
constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kMostKeptSlices = 224;    // warps that share one group's tests against the kept boxes
constexpr int kMostToCount = 24 << 10;  // counting takes N x N steps; beyond this, torch sorts
constexpr int kCountingWarps = kGroups;

// A box's place is the number of boxes that outrank it. The block's warps share out the counting for one group.
__global__ void __launch_bounds__(kCountingWarps* kWarp) sort_by_counting(const Tensor scores, int64_t* order) {
  using Order = Ranking<float>;
  const int32_t total = int32_t(scores.size[2]), index = int32_t(block_index()) * kWarp + lane_index();
  const auto rank_at = [&](int32_t i) {
    return i < total ? Order::by_score(element<float>(scores, 0, 0, i), i) : Order::kNone;
  };
  auto& staged = shared<Aligned<Order::Rank[kWarp]>[kCountingWarps]>()[warp_index()].value;
  const Order::Rank own = rank_at(index);
  int32_t ahead = 0;
  for (int32_t first = warp_index() * kWarp; first < total; first += kCountingWarps * kWarp) {
    staged[lane_index()] = rank_at(first + lane_index());
    sync_warp();  // the ranks are staged
#pragma unroll
    for (int i = 0; i < kWarp; ++i) ahead += staged[i] < own;
    sync_warp();  // and read, before the next are
  }
  auto& counts = shared<int32_t[kCountingWarps][kWarp]>();
  counts[warp_index()][lane_index()] = ahead;
  sync_block();  // every warp has counted
  if (warp_index() > 0 || index >= total) return;
  for (int warp = 1; warp < kCountingWarps; ++warp) ahead += counts[warp][lane_index()];
  order[ahead] = index;
}

struct Chunk {
  const int64_t* order;
  int64_t first;     // its first place in that order
  uint32_t* rivals;  // [kGroups, kChunk]: the earlier boxes of each group that would suppress a box
  int32_t* beaten;   // [kChunk]: whether a kept box does; the chunk before clears it

  FASTDET_DEVICE int64_t kept_before(const Nms& op) const { return first ? *op.count : 0; }
};

// For 8.6, ptxas would spill registers to fit six blocks on a multiprocessor. 0 leaves the choice to it.
#if __CUDA_ARCH__ > 800 && __CUDA_ARCH__ < 900
constexpr int kResidentBlocks = 4;
#else
constexpr int kResidentBlocks = 0;
#endif

// A warp compares one of the chunk's groups with another, or from slice kGroups on with its share of the kept.
template <class Real>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) find_rivals(const Nms op, const Chunk chunk, int groups) {
  const int group = int(block_index()) % groups, slice = int(block_index()) / groups * kWarps + warp_index();
  if (slice > group && slice < kGroups) return;
  const auto entry_at = [&](const int64_t* list, int64_t place, int64_t end) {
    if (place >= end) return Entry<Real>{nowhere<Real>(), 0};
    const int64_t index = list[place];
    return Entry<Real>{read_box<Real>(op.boxes, 0, index),
                       op.classes.data ? element<int64_t>(op.classes, 0, 0, index) : 0};
  };
  const int row = group * kWarp + lane_index();
  const Entry<Real> own = entry_at(chunk.order, chunk.first + row, op.boxes.size[1]);
  const Rivalry<Real> rivalry{op.kind, Real(op.threshold)};
  Entry<Real>* staged = shared<Entry<Real>[kWarps][kWarp]>()[warp_index()];

  if (slice < kGroups) {
    staged[lane_index()] = entry_at(chunk.order, chunk.first + slice * kWarp + lane_index(), op.boxes.size[1]);
    sync_warp();  // the group is staged
    chunk.rivals[slice * kChunk + row] =
        rivalry.template rivals<true>(staged, slice < group ? kAllLanes : lanes_before(), own);
    return;
  }
  const int64_t kept = chunk.kept_before(op);
  bool is_beaten = false;
  for (int64_t first = (slice - kGroups) * kWarp; first < kept; first += kMostKeptSlices * kWarp) {
    staged[lane_index()] = entry_at(op.kept, first + lane_index(), kept);
    sync_warp();  // the kept boxes are staged
    is_beaten = is_beaten || rivalry.template rivals<false>(staged, kAllLanes, own);
    sync_warp();  // and read, before the next are
  }
  if (is_beaten) atomic_exchange(chunk.beaten + row, true);
}

__global__ void __launch_bounds__(kChunk) keep_survivors(const Nms op, const Chunk chunk, int groups) {
  const int64_t place = chunk.first + thread_index(), total = op.boxes.size[1];
  bool alive = place < total && !(chunk.first && chunk.beaten[thread_index()]);
  chunk.beaten[thread_index()] = false;
  const int32_t index = place < total ? int32_t(chunk.order[place]) : 0;
  uint32_t rivals[kGroups];
#pragma unroll
  for (int group = 0; group < kGroups; ++group)
    rivals[group] = place < total && group <= warp_index() ? chunk.rivals[group * kChunk + thread_index()] : 0;

  KeptList<kGroups> kept{op.kept, chunk.kept_before(op), total};
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (group < groups) alive &= !(kept.settle(group, alive, rivals[group], index) & rivals[group]);
  }
  if (thread_index() == 0) *op.count = kept.count;
}

}  // namespace

void nms(const Context& context, const Nms& op) {
  const int64_t total = op.boxes.size[1];
  const bool counts = total <= kMostToCount && !is_wide(op.scores);
  Chunk chunk{};
  int64_t* counted;
  Workspace::carve(context, [&](Workspace& workspace) {
    chunk.rivals = workspace.take<uint32_t>(kGroups * kChunk), chunk.beaten = workspace.take<int32_t>(kChunk);
    counted = workspace.take<int64_t>(counts ? total : 0);
  });
  if (counts) launch(context, sort_by_counting, divide_up(total, kWarp), kCountingWarps * kWarp, op.scores, counted);
  chunk.order = counts ? counted : static_cast<const int64_t*>(context.evaluate(context.owner, op.order.function));
  do {  // even no boxes have a count
    const int groups = int(min<int64_t>(divide_up(total - chunk.first, kWarp), kGroups));
    const int64_t slices = kGroups + min<int64_t>(chunk.first / kWarp, kMostKeptSlices);
    launch(context, op.boxes.dtype == DType::Float64 ? find_rivals<double> : find_rivals<float>,
           groups * slices / kWarps, kThreads, op, chunk, groups);
    launch(context, keep_survivors, 1, kChunk, op, chunk, groups);
  } while ((chunk.first += kChunk) < total);
}

}  // namespace fastdet::cuda
