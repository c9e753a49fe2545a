// Stands in for CUDA's header of this name, so that csrc/cuda/ compiles for the host unchanged.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

using cudaError_t = const char*;  // the message itself
constexpr cudaError_t cudaSuccess = nullptr;

namespace emulator {

enum class WarpOp { Sync, Ballot, Shuffle };

unsigned thread_index();
unsigned block_index();
uint32_t meet_warp(WarpOp op, uint32_t mask, uint32_t value, int source_lane);
bool meet_block(bool vote);
void* shared_memory(const void* key, size_t bytes);
cudaError_t run_grid(unsigned blocks, unsigned threads, void (*body)(const void*), const void* closure);

template <class T> T& shared() {
  static const char key = 0;
  return *static_cast<T*>(shared_memory(&key, sizeof(T)));
}

inline float load_relaxed(const float* from) {
  float value;
  __atomic_load(from, &value, __ATOMIC_RELAXED);
  return value;
}

inline void store_relaxed(float* to, float value) { __atomic_store(to, &value, __ATOMIC_RELAXED); }

}  // namespace emulator

#define threadIdx dim3(::emulator::thread_index())
#define blockIdx dim3(::emulator::block_index())

inline void __syncthreads() { emulator::meet_block(false); }
inline bool __syncthreads_or(bool vote) { return emulator::meet_block(vote); }
inline void __syncwarp() { emulator::meet_warp(emulator::WarpOp::Sync, ~0u, 0, 0); }
inline uint32_t __ballot_sync(uint32_t mask, bool vote) {
  return emulator::meet_warp(emulator::WarpOp::Ballot, mask, vote, 0);
}
inline uint32_t __shfl_sync(uint32_t mask, uint32_t value, int lane) {
  return emulator::meet_warp(emulator::WarpOp::Shuffle, mask, value, lane);
}
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }

// Relaxed, as CUDA's are: they order nothing else.
inline int32_t atomicAdd(int32_t* to, int32_t value) { return __atomic_fetch_add(to, value, __ATOMIC_RELAXED); }
inline int32_t atomicExch(int32_t* to, int32_t value) { return __atomic_exchange_n(to, value, __ATOMIC_RELAXED); }

inline int32_t atomicCAS(int32_t* to, int32_t expected, int32_t value) {
  __atomic_compare_exchange_n(to, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : "invalid device ordinal"; }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's parameters are limited to 4 KiB");
  const auto call = [&] { kernel(arguments...); };
  const auto body = [](const void* closure) { (*static_cast<decltype(&call)>(closure))(); };
  return emulator::run_grid(config->gridDim.x, config->blockDim.x, body, &call);
}
