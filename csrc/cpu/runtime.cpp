#include "cpu/runtime.h"

#include <pthread.h>

#include <cstdio>
#include <stdexcept>

#include "core/focal.h"

extern "C" void GOMP_parallel(void (*work)(void*), void* state, unsigned threads, unsigned flags);

namespace fastdet {
namespace {

// A forked child inherits OpenMP's pool without its threads, and would wait for them for ever.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void run_workers(void (*work)(void*), void* state) {
  if (forked) return work(state);
  // Always the whole team: for a smaller one libgomp ends threads, which torch's next op must start again.
#ifdef __APPLE__
#pragma omp parallel
  work(state);
#else
  GOMP_parallel(work, state, 0, 0);  // GCC's code for the pragma; clang's would start a second pool, in libomp
#endif
}

void refuse_label(const Problem& op, int64_t image, int64_t index) {
  char message[256];
  std::snprintf(message, sizeof message, FASTDET_BAD_LABEL(op, image, index));
  throw std::invalid_argument(message);
}

void refuse_class(const Focal& op, double label) {
  char message[256];
  std::snprintf(message, sizeof message, FASTDET_BAD_CLASS(op, label));
  throw std::invalid_argument(message);
}

}  // namespace fastdet
