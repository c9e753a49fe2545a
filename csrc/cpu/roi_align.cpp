#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace fastdet::FASTDET_ISA {
namespace {

// A RoI along one axis of the map.
struct Axis {
  float start, bin;
  int64_t samples, length;

  FASTDET_INLINE Axis(float low, float high, int64_t side, int64_t length) : start(low - 0.5f), length(length) {
    bin = (high - 0.5f - start) / float(side);
    samples = bin > 0 ? int64_t(__builtin_ceilf(min(bin, float(length)))) : 0;
  }

  // Calls `visit(pixel, weight)` once for each pixel that the samples of a bin read.
  template <class Visit> FASTDET_INLINE void for_each_pixel(int64_t index, Visit visit) const {
    int64_t pixel = -1;
    float here = 0, next = 0;
    for (int64_t sample = 0; sample < samples; ++sample) {
      const float place = start + float(index) * bin + (float(sample) + 0.5f) * bin / float(samples);
      const int64_t low = place > 0 ? int64_t(min(place, float(length - 2))) : 0;
      if (pixel < 0) pixel = low;
      for (; pixel < low; ++pixel) visit(pixel, here), here = next, next = 0;
      here += (1 - (place - float(low))) / float(samples), next += (place - float(low)) / float(samples);
    }
    if (pixel >= 0) visit(pixel, here), visit(pixel + 1, next);
  }
};

}  // namespace

void roi_align_backward(const Context& context, const RoiAlignBackward& op) {
  // Threads share out the channels, so that every sum keeps its order.
  const int64_t share = round_up(divide_up(op.channels, context.threads), 16);
  parallel_ranges(context.threads, op.channels, max<int64_t>(share, 1), [&](int64_t begin, int64_t end, int) {
    for (int64_t number = 0; number < op.count; ++number) {
      const float* roi = op.rois + 5 * number;
      const Axis across(roi[1], roi[3], op.side, op.width), down(roi[2], roi[4], op.side, op.height);
      for (int64_t bin = 0; bin < op.side * op.side; ++bin) {
        const float* __restrict upstream = op.upstream + (number * op.side * op.side + bin) * op.channels;
        down.for_each_pixel(bin / op.side, [&](int64_t y, float of_row) {
          across.for_each_pixel(bin % op.side, [&](int64_t x, float of_column) {
            float* __restrict pixel = op.gradient + ((int64_t(roi[0]) * op.height + y) * op.width + x) * op.channels;
            const float weight = of_row * of_column;
            int64_t channel = begin;
            for (; channel + kLanes <= end; channel += kLanes)
              (load(pixel + channel) + load(upstream + channel) * weight).store_unaligned(pixel + channel);
            for (; channel < end; ++channel) pixel[channel] += upstream[channel] * weight;
          });
        });
      }
    }
  });
}

}  // namespace fastdet::FASTDET_ISA
