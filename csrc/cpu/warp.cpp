// Each pixel's value depends on its place alone, never on its lane, so every instruction set gives the same bytes.
#include "cpu/pixels.h"

namespace fastdet::FASTDET_ISA {
namespace {

using Channels = Batch<uint16_t>;  // two of each pixel's

// The two neighbours along one axis. They are always inside the image: beyond it, their weights fall to 0.
struct Neighbours {
  Batch<int32_t> first;
  Floats first_weight, second_weight;
};

FASTDET_INLINE Neighbours neighbours_of(const Floats& position, int64_t size) {
  const auto positive = [](const Floats& x) { return max_ignoring_nan(x, Floats(0)); };
  const Batch<int32_t> first = to_int(min(positive(position), Floats(float(size - 2))));
  const Floats past = position - to_float(first);
  return {first, positive(1.0f - abs(past)), positive(min(past, 2.0f - past))};
}

// Where a run of the canvas reads the image.
struct Taps {
  alignas(64) int32_t offset[kRun];  // of the top left neighbour
  // Running sums of the four weights, out of 256, in both halves. Rounded singly, they could pass 256 and overflow.
  alignas(64) uint32_t sums[4][kRun];
};

FASTDET_INLINE void find_taps(const AddWarped& op, int x, int64_t y, int count, Taps& taps) {
  const Floats column_step(float(op.column.per_x)), column_start(float(op.column.per_y * y + op.column.start));
  const Floats row_step(float(op.row.per_x)), row_start(float(op.row.per_y * y + op.row.start)), whole(256 * op.weight);
  const int64_t height = op.image.size[0], width = op.image.size[1];
  const Batch<int32_t> pitch(int32_t(op.image.stride[0]));
  Floats xs = lane_numbers() + float(x);
  for (int i = 0; i < count; i += kLanes, xs += float(kLanes)) {
    const Neighbours columns = neighbours_of(xs * column_step + column_start, width);
    const Neighbours rows = neighbours_of(xs * row_step + row_start, height);
    (rows.first * pitch + (columns.first << 1) + columns.first).store_aligned(taps.offset + i);
    const Floats top = rows.first_weight * whole, bottom = rows.second_weight * whole;
    const Floats weights[] = {top * columns.first_weight, top * columns.second_weight, bottom * columns.first_weight,
                              bottom * columns.second_weight};
    Floats sum(0.5f);
    for (int tap = 0; tap < 4; ++tap) {
      const Pixels rounded = xsimd::bitwise_cast<uint32_t>(to_int(sum += weights[tap]));
      (rounded | rounded << 16).store_aligned(taps.sums[tap] + i);
    }
  }
}

// Eight bytes for each lane: both neighbours in a row at once, which is faster than any gather instruction.
struct Window {
  Pixels low, high;
};

template <int Half> struct Deinterleave {
  // Within each 16 bytes, where shuffles are cheapest.
  static constexpr uint32_t get(size_t i, size_t size) { return (i & 2 ? size : 0) + (i & ~3) + (i & 1) * 2 + Half; }
};

template <size_t... I>
FASTDET_INLINE Window window_at(const uint8_t* image, const int32_t* offset, std::index_sequence<I...>) {
  const auto bytes = [&](size_t lane) {
    uint64_t eight;
    memcpy(&eight, image + offset[lane], sizeof eight);
    return eight;
  };
  const Floats first = xsimd::bitwise_cast<float>(Batch<uint64_t>(bytes(I / 2 * 4 + I % 2)...));
  const Floats second = xsimd::bitwise_cast<float>(Batch<uint64_t>(bytes(I / 2 * 4 + I % 2 + 2)...));
  const auto half = [&](auto which) {
    using Order = Deinterleave<decltype(which)::value>;
    return xsimd::bitwise_cast<uint32_t>(
        xsimd::shuffle(first, second, xsimd::make_batch_constant<uint32_t, Floats::arch_type, Order>()));
  };
  return {half(std::integral_constant<int, 0>()), half(std::integral_constant<int, 1>())};
}

FASTDET_INLINE void add_samples(const AddWarped& op, const Taps& taps, int count, uint32_t* pixels) {
  constexpr auto kPairs = std::make_index_sequence<kLanes / 2>();
  // The two spare bytes lie after the upper pixels and before the lower, so they too are inside the image.
  const uint8_t *upper = static_cast<const uint8_t*>(op.image.data), *lower = upper + op.image.stride[0] - 2;
  const Batch<uint8_t> fill(op.fill);
  const Channels wide_fill(op.fill);
  for (int i = 0; i < count; i += kLanes) {
    const Window top = window_at(upper, taps.offset + i, kPairs), bottom = window_at(lower, taps.offset + i, kPairs);
    const Pixels neighbours[] = {top.low, top.low >> 24 | top.high << 8, bottom.low >> 16 | bottom.high << 16,
                                 bottom.high >> 8};
    const auto sum_to = [&](int tap) { return xsimd::bitwise_cast<uint16_t>(load(taps.sums[tap] + i)); };
    Channels blue_red = (Channels(256) - sum_to(3)) * wide_fill + Channels(128), green = blue_red;
    for (int tap = 0; tap < 4; ++tap) {
      const Channels weight = tap ? sum_to(tap) - sum_to(tap - 1) : sum_to(0);
      const Channels channels = xsimd::bitwise_cast<uint16_t>(neighbours[tap]);
      blue_red += (channels & Channels(0xff)) * weight, green += (channels >> 8) * weight;
    }
    const auto sample = xsimd::bitwise_cast<uint8_t>(blue_red >> 8 | (green & Channels(0xff00)));
    const auto before = xsimd::bitwise_cast<uint8_t>(load(pixels + i));
    const auto after = ssub(sadd(before, ssub(sample, fill)), ssub(fill, sample));
    xsimd::bitwise_cast<uint32_t>(after).store_aligned(pixels + i);
  }
}

// Cuts a row of the canvas to where it may meet the image on one axis. That only saves time.
FASTDET_INLINE void narrow(const Projection& axis, int64_t size, int64_t y, double& begin, double& end) {
  const double start = axis.per_y * y + axis.start, low = -1 - start, high = size - start;
  if (axis.per_x == 0) {
    if (low >= 0 || high <= 0) end = 0;
    return;
  }
  const double one = low / axis.per_x, other = high / axis.per_x;
  begin = at_least(begin, min(one, other)), end = at_most(end, max(one, other) + 1);
}

}  // namespace

void add_warped(const Context& context, const AddWarped& op) {
  for_each_row(context, op.canvas, [&](int64_t y) {
    double begin = 0, end = op.canvas.width;
    narrow(op.column, op.image.size[1], y, begin, end);
    narrow(op.row, op.image.size[0], y, begin, end);
    if (begin >= end) return;
    edit_row(op.canvas, y, int(begin), int(end), [&](int x, int count, uint32_t* pixels) {
      Taps taps;
      find_taps(op, x, y, count, taps);
      add_samples(op, taps, count, pixels);
    });
  });
}

}  // namespace fastdet::FASTDET_ISA
