// Tells whether this build can run on a GPU, before an op depends on it.
#ifndef FASTDET_EMULATOR
#include <cuda_runtime.h>

#include <utility>

namespace fastdet::cuda {
namespace {

// Compiled for the same targets as every other kernel, so it loads wherever they do. It is never launched.
__global__ void probe() {}

cudaError_t load_on(int device) {
  int previous;
  if (const cudaError_t status = cudaGetDevice(&previous)) return status;
  if (const cudaError_t status = previous == device ? cudaSuccess : cudaSetDevice(device)) return status;
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  if (previous != device) cudaSetDevice(previous);
  return status;
}

}  // namespace

const char* load_error(int device) {
  // An op's first call may come while a graph is captured. Loading touches no stream, but it may allocate, which
  // only the relaxed mode allows then.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaError_t status = cudaThreadExchangeStreamCaptureMode(&mode);
  if (status == cudaSuccess) {
    status = load_on(device);
    cudaThreadExchangeStreamCaptureMode(&mode);
  }
  return status == cudaSuccess ? nullptr : cudaGetErrorName(status);
}

std::pair<int, int> versions() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  return {CUDART_VERSION, driver};
}

}  // namespace fastdet::cuda
#endif
