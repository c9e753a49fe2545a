// What the CPU kernels need from code that is compiled only once: threads and errors.
#pragma once

#include "core/backend.h"

namespace fastdet {

// Bounds the kernels that keep scratch memory for each thread.
constexpr int kMostThreads = 64;

// Calls `work(state)` on each thread of torch's OpenMP pool. `work` must not throw.
void run_workers(void (*work)(void*), void* state);

[[noreturn]] void refuse_label(const Problem& op, int64_t image, int64_t index);
[[noreturn]] void refuse_class(const Focal& op, double label);

// Calls `task(index, worker)` for each index below `count`; `worker` is below `threads`.
template <class Task> static void parallel_for(int threads, int64_t count, Task task) {
  if (threads <= 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  struct Queue {
    Task& task;
    int64_t count, next;
    int workers, most_workers;
  } queue{task, count, 0, 0, threads};
  const auto drain = [](void* state) {
    Queue& queue = *static_cast<Queue*>(state);
    const int worker = __atomic_fetch_add(&queue.workers, 1, __ATOMIC_RELAXED);
    if (worker >= queue.most_workers) return;
    for (int64_t index; (index = __atomic_fetch_add(&queue.next, 1, __ATOMIC_RELAXED)) < queue.count;)
      queue.task(index, worker);
  };
  run_workers(drain, &queue);
}

// Calls `task(begin, end, worker)` over [0, count) in ranges of `step`.
template <class Task> static void parallel_ranges(int threads, int64_t count, int64_t step, Task task) {
  parallel_for(threads, divide_up(count, step),
               [&](int64_t range, int worker) { task(range * step, min(count, (range + 1) * step), worker); });
}

}  // namespace fastdet
