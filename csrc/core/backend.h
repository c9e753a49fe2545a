// What the bindings and a back end share. Python has checked every shape; outputs are contiguous.
#pragma once

#include "core/candidates.h"
#include "core/iou.h"

namespace fastdet {

struct Context {
  int device;
  void* stream;
  int threads;
  void* (*allocate)(void* owner, int64_t bytes);  // from torch; lives until the call returns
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

struct Simota {
  Tensor pred_boxes, pred_cls, pred_obj;   // [B, A, 4], [B, A, C], [1, B, A] or absent
  Tensor anchors;                          // [1, A, 3 or 4]
  Tensor gt_boxes, gt_labels, gt_centers;  // [B, G, 4], [1, B, G], [B, G, 2] or absent
  BoxFormat format;
  bool from_logits;
  CandidateRule rule;
  float center_radius;
  int32_t topk;  // at most A
  float iou_weight, cls_weight;
  int64_t positive_slots;  // P
  Matches matches;
  int64_t* labels;          // [B, A]
  float* boxes;             // [B, A, 4]
  int64_t* num_positives;   // [B]
  int64_t* positive_index;  // [B, P]
};

template <class Op> using Kernel = void (*)(const Context&, const Op&);

struct Backend {
  const char* name;
  Kernel<BoxIou> box_iou;
  Kernel<BoxIouBackward> box_iou_backward;
  Kernel<CandidateMasks> candidate_masks;
  Kernel<DynamicK> dynamic_k_match;
  Kernel<Simota> simota_assign;
};

// Defines `backend` in a namespace whose sources provide the kernels.
#define FASTDET_DEFINE_BACKEND(name)                            \
  void box_iou(const Context&, const BoxIou&);                  \
  void box_iou_backward(const Context&, const BoxIouBackward&); \
  void candidate_masks(const Context&, const CandidateMasks&);  \
  void dynamic_k_match(const Context&, const DynamicK&);        \
  void simota_assign(const Context&, const Simota&);            \
  extern const Backend backend;                                 \
  const Backend backend { name, box_iou, box_iou_backward, candidate_masks, dynamic_k_match, simota_assign }

}  // namespace fastdet
