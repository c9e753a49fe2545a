// postprocess: list each image's candidates, then suppress only as many of the best as it takes.
#include "core/postprocess.h"

#include "cpu/load.h"
#include "cpu/nms.h"
#include "cpu/runtime.h"
#include "cpu/sort.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kChunk = 1024, kRowsAhead = 4;
constexpr float kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// One image's candidates. Pairs that pass the cheap test wait here until they fill some batches.
class Lister {
 public:
  Lister(const Detect& op, const Screen& screen, int64_t image, Detection* list)
      : op_(op), screen_(screen), image_(image), list_(list) {}

  int64_t run() {
    const Tensor& cls = op_.pred_cls;
    const bool across_anchors = cls.size[2] < kLanes || (cls.stride[1] == 1 && cls.stride[2] != 1);
    float scratch[kChunk];
    for (float& obj : scratch) obj = screen_.certain();
    for (int64_t first = 0; first < cls.size[1]; first += kChunk) {
      const int count = int(min<int64_t>(kChunk, cls.size[1] - first));
      const Tensor& from = op_.pred_obj;
      const float* obj =
          from.data ? view_run(from, offset_of(from, 0, image_, first), from.stride[2], count, kNaN, scratch) : scratch;
      int32_t rows[kChunk];
      int size = 0;
      for (int i = 0; i < count; i += kLanes) {
        for_each_bit(bits_of(screen_.may_pass(load(obj + i))) & low_bits(count - i),
                     [&](int lane) { rows[size++] = i + lane; });
      }
      if (across_anchors) {
        for (int i = 0, end; i < size; i = end) {
          for (end = i + 1; end < size && rows[end] - rows[end - 1] <= 2 * kLanes;) ++end;
          const int start = rows[i] / kLanes * kLanes;
          scan_anchors(first + start, min<int>(round_up(rows[end - 1] + 1, kLanes), count) - start, obj + start);
        }
        continue;
      }
      for (int i = -kRowsAhead; i < size; ++i) {
        if (i + kRowsAhead < size) prefetch_run(cls, offset_of(cls, image_, first + rows[i + kRowsAhead], 0));
        if (i >= 0) scan_classes(first + rows[i], obj[rows[i]]);
      }
    }
    flush();
    return listed_;
  }

 private:
  // The lanes run along one anchor's classes.
  void scan_classes(int64_t anchor, float obj) {
    const Tensor& cls = op_.pred_cls;
    float scratch[kChunk], best = kNaN;
    int64_t best_label = 0;
    for (int64_t first = 0; first < cls.size[2]; first += kChunk) {
      const int count = int(min<int64_t>(kChunk, cls.size[2] - first));
      const float* scores = view_run(cls, offset_of(cls, image_, anchor, first), cls.stride[2], count, kNaN, scratch);
      if (op_.multi_label) {
        for (int i = 0; i < count; i += kLanes) {
          for_each_bit(bits_of(screen_.may_pass(load(scores + i), Floats(obj))),
                       [&](int lane) { add(anchor, first + i + lane, scores[i + lane], obj); });
        }
        continue;
      }
      Floats lanes(-kInfinity);
      for (int i = 0; i < count; i += kLanes) lanes = max_ignoring_nan(load(scores + i), lanes);
      const float top = highest_lane(lanes);
      // No early exit: where it would fall is unpredictable.
      Floats place(kInfinity), places = load(kCounting);
      for (int i = 0; i < count; i += kLanes, places += Floats(kLanes))
        place = min(place, select(load(scores + i) == Floats(top), places, Floats(kInfinity)));
      const float first_place = lowest_lane(place);
      if (first_place < kInfinity && is_better_class(top, best)) best = top, best_label = first + int(first_place);
    }
    if (screen_.may_pass(best, obj)) add(anchor, best_label, best, obj);
  }

  // The lanes run along consecutive anchors, a class at a time.
  void scan_anchors(int64_t first, int count, const float* obj) {
    const Tensor& cls = op_.pred_cls;
    float scratch[kChunk], best[kChunk];
    int32_t best_label[kChunk];
    for (int i = 0; i < count; i += kLanes)
      Floats(kNaN).store_unaligned(best + i), Batch<int32_t>(0).store_unaligned(best_label + i);
    const auto add_passing = [&](const float* scores, auto label_of) {
      for (int i = 0; i < count; i += kLanes) {
        for_each_bit(bits_of(screen_.may_pass(load(scores + i), load(obj + i))),
                     [&](int lane) { add(first + i + lane, label_of(i + lane), scores[i + lane], obj[i + lane]); });
      }
    };
    for (int32_t label = 0; label < cls.size[2]; ++label) {
      const float* scores = view_run(cls, offset_of(cls, image_, first, label), cls.stride[1], count, kNaN, scratch);
      if (op_.multi_label) {
        add_passing(scores, [&](int) { return label; });
        continue;
      }
      for (int i = 0; i < count; i += kLanes) {
        const Floats score = load(scores + i), so_far = load(best + i);
        const auto is_better = is_better_class(score, so_far);
        select(is_better, score, so_far).store_unaligned(best + i);
        select(xsimd::batch_bool_cast<int32_t>(is_better), Batch<int32_t>(label), load(best_label + i))
            .store_unaligned(best_label + i);
      }
    }
    if (!op_.multi_label) add_passing(best, [&](int i) { return best_label[i]; });
  }

  FASTDET_INLINE void add(int64_t anchor, int64_t label, float cls, float obj) {
    if (op_.wanted_classes.data && !is_wanted(op_.wanted_classes.data, op_.wanted_classes.size, label)) return;
    anchor_[waiting_] = int32_t(anchor), label_[waiting_] = int32_t(label), cls_[waiting_] = cls, obj_[waiting_] = obj;
    if (++waiting_ == kChunk) flush();
  }

  void flush() {
    for (int i = waiting_; i % kLanesOf<double>; ++i) cls_[i] = obj_[i] = 0;
    for (int i = 0; i < waiting_; i += kLanesOf<double>)
      screen_.score(load(cls_ + i), load(obj_ + i)).store_unaligned(cls_ + i);
    for (int i = 0; i < waiting_; ++i) {
      const float score = float(cls_[i]);
      list_[listed_] = DetectionOrder::by_score(score, int32_t(anchor_[i] * op_.pred_cls.size[2] + label_[i]));
      listed_ += (score >= screen_.threshold) &
                 is_finite(to_corners(read_box<float>(op_.pred_boxes, image_, anchor_[i]), op_.format));
    }
    waiting_ = 0;
  }

  const Detect& op_;
  const Screen screen_;
  const int64_t image_;
  Detection* const list_;
  int64_t listed_ = 0;
  int waiting_ = 0;
  int32_t anchor_[kChunk], label_[kChunk];
  double cls_[kChunk], obj_[kChunk];
};

// NMS on the best few candidates gives exactly the start of NMS on all, so more are tried only if needed.
struct Attempt {
  int64_t before, wanted;  // how many the last attempt put first, and how many this one is to try

  FASTDET_INLINE int64_t size_for(int64_t candidates) const { return candidates < 3 * wanted ? candidates : wanted; }
};

// False if too few of those tried were kept.
bool suppress(const Detect& op, int64_t image, Detection* candidates, int64_t count, Attempt attempt,
              Suppressor<float, Detection>& suppressor) {
  const int64_t classes = op.pred_cls.size[2], tried = attempt.size_for(count);
  if (tried < count) move_lowest_first(candidates + attempt.before, count - attempt.before, tried - attempt.before);
  for (int64_t i = 0; i < tried; ++i) {
    const Located where = locate(candidates[i], classes);
    suppressor.tree.boxes.set(i, to_corners(read_box<float>(op.pred_boxes, image, where.anchor), op.format));
    suppressor.tree.labels[i] = where.label, suppressor.ranks[i] = candidates[i];
  }
  const int64_t kept = suppressor.run(tried, op.class_agnostic ? 1 : int32_t(classes), IouKind::Iou, op.iou_threshold);
  op.counts[image] = min(kept, op.slots);
  memcpy(op.detections + image * op.slots, suppressor.kept, op.counts[image] * sizeof(Detection));
  return kept >= op.slots || tried == count;
}

}  // namespace

void detect(const Context& context, const Detect& op) {
  const int64_t images = op.pred_cls.size[0], capacity = capacity_of(op);
  for (int64_t image = 0; image < images; ++image) op.counts[image] = 0;
  if (!images || !op.slots) return;
  const int threads = int(min<int64_t>(min(context.threads, kMostThreads), images));
  const Screen screen = Screen::of(op);
  Detection* candidates;
  int64_t* pending;  // each image's number of candidates, until it is done
  Workspace::carve(context, [&](Workspace& workspace) {
    candidates = workspace.take<Detection>(images * capacity), pending = workspace.take<int64_t>(images);
  });
  parallel_for(threads, images, [&](int64_t image, int) {
    pending[image] = Lister(op, screen, image, candidates + image * capacity).run();
  });

  for (Attempt attempt{0, 4 * op.slots};; attempt = {attempt.wanted, 4 * attempt.wanted}) {
    int64_t most = 0;
    int workers = 0;
    for (int64_t image = 0; image < images; ++image)
      most = max(most, attempt.size_for(pending[image])), workers = min(workers + (pending[image] > 0), threads);
    if (!most) return;
    Suppressor<float, Detection> suppressors[kMostThreads];
    Workspace::Spare spare;
    const auto layout = [&](Workspace& workspace) {
      for (int i = 0; i < workers; ++i) suppressors[i] = {workspace, most};
    };
    Workspace::carve(context, layout, &spare);
    parallel_for(workers, images, [&](int64_t image, int worker) {
      if (pending[image] &&
          suppress(op, image, candidates + image * capacity, pending[image], attempt, suppressors[worker]))
        pending[image] = 0;
    });
  }
}

void write_detections(const Context& context, const WriteDetections& op) {
  parallel_ranges(context.threads, op.pred_boxes.size[0], divide_up(1 << 13, op.slots + 1),
                  [&](int64_t begin, int64_t end, int) {
                    const WriteDetections own = op;  // a copy that the stores cannot alias
                    for (int64_t image = begin; image < end; ++image) {
                      for (int64_t slot = 0; slot < own.slots; ++slot) write_detection(own, image, slot);
                    }
                  });
}

}  // namespace fastdet::FASTDET_ISA
