// To HSV and back in one pass. Nothing in between is rounded to a byte.
#include "cpu/pixels.h"

namespace fastdet::FASTDET_ISA {
namespace {

template <class T> struct Hsv {
  T hue;  // in sixths of a turn from red
  T chroma, value;
};

FASTDET_INLINE Floats clamped(const Floats& x, float high) { return min(max_ignoring_nan(x, Floats(0)), Floats(high)); }

// The hue is from -1 to 5, and 0 for a grey. It is still to be divided by the chroma.
FASTDET_INLINE Hsv<Floats> split(const Pixels& pixels) {
  using Integers = Batch<int32_t>;
  const auto channel = [&](int shift) { return xsimd::bitwise_cast<int32_t>(pixels >> shift & Pixels(0xff)); };
  const Integers blue = channel(0), green = channel(8), red = channel(16);
  const Integers value = max(max(blue, green), red), chroma = value - min(min(blue, green), red);
  const Integers hue = select(value == red, green - blue,
                              select(value == green, blue - red + (chroma << 1), red - green + (chroma << 2)));
  return {to_float(hue), to_float(chroma), to_float(value)};
}

FASTDET_INLINE Hsv<Floats> shifted(const Hsv<Floats>& colour, const ShiftHsv& op) {
  const Floats saturation = colour.chroma / max(colour.value, Floats(1)) + op.saturation / 255;
  const Floats value = clamped(colour.value + op.value, 255);
  const Floats hue = colour.hue / max(colour.chroma, Floats(1)) + op.hue;
  return {select(hue >= 6.0f, hue - 6.0f, hue), value * clamped(saturation, 1), value};
}

// A channel is full within a sixth of a turn of its own hue, and at its least from two sixths away.
FASTDET_INLINE Pixels joined(const Hsv<Floats>& colour) {
  const auto channel = [&](const Floats& fading) {
    return xsimd::bitwise_cast<uint32_t>(to_int(colour.value + 0.5f - colour.chroma * clamped(fading, 1)));
  };
  return channel(abs(colour.hue - 4.0f) - 1.0f) | channel(abs(colour.hue - 2.0f) - 1.0f) << 8 |
         channel(2.0f - abs(colour.hue - 3.0f)) << 16;
}

}  // namespace

void shift_hsv(const Context& context, const ShiftHsv& op) {
  for_each_row(context, op.canvas, [&](int64_t y) {
    edit_row(op.canvas, y, 0, op.canvas.width, [op](int, int count, uint32_t* pixels) {
      LocalColumns<Hsv, float, kRun> storage;
      const Columns<Hsv> colours = storage.view();
      for (int i = 0; i < count; i += kLanes) colours.set(i, split(load(pixels + i)));
      for (int i = 0; i < count; i += kLanes) colours.set(i, shifted(colours.batch(i), op));
      for (int i = 0; i < count; i += kLanes) joined(colours.batch(i)).store_aligned(pixels + i);
    });
  });
}

}  // namespace fastdet::FASTDET_ISA
