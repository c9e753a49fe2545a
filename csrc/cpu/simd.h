// The SIMD vocabulary of the CPU kernels. Every source here that includes it is compiled once per
// instruction set, into the namespace FASTDET_ISA.
#pragma once

#include <utility>
#include <xsimd/xsimd.hpp>

#include "core/candidates.h"

namespace xsimd {
// Here, so that the templates in core/ find it as they find xsimd's own functions.
template <class Arch> FASTDET_INLINE batch<float, Arch> bits_as_number(const batch<float, Arch>& x) {
  return to_float(bitwise_cast<int32_t>(x));
}

template <class Arch> FASTDET_INLINE batch<float, Arch> exp_below_zero(const batch<float, Arch>& x) {
  // Adding this rounds to a whole number, which then lies in the lowest bits, biased as an exponent is.
  const batch<float, Arch> power = x * 1.44269504f, rounder(0x1.8p23f + 127), whole = power + rounder;
  return bitwise_cast<float>(bitwise_cast<uint32_t>(whole) << 23) *
         fastdet::polynomial(power - (whole - rounder), 1.00000012f, 0.693147182f, 0.240221068f, 0.0555035695f,
                             0.00967603177f, 0.00133908633f);
}

#ifdef __aarch64__
// xsimd only refines an estimate of these, as 32-bit Arm must, so results would differ from x86's in the last bit.
namespace kernel {
using Native = batch<float, default_arch>;
template <> FASTDET_INLINE Native div<default_arch>(const Native& a, const Native& b, requires_arch<neon>) noexcept {
  return vdivq_f32(a, b);
}
template <> FASTDET_INLINE Native sqrt<default_arch>(const Native& x, requires_arch<neon>) noexcept {
  return vsqrtq_f32(x);
}
}  // namespace kernel
#endif
}  // namespace xsimd

namespace fastdet::FASTDET_ISA {

template <class Real> using Batch = xsimd::batch<Real>;
using Floats = Batch<float>;
template <class Real> constexpr int kLanesOf = Batch<Real>::size;
constexpr int kLanes = kLanesOf<float>;

template <class T> FASTDET_INLINE Batch<T> load(const T* from) { return Batch<T>::load_unaligned(from); }
template <class Mask> FASTDET_INLINE uint32_t bits_of(const Mask& mask) { return uint32_t(mask.mask()); }
FASTDET_INLINE xsimd::batch_bool<float> mask_of(uint32_t bits) {
  return xsimd::batch_bool<float>::from_mask(bits & ((1u << kLanes) - 1));
}
FASTDET_INLINE uint32_t low_bits(int64_t count) { return count >= 32 ? ~0u : (1u << count) - 1; }

// `b` is not NaN.
FASTDET_INLINE Floats max_ignoring_nan(const Floats& a, const Floats& b) {
#ifdef __SSE2__
  return max(a, b);  // x86 gives its second operand if either is NaN
#else
  return select(a > b, a, b);
#endif
}

template <class Visit> FASTDET_INLINE void for_each_bit(uint32_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

// One bit for each of a tile's elements; `test(i)` gives the mask of the batch that starts at i.
template <class Real = float, class Test> FASTDET_INLINE uint32_t tile_bits(Test test) {
  uint32_t bits = 0;
#pragma GCC unroll 16
  for (int i = 0; i < kTile; i += kLanesOf<Real>) bits |= bits_of(test(i)) << i;
  return bits;
}

// Spreads each bit over a byte (little-endian).
FASTDET_INLINE void store_bools(uint32_t bits, int64_t count, bool* to) {
  uint64_t bytes[kTile / 8];
  for (int i = 0; i < kTile / 8; ++i) {
    const uint64_t own_bit = (bits >> 8 * i & 0xff) * 0x0101010101010101ull & 0x8040201008040201ull;
    bytes[i] = (own_bit + 0x7f7f7f7f7f7f7f7full) >> 7 & 0x0101010101010101ull;
  }
  count >= kTile ? memcpy(to, bytes, kTile) : memcpy(to, bytes, count);
}

// Record<T> is a struct of nothing but Ts, such as a Box.
template <template <class> class Record> constexpr size_t kFields = sizeof(Record<float>) / sizeof(float);

template <template <class> class Record, class T> FASTDET_INLINE const T& field(const Record<T>& record, size_t index) {
  return reinterpret_cast<const T*>(&record)[index];
}

template <template <class> class Record, class Make, size_t... I>
FASTDET_INLINE auto make_record(Make make, std::index_sequence<I...>) {
  return Record<decltype(make(0))>{make(I)...};
}

template <template <class> class Record, class Make> FASTDET_INLINE auto make_record(Make make) {
  return make_record<Record>(make, std::make_index_sequence<kFields<Record>>());
}

template <template <class> class Record, class Real>
FASTDET_INLINE Record<Batch<Real>> splat(const Record<Real>& record) {
  return make_record<Record>([&](size_t i) { return Batch<Real>(field(record, i)); });
}

// Records stored a field at a time, so that a batch of them loads without shuffles.
template <template <class> class Record, class Real = float> struct Columns {
  Real* data;
  int64_t pitch;

  template <class Allocator> static FASTDET_INLINE Columns take(Allocator& workspace, int64_t count) {
    const int64_t pitch = round_up(count, kTile);
    return {workspace.template take<Real>(pitch * kFields<Record>), pitch};
  }

  FASTDET_INLINE Real* column(size_t i) const { return data + i * pitch; }

  FASTDET_INLINE Record<Real> at(int64_t index) const {
    return make_record<Record>([&](size_t i) { return column(i)[index]; });
  }

  FASTDET_INLINE Record<Batch<Real>> batch(int64_t index) const {
    return make_record<Record>([&](size_t i) { return load(column(i) + index); });
  }

  FASTDET_INLINE void set(int64_t index, const Record<Real>& record) const {
#pragma GCC unroll 8
    for (size_t i = 0; i < kFields<Record>; ++i) column(i)[index] = field(record, i);
  }

  FASTDET_INLINE void set(int64_t index, const Record<Batch<Real>>& records) const {
#pragma GCC unroll 8
    for (size_t i = 0; i < kFields<Record>; ++i) field(records, i).store_unaligned(column(i) + index);
  }
};

// Columns on the stack.
template <template <class> class Record, class Real, int Count> struct LocalColumns {
  alignas(64) Real storage[Count * kFields<Record>];

  FASTDET_INLINE Columns<Record, Real> view() { return {storage, Count}; }
};

// Lane i of the result is lane i ^ Distance. xsimd's swizzle takes four instructions on AVX2, the compiler's one.
template <int Distance, class Lanes, size_t... I>
FASTDET_INLINE Lanes swap_lanes(const Lanes& values, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(values.data, values.data, (I ^ Distance)...);
#else
  return __builtin_shuffle(values.data, decltype(values.data < values.data){(I ^ Distance)...});
#endif
}

// Folds a batch of records into one, by their own `merge`.
template <size_t Distance = 1, template <class> class Record, class Lanes>
FASTDET_INLINE auto merge_lanes(const Record<Lanes>& lanes) {
  if constexpr (Distance == Lanes::size) {
    return make_record<Record>([&](size_t i) { return typename Lanes::value_type(field(lanes, i).data[0]); });
  } else {
    const auto swapped = [&](size_t i) {
      return swap_lanes<Distance>(field(lanes, i), std::make_index_sequence<Lanes::size>());
    };
    return merge_lanes<2 * Distance>(merge(lanes, make_record<Record>(swapped)));
  }
}

template <class T> struct Extremes {
  T low, high;

  friend FASTDET_INLINE Extremes merge(const Extremes& a, const Extremes& b) {
    return {min(a.low, b.low), max(a.high, b.high)};
  }
};

template <class Lanes> FASTDET_INLINE auto lowest_lane(const Lanes& values) {
  return merge_lanes(Extremes<Lanes>{values, values}).low;
}
template <class Lanes> FASTDET_INLINE auto highest_lane(const Lanes& values) {
  return merge_lanes(Extremes<Lanes>{values, values}).high;
}

}  // namespace fastdet::FASTDET_ISA
