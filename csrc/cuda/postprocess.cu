// postprocess in four launches: clear the counters, list the candidates, suppress (a block for each
// image), and write the results.
#include "core/postprocess.h"
#include "core/workspace.h"
#include "cuda/chunk_sorter.h"
#include "cuda/memory.h"
#include "cuda/nms.h"

namespace fastdet::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarpsToFill = 8192;  // about what a large GPU holds at once
constexpr int kChunk = 512, kChunkWarps = kChunk / kWarp;

constexpr int kMostForOneBlock = 8192;  // without a cap, whose work grows with its square

struct Candidates {
  Detection* lists;  // [B, capacity], in no order
  int32_t* sizes;    // [B]
};

// Travels as a kernel parameter: a copy from the host could not be captured in a graph.
struct WantedClasses {
  int32_t bytes;  // negative for all classes
  uint8_t bits[kMostNamedClasses / 8];
};

struct BestClass {
  float score;
  int32_t label;

  static FASTDET_DEVICE BestClass empty() { return {kNaN, 0}; }
  friend FASTDET_DEVICE BestClass merge(const BestClass& a, const BestClass& b) {
    return is_better_class(b.score, a.score) || (b.score == a.score && b.label < a.label) ? b : a;
  }
};

// A warp screens `per_warp` anchors by their objectness. Where an anchor's classes are adjacent, several lanes
// then read each one that passed; otherwise each lane reads its own.
template <bool ByRows>
__global__ void __launch_bounds__(kThreads, 4)
    list_candidates(const Detect op, const Screen screen, const Candidates candidates, const WantedClasses wanted,
                    int per_warp, uint32_t blocks_per_image) {
  const int32_t classes = int32_t(op.pred_cls.size[2]), image = uint32_t(block_index()) / blocks_per_image;
  const int32_t warp = uint32_t(block_index()) % blocks_per_image * (kThreads / kWarp) + warp_index();
  const int32_t own_anchor = warp * per_warp + lane_index();
  float own_obj = kNaN;
  if (lane_index() < per_warp && own_anchor < op.pred_cls.size[1])
    own_obj = op.pred_obj.data ? element<float>(op.pred_obj, 0, image, own_anchor) : screen.certain();
  const bool active = screen.may_pass(own_obj);
  if (!ballot(active)) return;

  const auto add = [&](int32_t anchor, float cls, float obj, int32_t label) {
    if (wanted.bytes >= 0 && !is_wanted(wanted.bits, wanted.bytes, label)) return;
    if (!is_finite(to_corners(read_box<float>(op.pred_boxes, image, anchor), op.format))) return;
    const float score = float(screen.score<double>(cls, obj));
    if (!(score >= screen.threshold)) return;
    const int32_t slot = atomic_add(candidates.sizes + image, 1);
    candidates.lists[image * capacity_of(op) + slot] = DetectionOrder::by_score(score, anchor * classes + label);
  };
  const auto take = [&](BestClass& best, const ClassRun& run, float obj) {
    uint32_t passing = 0;
#pragma unroll
    for (int i = 0; i < kClassesInFlight; ++i) {
      if (op.multi_label) passing |= screen.may_pass(run.scores[i], obj) << i;
      if (is_better_class(run.scores[i], best.score)) best = {run.scores[i], run.first + i * run.step};
    }
    for (; passing; passing &= passing - 1) {  // read again: indexing `scores` would put them in local memory
      const int32_t label = run.first + lowest_bit(passing) * run.step;
      add(run.anchor, element<float>(op.pred_cls, image, run.anchor, label), obj, label);
    }
  };
  BestClass best = BestClass::empty();
  if constexpr (ByRows) {
    best = fold_classes<BestClass>(op.pred_cls, image, active, own_anchor, kNaN, own_obj, take);
  } else {
    for (int32_t first = 0; active && first < classes; first += kClassesInFlight)
      take(best, ClassRun(op.pred_cls, image, own_anchor, first, 1, kNaN), own_obj);
  }
  if (!op.multi_label && screen.may_pass(best.score, own_obj)) add(own_anchor, best.score, own_obj, best.label);
}

// The whole of an image's NMS in one block, which stops once the list is full.
struct Suppressor {
  const Detect& op;
  const int64_t image;
  KeptList<kChunkWarps> kept;

  FASTDET_DEVICE Entry<float> entry_of(Detection detection) const {
    if (detection == DetectionOrder::kNone) return {nowhere<float>(), 0};
    const Located where = locate(detection, op.pred_cls.size[2]);
    return {to_corners(read_box<float>(op.pred_boxes, image, where.anchor), op.format),
            op.class_agnostic ? 0 : where.label};
  }

  // The threads are in order of score.
  FASTDET_DEVICE void add_chunk(Detection detection) {
    auto& staged = shared<Entry<float>[kChunk]>();
    const Rivalry<float> rivalry{IouKind::Iou, op.iou_threshold};
    const Entry<float> own = entry_of(detection);
    bool alive = detection != DetectionOrder::kNone;
    // Each vote also ends the last use of `staged`, and publishes the block's writes to the list.
    for (int64_t first = 0; first < kept.count && sync_block_any(alive); first += kChunk) {
      const int64_t slot = first + thread_index();
      staged[thread_index()] = entry_of(slot < kept.count ? kept.values[slot] : DetectionOrder::kNone);
      sync_block();  // the kept boxes are staged
      for (int i = 0; i < kChunk && first + i < kept.count && alive; i += kWarp)
        alive = !rivalry.rivals<false>(staged + i, kAllLanes, own);
    }
    if (!sync_block_any(alive)) return;
    staged[thread_index()] = own;
    sync_warp();  // this warp's boxes are staged
    const uint32_t earlier = ballot(alive) & lanes_before();
    const uint32_t rivals = rivalry.rivals<true>(staged + warp_index() * kWarp, alive ? earlier : 0, own);
    for (int warp = 0; warp < kChunkWarps && kept.count < kept.limit; ++warp) {
      const uint32_t survivors = kept.settle(warp, alive, rivals, detection);
      if (alive && warp < warp_index()) alive = !rivalry.rivals<false>(staged + warp * kWarp, survivors, own);
    }
  }
};

__global__ void __launch_bounds__(kChunk, 1) suppress(const Detect op, const Candidates candidates) {
  const int64_t image = block_index();
  Suppressor suppressor{op, image, {op.detections + image * op.slots, 0, op.slots}};
  auto& kept = suppressor.kept;
  const Detection* list = candidates.lists + image * capacity_of(op);
  const int32_t size = candidates.sizes[image];
  if (op.may_defer && size > kMostForOneBlock) {
    for (int32_t i = thread_index(); i < size; i += kChunk) kept.values[i] = list[i];
    kept.count = -size;
  } else {
    for (ChunkSorter<kChunk> sorter(size); sorter.remaining() && kept.count < kept.limit;)
      suppressor.add_chunk(sorter.next([&](int32_t i) { return list[i]; }));
  }
  if (thread_index() == 0) op.counts[image] = kept.count;
}

__global__ void __launch_bounds__(kThreads) write_results(const WriteDetections op) {
  const int64_t row = block_index() * kThreads + thread_index();
  if (row < op.pred_boxes.size[0] * op.slots) write_detection(op, row / op.slots, row % op.slots);
}

}  // namespace

void detect(const Context& context, const Detect& op) {
  const int64_t images = op.pred_cls.size[0], anchors = op.pred_cls.size[1];
  Candidates candidates;
  Workspace::carve(context, [&](Workspace& workspace) {
    candidates = {workspace.take<Detection>(images * capacity_of(op)), workspace.take<int32_t>(images)};
  });
  WantedClasses wanted{-1, {}};
  if (op.wanted_classes.data)
    memcpy(wanted.bits, op.wanted_classes.data,
           wanted.bytes = int32_t(min<int64_t>(op.wanted_classes.size, sizeof wanted.bits)));

  fill(context, candidates.sizes, images, 0);
  const bool by_rows = op.pred_cls.stride[2] == 1 && op.pred_cls.size[2] >= kLanesPerRow;
  int per_warp = kWarp;  // a warp reads its rows in turns, so a small batch is spread thinner
  while (by_rows && per_warp > kWarp / kLanesPerRow && images * anchors < per_warp * kWarpsToFill) per_warp /= 2;
  const int64_t blocks = divide_up(anchors, per_warp * kThreads / kWarp);
  launch(context, by_rows ? list_candidates<true> : list_candidates<false>, images * blocks, kThreads, op,
         Screen::of(op), candidates, wanted, per_warp, uint32_t(blocks));
  launch(context, suppress, images, kChunk, op, candidates);
}

void write_detections(const Context& context, const WriteDetections& op) {
  launch(context, write_results, divide_up(op.pred_boxes.size[0] * op.slots, kThreads), kThreads, op);
}

}  // namespace fastdet::cuda
