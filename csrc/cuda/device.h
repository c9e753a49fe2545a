// Everything that the kernels may use of CUDA. The emulator implements exactly this much.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/backend.h"

#define FASTDET_DEVICE __device__ __forceinline__

namespace fastdet::cuda {

constexpr int kWarp = 32;
static_assert(kTile == kWarp);

// ---- Threads. Grids and blocks have one dimension, and blocks are whole warps.

FASTDET_DEVICE int thread_index() { return threadIdx.x; }
FASTDET_DEVICE int lane_index() { return threadIdx.x % kWarp; }
FASTDET_DEVICE int warp_index() { return threadIdx.x / kWarp; }
FASTDET_DEVICE int64_t block_index() { return blockIdx.x; }

FASTDET_DEVICE void sync_block() { __syncthreads(); }
FASTDET_DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote); }
FASTDET_DEVICE void sync_warp() { __syncwarp(); }

// ---- Warps. Every lane must take part in each of these.

constexpr uint32_t kAllLanes = 0xffffffff;

FASTDET_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
FASTDET_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }
FASTDET_DEVICE int lowest_bit(uint32_t bits) { return __ffs(bits) - 1; }
FASTDET_DEVICE uint32_t lanes_before() { return (1u << lane_index()) - 1; }
FASTDET_DEVICE int bits_before_lane(uint32_t bits) { return __popc(bits & lanes_before()); }

// The value that `lane` (modulo 32) passed.
template <class T> FASTDET_DEVICE T shuffle(T value, int lane) {
  static_assert(sizeof(T) % 4 == 0);
  uint32_t words[sizeof(T) / 4];
  memcpy(words, &value, sizeof value);
  for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}

// Combines the values of each aligned group of `Lanes` lanes, and gives the result to all of them.
template <int Lanes = kWarp, class T, class Combine> FASTDET_DEVICE T reduce(T value, Combine combine) {
  for (int distance = Lanes / 2; distance; distance /= 2)
    value = combine(value, shuffle(value, lane_index() ^ distance));
  return value;
}

// The same, by the records' own `merge`.
template <int Lanes = kWarp, class Record> FASTDET_DEVICE Record merge_lanes(const Record& own) {
  return reduce<Lanes>(own, [](const Record& a, const Record& b) { return merge(a, b); });
}

// ---- Memory

FASTDET_DEVICE int32_t atomic_add(int32_t* to, int32_t value) { return atomicAdd(to, value); }
FASTDET_DEVICE int32_t atomic_exchange(int32_t* to, int32_t value) { return atomicExch(to, value); }
FASTDET_DEVICE int32_t atomic_compare_exchange(int32_t* to, int32_t expected, int32_t value) {
  return atomicCAS(to, expected, value);
}

// shared<T>() is the block's one T, uninitialised. The relaxed accesses are for a value that other
// blocks may write at any moment: either the old or the new one is seen.
#ifdef FASTDET_EMULATOR
using emulator::load_relaxed, emulator::shared, emulator::store_relaxed;
#else
template <class T> FASTDET_DEVICE T& shared() {
  __shared__ T storage;
  return storage;
}

FASTDET_DEVICE float load_relaxed(const float* from) { return *static_cast<const volatile float*>(from); }
FASTDET_DEVICE void store_relaxed(float* to, float value) { *static_cast<volatile float*>(to) = value; }
#endif

// Moves in 16-byte accesses.
template <class T> struct alignas(16) Aligned { T value; };

// ---- Launching. Where a kernel's __launch_bounds__ names few blocks, ptxas would spill registers to fit more.

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("fastdet: CUDA error: ") + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), int64_t blocks, int threads,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument("the batch needs more than 2^31 CUDA blocks; split it");
  const DeviceGuard guard(context.device);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace fastdet::cuda
