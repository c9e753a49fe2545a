// postprocess in four launches: clear the counters, list the candidates, suppress (a block for each
// image), and write the results.
#include "core/postprocess.h"
#include "core/workspace.h"
#include "cuda/memory.h"
#include "cuda/nms.h"

namespace fastdet::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 5;  // loads that a thread starts before it waits for one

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
};

// `Lanes` threads share an anchor: eight where its classes are adjacent, one where the anchors are.
template <int Lanes>
__global__ void __launch_bounds__(kThreads)
    list_candidates(const Detect op, const Screen screen, const Candidates candidates, const WantedClasses wanted) {
  const int64_t anchors = op.pred_cls.size[1], classes = op.pred_cls.size[2],
                blocks = divide_up(anchors * Lanes, kThreads);
  const int64_t image = block_index() / blocks, anchor = (block_index() % blocks * kThreads + thread_index()) / Lanes;
  float obj = kNaN;
  if (anchor < anchors) obj = op.pred_obj.data ? element<float>(op.pred_obj, 0, image, anchor) : screen.certain();
  const bool active =
      screen.may_pass(obj) && is_finite(to_corners(read_box<float>(op.pred_boxes, image, anchor), op.format));
  if (!ballot(active)) return;

  const auto add = [&](float cls, int32_t label) {
    if (!screen.may_pass(cls, obj) || (wanted.bytes >= 0 && !is_wanted(wanted.bits, wanted.bytes, label))) return;
    const float score = float(screen.score<double>(cls, obj));
    if (!(score >= screen.threshold)) return;
    const int32_t slot = atomic_add(candidates.sizes + image, 1);
    candidates.lists[image * capacity_of(op) + slot] =
        DetectionOrder::by_score(score, int32_t(anchor * classes + label));
  };
  BestClass best{kNaN, 0};
  for (int32_t first = thread_index() % Lanes; active && first < classes; first += kInFlight * Lanes) {
    float scores[kInFlight];
    read_classes<Lanes>(op.pred_cls, image, anchor, first, kNaN, scores);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (op.multi_label) add(scores[i], first + i * Lanes);
      if (is_better_class(scores[i], best.score)) best = {scores[i], first + i * Lanes};
    }
  }
  if (op.multi_label) return;
  best = reduce<Lanes>(best, [](BestClass a, BestClass b) {
    return is_better_class(b.score, a.score) || (b.score == a.score && b.label < a.label) ? b : a;
  });
  if (thread_index() % Lanes == 0) add(best.score, best.label);
}

struct Predictions {
  const Detect& op;
  int64_t image;

  FASTDET_DEVICE Entry<float> entry(int32_t index) const {
    const Located where = locate(index, op.pred_cls.size[2]);
    return make_entry(to_corners(read_box<float>(op.pred_boxes, image, where.anchor), op.format),
                      op.class_agnostic ? 0 : where.label);
  }
};

__global__ void __launch_bounds__(kNmsThreads) suppress(const Detect op, const Candidates candidates) {
  const int64_t image = block_index();
  const Predictions predictions{op, image};
  const Suppressor<float, Predictions> suppressor{predictions, IouKind::Iou, op.iou_threshold,
                                                  op.detections + image * op.slots};
  const Detection* list = candidates.lists + image * capacity_of(op);
  const int32_t size = candidates.sizes[image];
  int64_t count = -size;
  if (op.may_defer && size > kMostForOneBlock) {
    for (int32_t i = thread_index(); i < size; i += kNmsThreads) suppressor.kept[i] = list[i];
  } else {
    count = suppressor.run(size, [&](int32_t i) { return list[i]; }, ~uint64_t(0), op.slots);
  }
  if (thread_index() == 0) op.counts[image] = count;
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
  const bool by_rows = op.pred_cls.stride[2] == 1 && op.pred_cls.size[2] >= 8;
  launch(context, by_rows ? list_candidates<8> : list_candidates<1>,
         images * divide_up(anchors * (by_rows ? 8 : 1), kThreads), kThreads, op, Screen::of(op), candidates, wanted);
  launch(context, suppress, images, kNmsThreads, op, candidates);
}

void write_detections(const Context& context, const WriteDetections& op) {
  launch(context, write_results, divide_up(op.pred_boxes.size[0] * op.slots, kThreads), kThreads, op);
}

}  // namespace fastdet::cuda
