// Sorting of packed integers. It gains nothing from SIMD, so it is compiled only once.
#pragma once

#include <stdint.h>

namespace fastdet {

// Sorts distinct `items`, using `spare` of the same length; returns whichever holds the result.
// Their lowest `index_bits` only break ties, and cost nothing if they already ascend.
template <class Item> Item* sort_items(Item* items, Item* spare, int64_t count, int index_bits);

// Moves the `lowest` lowest of `count` items to the front, in any order.
void move_lowest_first(uint64_t* items, int64_t count, int64_t lowest);

}  // namespace fastdet
