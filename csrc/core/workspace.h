// Scratch buffers for one call, cut from one allocation of torch's.
#pragma once

#include "core/backend.h"

namespace fastdet {

class Workspace {
 public:
  struct alignas(64) Spare {
    char bytes[32 << 10];
  };

  // Runs `layout(workspace)` twice: to add up its buffers, then to hand them out. They go in `spare`
  // if they fit, since a call to torch's allocator takes as long as a small job.
  template <class Layout>
  static FASTDET_HOST_INLINE void carve(const Context& context, Layout layout,
                                        [[maybe_unused]] Spare* spare = nullptr) {
    Workspace workspace(context);
#ifndef FASTDET_SEPARATE_BUFFERS
    layout(workspace);
    const bool fits = spare && workspace.used_ <= int64_t(sizeof(Spare));
    workspace.base_ = uintptr_t(fits ? spare : context.allocate(context.owner, workspace.used_));
    workspace.used_ = 0;
#endif
    layout(workspace);
  }

  template <class T> FASTDET_HOST_INLINE T* take(int64_t count) {
#ifdef FASTDET_SEPARATE_BUFFERS  // so that a sanitizer sees where each one ends
    return static_cast<T*>(context_.allocate(context_.owner, count * sizeof(T)));
#else
    const uintptr_t start = base_ + used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(start);
#endif
  }

 private:
  static constexpr int64_t kAlignment = 64;  // torch's own on the CPU, and a cache line

  FASTDET_HOST_INLINE explicit Workspace(const Context& context) : context_(context) {}

  [[maybe_unused]] const Context& context_;
  uintptr_t base_ = 0;
  int64_t used_ = 0;
};

}  // namespace fastdet
