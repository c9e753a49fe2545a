#include "cpu/selection.h"

namespace fastdet::FASTDET_ISA {

void HighestValues::settle() {
  float *const values = values_, *const sorted = sorted_;
  const int64_t size = size_, kept = min<int64_t>(size, count_);
  const int32_t count = count_;
  for (int32_t i = 0; i < count; ++i) sorted[i] = i < kept ? kInfinity : floor_;
  Floats(floor_).store_unaligned(values + size);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats own = load(values + i);
    Batch<int32_t> above(0);
    for (int64_t j = 0; j < size; ++j) above = incr_if(above, xsimd::batch_bool_cast<int32_t>(Floats(values[j]) > own));
    int32_t place[kLanes];
    min(above, Batch<int32_t>(count)).store_unaligned(place);
    for (int lane = 0; lane < kLanes; ++lane) sorted[place[lane]] = values[i + lane];
  }
  // Equal values share a place, and leave the places after it empty.
  float previous = kInfinity;
  for (int64_t i = 0; i < kept; ++i) values[i] = sorted[i] = previous = min(previous, sorted[i]);
  size_ = kept;
  floor_ = sorted[count - 1];
}

}  // namespace fastdet::FASTDET_ISA
