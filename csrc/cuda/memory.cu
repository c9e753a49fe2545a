#include "cuda/memory.h"

namespace fastdet::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) fill_values(int32_t* values, int64_t count, int32_t value) {
  const int64_t index = block_index() * kThreads + thread_index();
  if (index < count) values[index] = value;
}

}  // namespace

void fill(const Context& context, int32_t* values, int64_t count, int32_t value) {
  launch(context, fill_values, divide_up(count, kThreads), kThreads, values, count, value);
}

}  // namespace fastdet::cuda
