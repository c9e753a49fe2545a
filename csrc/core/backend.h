// What the bindings and a back end share. Python has checked every shape; outputs are contiguous.
#pragma once

#include "core/candidates.h"
#include "core/iou.h"
#include "core/pixels.h"
#include "core/roi_align.h"
#include "core/winograd.h"

namespace fastdet {

struct Context {
  int device;
  void* stream;
  int threads;
  void* (*allocate)(void* owner, int64_t bytes);         // from torch; lives until the call returns
  const void* (*evaluate)(void* owner, void* function);  // of a Deferred; likewise
  void* owner;
};

struct BoxPairs {
  Tensor first, second;  // [B, N, 4], [B, M, 4]
  IouKind kind;
  bool aligned;
  BoxFormat format;
  bool in_double;  // the precision of the arithmetic and of the outputs
};

struct BoxIou {
  BoxPairs pairs;
  void* scores;  // [B, N, M]; aligned: [B, N]
};

struct BoxIouBackward {
  BoxPairs pairs;
  Tensor upstream;  // [B, N, M]; aligned: [1, B, N]
  bool of_first;
  void* gradient;  // [B, N, 4] or [B, M, 4]
};

// A backward call as the boxes whose gradient is wanted see it.
struct GradientSides {
  Tensor own, other;
  Tensor upstream;  // [B, own, others]; aligned: [B, own, 1]
};

FASTDET_INLINE GradientSides sides_of(const BoxIouBackward& op) {
  const Tensor &first = op.pairs.first, &second = op.pairs.second, &u = op.upstream;
  const Tensor transposed{u.data, u.dtype, {u.size[0], u.size[2], u.size[1]}, {u.stride[0], u.stride[2], u.stride[1]}};
  const Tensor column{u.data, u.dtype, {u.size[1], u.size[2], 1}, {u.stride[1], u.stride[2], 0}};
  if (op.of_first) return {first, second, op.pairs.aligned ? column : u};
  return {second, first, op.pairs.aligned ? column : transposed};
}

struct CandidateMasks {
  Tensor anchors, gt_boxes;  // [1, A, 3 or 4], [B, G, 4]
  float center_radius;
  BoxFormat format;
  bool *in_box, *in_center;  // [B, G, A]
};

struct Matches {
  int64_t* gt_index;  // [B, A], as are the others
  float* iou;
  bool* foreground;
};

FASTDET_INLINE void write_match(const Matches& out, int64_t row, int32_t index, float iou) {
  out.gt_index[row] = index, out.iou[row] = iou, out.foreground[row] = index >= 0;
}

struct DynamicK {
  Tensor cost, iou, preferred;  // [B, G, A]; preferred may be absent
  int32_t topk;                 // at most A
  Matches matches;
};

// What every assigner is given. One that matches anchor boxes has those as its predictions.
struct Problem {
  Tensor pred_boxes, pred_cls;             // [B or 1, A, 4], [B, A, C] or absent
  Tensor anchors;                          // [1, A, 3 or 4]; if absent, the centres of pred_boxes
  Tensor valid;                            // [1, B, A] or absent
  Tensor gt_boxes, gt_labels, gt_centers;  // [B, G, 4], [1, B, G], [B, G, 2] or absent
  BoxFormat format;
  int64_t classes;
  int32_t topk;  // at most A
};

struct Assignment {
  int64_t positive_slots;  // P
  Matches matches;
  int64_t* labels;          // [B, A]
  float* boxes;             // [B, A, 4]
  int64_t* num_positives;   // [B]
  int64_t* positive_index;  // [B, P]
};

struct Simota : Problem, Assignment {
  Tensor pred_obj;  // [1, B, A] or absent
  bool from_logits;
  CandidateRule rule;
  float center_radius, iou_weight, cls_weight;
};

struct TaskAligned : Problem, Assignment {
  bool from_logits;
  float alpha, beta, min_size;
  int32_t final_topk;
  float* scores;  // [B, A]
};

struct SoftLabel : Problem, Assignment {
  float center_radius, iou_weight;
};

struct Levels {
  static constexpr int kMost = 16;

  int32_t count;
  int32_t start[kMost + 1];  // each one's first anchor, then A
};

struct Atss : Problem, Assignment {
  Levels levels;
};

struct MaxIou : Problem {
  float positive_iou, negative_low, negative_high;
  float low_quality_iou;  // infinite for no such matches
  bool all_ties;
  Matches matches;
  int64_t* labels;  // [B, A]
  bool* ignored;    // [B, A]
};

struct Focal {
  Tensor pred_cls, labels, quality;  // [B, A, C], [1, B, A], [1, B, A] or absent
  float hit_weight, miss_weight, gamma;
};

struct FocalLoss : Focal {
  float* losses;  // [B, A]
};

struct FocalLossBackward : Focal {
  Tensor upstream;  // [1, B, A]
  float* gradient;  // [B, A, C]
};

struct DecodeYolox {
  Tensor pred_reg, anchors;  // [B, A, 4], [1, A, 3 or 4]
  BoxFormat format;
  float* boxes;  // [B, A, 4]
};

// An Assignment, as a loss reads it.
struct Positives {
  Tensor index;        // [1, B, P]: anchors, or -1
  Tensor labels, iou;  // [1, B, A]
  Tensor boxes;        // [B, A, 4]
  BoxFormat format;
};

// 1 - score, or 1 - score^2.
struct BoxLoss {
  IouKind kind;
  bool squared;
};

// A head's outputs, or their gradients.
struct YoloxOutputs {
  Tensor reg;       // [B, A, 4], raw; may be absent if there are boxes and no L1 loss
  Tensor boxes;     // [B, A, 4], cxcywh, from a head that decodes them itself; otherwise absent
  Tensor cls, obj;  // [B, A, C], [1, B, A]
};

struct YoloxTerms {
  YoloxOutputs pred;
  Tensor anchors;  // [1, A, 3 or 4]
  Positives positives;
  BoxLoss box_loss;
  float box_weight;
  bool use_l1;
};

template <class T> struct YoloxScalars {
  T total, box, obj, cls, l1;
};

struct YoloxLoss : YoloxTerms {
  Tensor counts;  // [1, 1, N]; their sum, or 1 if that is more, divides every loss
  YoloxScalars<float*> losses;
  float* normalizer;
};

struct YoloxLossBackward : YoloxTerms {
  Tensor normalizer;
  YoloxScalars<Tensor> upstream;  // absent for 0
  YoloxOutputs gradient;          // in any floating dtype, with any strides; all but obj start as 0
};

// A contiguous tensor that torch works out only if the kernel asks for it.
struct Deferred {
  void* function;
};

struct Nms {
  Tensor boxes, scores, classes;  // [1, N, 4], [1, 1, N], [1, 1, N] or absent
  Deferred order;                 // [N] int64, best first
  double threshold;
  IouKind kind;
  int64_t *kept, *count;  // [N], [1]
};

struct SoftNms {
  Tensor boxes, scores;  // [1, N, 4], [1, 1, N]
  bool gaussian;
  double sigma, threshold, min_score;
  int64_t* kept;      // [N]
  void* kept_scores;  // [N], float64 if the scores are, and otherwise float32
  int64_t* count;     // [1]
};

FASTDET_INLINE void write_kept(const SoftNms& op, int64_t slot, int64_t index, double score) {
  op.kept[slot] = index;
  if (op.scores.dtype == DType::Float64) {
    static_cast<double*>(op.kept_scores)[slot] = score;
  } else {
    static_cast<float*>(op.kept_scores)[slot] = float(score);
  }
}

// In the host's memory.
struct Bytes {
  const uint8_t* data;
  int64_t size;
};

// A detection is the Ranking<float>::by_score of its score and of anchor * C + label.
struct Detect {
  Tensor pred_boxes, pred_cls, pred_obj;  // [B, A, 4], [B, A, C], [1, B, A] or absent
  BoxFormat format;
  bool from_logits;
  float score_threshold, iou_threshold;
  bool class_agnostic, multi_label;
  Bytes wanted_classes;  // a bit a class; absent for all of them
  // Lets a back end leave an image with very many candidates to the caller, which needs a slot for each.
  // It then lists them all, in any order, and negates their count.
  bool may_defer;
  int64_t slots;        // K
  int64_t* detections;  // [B, K]
  int64_t* counts;      // [B]
};

struct WriteDetections {
  Tensor pred_boxes, detections;  // [B, A, 4], [1, B, K]
  const int64_t* counts;
  int64_t classes;
  BoxFormat format;
  int64_t slots;  // D
  float *boxes, *scores;
  int64_t *labels, *anchor_index;  // [B, D]
};

// Each kernel's name, its arguments, and their number when nested structs are flattened.
#define FASTDET_FOR_EACH_KERNEL(X)              \
  X(box_iou, BoxIou, 7)                         \
  X(box_iou_backward, BoxIouBackward, 9)        \
  X(candidate_masks, CandidateMasks, 6)         \
  X(dynamic_k_match, DynamicK, 7)               \
  X(simota_assign, Simota, 24)                  \
  X(task_aligned_assign, TaskAligned, 24)       \
  X(dynamic_soft_label_assign, SoftLabel, 20)   \
  X(atss_assign, Atss, 19)                      \
  X(max_iou_assign, MaxIou, 20)                 \
  X(focal_loss, FocalLoss, 7)                   \
  X(focal_loss_backward, FocalLossBackward, 8)  \
  X(decode_yolox, DecodeYolox, 4)               \
  X(yolox_loss, YoloxLoss, 21)                  \
  X(yolox_loss_backward, YoloxLossBackward, 24) \
  X(nms, Nms, 8)                                \
  X(soft_nms, SoftNms, 9)                       \
  X(detect, Detect, 14)                         \
  X(write_detections, WriteDetections, 10)

// Those that are null in every back end but the CPU's.
#define FASTDET_FOR_EACH_CPU_KERNEL(X) \
  X(add_warped, AddWarped, 12)         \
  X(shift_hsv, ShiftHsv, 6)            \
  X(to_tiles, ToTiles, 9)              \
  X(from_tiles, FromTiles, 9)          \
  X(roi_align_backward, RoiAlignBackward, 8)

template <class Op> using Kernel = void (*)(const Context&, const Op&);

#define FASTDET_KERNEL_FIELD(kernel, Op, fields) Kernel<Op> kernel = nullptr;
#define FASTDET_KERNEL_DECLARATION(kernel, Op, fields) void kernel(const Context&, const Op&);
#define FASTDET_KERNEL_ADDRESS(kernel, Op, fields) kernel,

struct Backend {
  const char* name;
  FASTDET_FOR_EACH_KERNEL(FASTDET_KERNEL_FIELD)
  FASTDET_FOR_EACH_CPU_KERNEL(FASTDET_KERNEL_FIELD)
};

// Defines `backend` in a namespace whose sources provide the kernels.
#define FASTDET_DEFINE_BACKEND(name, ...)             \
  FASTDET_FOR_EACH_KERNEL(FASTDET_KERNEL_DECLARATION) \
  extern const Backend backend;                       \
  const Backend backend { name, FASTDET_FOR_EACH_KERNEL(FASTDET_KERNEL_ADDRESS) __VA_ARGS__ }

}  // namespace fastdet
