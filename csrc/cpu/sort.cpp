#include "cpu/sort.h"

#include <algorithm>
#include <utility>

#include "core/maths.h"

namespace fastdet {

// A radix sort over only the bits that vary: several times as fast as std::sort from a few dozen items.
template <class Item> Item* sort_items(Item* items, Item* spare, int64_t count, int index_bits) {
  constexpr int kMostDigitBits = 11;
  if (count < 48) return std::sort(items, items + count), items;
  const uint32_t index_mask = uint32_t((uint64_t(1) << index_bits) - 1);
  Item varying = 0;
  uint32_t descents = 0;
  for (int64_t i = 1; i < count; ++i) {
    varying |= items[i] ^ items[0];
    descents |= (uint32_t(items[i]) & index_mask) < (uint32_t(items[i - 1]) & index_mask);
  }
  if (!descents) varying &= ~Item(index_mask);

  const int most_bits = std::clamp(bit_width(count) + 1, 8, kMostDigitBits);
  for (int shift = 0; varying;) {
    for (; !(varying & 1); varying >>= 1) ++shift;
    const int left = varying >> 32 >> 32 ? 64 : bit_width(uint64_t(varying));
    const int bits = int(divide_up(left, divide_up(left, most_bits)));
    const uint32_t mask = (1u << bits) - 1;
    uint32_t starts[1 << kMostDigitBits];
    std::fill_n(starts, mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++starts[uint32_t(items[i] >> shift) & mask];
    for (uint32_t digit = 0, start = 0; digit <= mask; ++digit) start += std::exchange(starts[digit], start);
    for (int64_t i = 0; i < count; ++i) spare[starts[uint32_t(items[i] >> shift) & mask]++] = items[i];
    std::swap(items, spare);
    varying >>= bits, shift += bits;
  }
  return items;
}

template uint64_t* sort_items(uint64_t*, uint64_t*, int64_t, int);
template unsigned __int128* sort_items(unsigned __int128*, unsigned __int128*, int64_t, int);

void move_lowest_first(uint64_t* items, int64_t count, int64_t lowest) {
  std::nth_element(items, items + lowest, items + count);
}

}  // namespace fastdet
