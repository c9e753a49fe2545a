// Pixels of three bytes, a 32-bit lane each.
#pragma once

#include "core/pixels.h"
#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace fastdet::FASTDET_ISA {

using Pixels = Batch<uint32_t>;  // blue is the lowest byte, and the highest means nothing

constexpr int kRun = 256;  // pixels at a time, so that each stage is a short loop over the first cache

FASTDET_INLINE Floats lane_numbers() {
  alignas(64) static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

// Copies pixels from a pitch of `From` bytes to one of `To`. It touches nothing beyond the last pixel's three.
template <int From, int To> FASTDET_INLINE void repack(const uint8_t* from, int count, uint8_t* to) {
  int i = 0;
#if defined(__SSSE3__) || defined(__aarch64__)
  using Sixteen = xsimd::make_sized_batch_t<uint8_t, 16>;
  uint8_t places[16];
  for (int byte = 0; byte < 16; ++byte) places[byte] = (byte / To * From + byte % To) % 16;
  const Sixteen order = Sixteen::load_unaligned(places);
#pragma GCC unroll 4
  for (; i + 6 <= count; i += 4) swizzle(Sixteen::load_unaligned(from + i * From), order).store_unaligned(to + i * To);
#endif
  for (; i + 1 < count; ++i) memcpy(to + i * To, from + i * From, 4);
  memcpy(to + i * To, from + i * From, 3);
}

// Calls `edit(x, count, pixels)` on runs of a row from `begin` to `end`. It may work on whole batches.
template <class Edit> FASTDET_INLINE void edit_row(const Canvas& canvas, int64_t y, int begin, int end, Edit edit) {
  alignas(64) uint32_t pixels[kRun];
  for (int x = begin, count; x < end; x += count) {
    uint8_t* packed = canvas.data + (y * canvas.width + x) * 3;
    count = min(kRun, end - x);
    Pixels(0).store_aligned(pixels + (count - 1) / kLanes * kLanes);
    repack<3, 4>(packed, count, reinterpret_cast<uint8_t*>(pixels));
    edit(x, count, pixels);
    repack<4, 3>(reinterpret_cast<const uint8_t*>(pixels), count, packed);
  }
}

template <class Visit> FASTDET_INLINE void for_each_row(const Context& context, const Canvas& canvas, Visit visit) {
  parallel_ranges(context.threads, canvas.height, 32, [&](int64_t begin, int64_t end, int) {
    for (int64_t y = begin; y < end; ++y) visit(y);
  });
}

}  // namespace fastdet::FASTDET_ISA
