// A batch holds one anchor's classes where those are many and adjacent, and otherwise one class of several anchors.
#include "core/focal.h"

#include "cpu/load.h"
#include "cpu/runtime.h"

namespace fastdet::FASTDET_ISA {
namespace {

constexpr int kRun = 256;  // classes, or anchors, at a time

// Up to kRun anchors of one image.
struct Block {
  const Focal& op;
  int64_t image, first, row;  // the last two of its first anchor, in the image and in the results
  int count, positives;
  int32_t labels[kRun];    // -1 for the background
  int32_t positive[kRun];  // the places of the others

  FASTDET_INLINE int64_t classes() const { return op.pred_cls.size[2]; }
  FASTDET_INLINE bool goes_by_rows() const { return op.pred_cls.stride[2] == 1 && classes() >= 16; }

  // Calls `take(i, term)` for each positive, at its label.
  template <class Take> FASTDET_INLINE void at_labels(Take take) const {
    float logits[kRun], qualities[kRun], losses[kRun], slopes[kRun];
    fill_last_batch(logits, positives, 0.0f), fill_last_batch(qualities, positives, 0.0f);
    with_data(op.pred_cls, [&](auto* data) {
      for (int j = 0; j < positives; ++j)
        logits[j] = float(data[offset_of(op.pred_cls, image, first + positive[j], labels[positive[j]])]);
    });
    for (int j = 0; j < positives; ++j) qualities[j] = read_quality(op, image, first + positive[j]);
    for (int j = 0; j < positives; j += kLanes) {
      const Term<Floats> term = hit_term(op, load(logits + j), load(qualities + j));
      term.loss.store_unaligned(losses + j), term.slope.store_unaligned(slopes + j);
    }
    for (int j = 0; j < positives; ++j) take(positive[j], Term<float>{losses[j], slopes[j]});
  }

  // Calls `visit(i, tensor, offset)` with each anchor's row. Short rows of another dtype are converted many at a time.
  template <class Visit> FASTDET_INLINE void for_each_row(Visit visit) const {
    const int64_t pitch = op.pred_cls.stride[1];
    const bool converts = op.pred_cls.dtype != DType::Float32 && pitch >= classes() && pitch <= 2 * kRun;
    float strip[16 * kRun];
    const Tensor converted{strip, DType::Float32};
    for (int begin = 0, rows = converts ? int(16 * kRun / pitch) : count; begin < count; begin += rows) {
      const int64_t offset = offset_of(op.pred_cls, image, first + begin, 0), size = min(rows, count - begin);
      if (converts) load_run(op.pred_cls, offset, 1, (size - 1) * pitch + classes(), 0.0f, strip);
      for (int i = 0; i < size; ++i)
        visit(begin + i, converts ? converted : op.pred_cls, (converts ? 0 : offset) + i * pitch);
    }
  }

  // Calls `take(first_class, term, repeated)` for each batch of an anchor's classes, with the label's left out.
  // The last batch ends with the row, so its first lanes may be `repeated`.
  template <class Take> FASTDET_INLINE void along_row(int i, const Tensor& from, int64_t offset, Take take) const {
    const auto run = [&](int64_t start, int64_t length, int repeated) __attribute__((always_inline)) {
      float scratch[kRun];
      const float* logits = view_run(from, offset + start, 1, length, -kInfinity, scratch);
      for (int64_t c = 0; c < length; c += kLanes) {
        Floats batch = load(logits + c);
        if (const uint64_t lane = labels[i] - start - c; lane < kLanes)
          batch = select(mask_of(1u << lane), Floats(-kInfinity), batch);
        take(start + c, miss_term(op, batch), repeated);
      }
    };
    const int64_t whole = classes() / kLanes * kLanes;
    for (int64_t start = 0; start < whole; start += kRun) run(start, min<int64_t>(kRun, whole - start), 0);
    if (whole < classes()) run(classes() - kLanes, kLanes, int(whole + kLanes - classes()));
  }

  // Calls `take(i, term)` for each batch of anchors, at one class. Those with that label are left out.
  template <class Take> FASTDET_INLINE void along_column(int64_t label, Take take) const {
    float scratch[kRun];
    const float* logits = view_run(op.pred_cls, offset_of(op.pred_cls, image, first, label), op.pred_cls.stride[1],
                                   count, -kInfinity, scratch);
    for (int i = 0; i < count; i += kLanes) {
      const auto is_hit = xsimd::batch_bool_cast<float>(load(labels + i) == Batch<int32_t>(int32_t(label)));
      take(i, miss_term(op, select(is_hit, Floats(-kInfinity), load(logits + i))));
    }
  }
};

template <class Visit> FASTDET_INLINE void for_each_block(const Context& context, const Focal& op, Visit visit) {
  const int64_t anchors = op.pred_cls.size[1], classes = op.pred_cls.size[2], per_image = divide_up(anchors, kRun);
  int64_t bad_row = -1;
  const auto run = [&](int64_t begin, int64_t end, int) {
    for (int64_t number = begin; number < end; ++number) {
      const int64_t image = number / per_image, first = number % per_image * kRun;
      Block block{op, image, first, image * anchors + first, int(min<int64_t>(kRun, anchors - first))};
      double given[kRun];
      load_run(op.labels, offset_of(op.labels, 0, image, first), op.labels.stride[2], block.count, -1.0, given);
      memset(block.labels, -1, sizeof block.labels);
      for (int start = 0; start < block.count; start += kLanesOf<double>) {
        const uint32_t others = ~bits_of(load(given + start) < Batch<double>(0)) & low_bits(kLanesOf<double>);
        for_each_bit(others, [&](int lane) {
          const int i = start + lane;
          if (is_bad_label(given[i], classes)) __atomic_store_n(&bad_row, block.row + i, __ATOMIC_RELAXED);
          if (is_class(given[i], classes)) block.labels[i] = int32_t(given[i]), block.positive[block.positives++] = i;
        });
      }
      visit(block);
    }
  };
  parallel_ranges(context.threads, op.pred_cls.size[0] * per_image, divide_up(128, classes + 1), run);
  if (bad_row >= 0) refuse_class(op, element<double>(op.labels, 0, bad_row / anchors, bad_row % anchors));
}

}  // namespace

void focal_loss(const Context& context, const FocalLoss& op) {
  for_each_block(context, op, [&](const Block& block) {
    float sums[kRun] = {};
    if (block.goes_by_rows()) {
      block.for_each_row([&](int i, const Tensor& from, int64_t offset) {
        Floats sum(0);
        block.along_row(i, from, offset, [&](int64_t, const Term<Floats>& term, int repeated) {
          sum += repeated ? select(mask_of(low_bits(repeated)), Floats(0), term.loss) : term.loss;
        });
        sums[i] = reduce_add(sum);
      });
    } else {
      for (int64_t label = 0; label < block.classes(); ++label) {
        block.along_column(
            label, [&](int i, const Term<Floats>& term) { (load(sums + i) + term.loss).store_unaligned(sums + i); });
      }
    }
    block.at_labels([&](int i, const Term<float>& term) { sums[i] += term.loss; });
    memcpy(op.losses + block.row, sums, block.count * sizeof(float));
  });
}

void focal_loss_backward(const Context& context, const FocalLossBackward& op) {
  for_each_block(context, op, [&](const Block& block) {
    const int64_t classes = block.classes();
    float *const gradient = op.gradient + block.row * classes, upstream[kRun], column[kRun];
    load_run(op.upstream, offset_of(op.upstream, 0, block.image, block.first), op.upstream.stride[2], block.count, 0.0f,
             upstream);
    const auto scaled = [](const Term<Floats>& term, const Floats& by) {
      return select(by == Floats(0), Floats(0), term.slope * by);
    };
    if (block.goes_by_rows()) {
      block.for_each_row([&](int i, const Tensor& from, int64_t offset) {
        block.along_row(i, from, offset, [&](int64_t first, const Term<Floats>& term, int) {
          scaled(term, upstream[i]).store_unaligned(gradient + i * classes + first);
        });
      });
    } else {
      for (int64_t label = 0; label < classes; ++label) {
        block.along_column(label, [&](int i, const Term<Floats>& term) {
          scaled(term, load(upstream + i)).store_unaligned(column + i);
        });
        for (int i = 0; i < block.count; ++i) gradient[i * classes + label] = column[i];
      }
    }
    block.at_labels([&](int i, const Term<float>& term) {
      if (upstream[i] != 0) gradient[i * classes + block.labels[i]] = term.slope * upstream[i];
    });
  });
}

}  // namespace fastdet::FASTDET_ISA
