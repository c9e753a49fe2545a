// Runs a CUDA grid on one host thread, with a fibre for each CUDA thread.
//
// Blocks, warps and lanes run in shuffled order, each warp as far ahead as the barriers let it.
// This file is compiled without sanitizers; it tells ThreadSanitizer only the orderings that CUDA
// promises. So a shuffle or a ballot orders no memory, and two multiprocessors never synchronise.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

#define OPTIONAL extern "C" __attribute__((weak, visibility("default")))
OPTIONAL void* __tsan_get_current_fiber();
OPTIONAL void* __tsan_create_fiber(unsigned flags);
OPTIONAL void __tsan_switch_to_fiber(void* fibre, unsigned flags);
OPTIONAL void __tsan_acquire(void* address);
OPTIONAL void __tsan_release(void* address);
OPTIONAL void __asan_poison_memory_region(const volatile void* address, size_t bytes);
OPTIONAL void __asan_unpoison_memory_region(const volatile void* address, size_t bytes);

namespace emulator {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024, kMultiprocessors = 2, kMaxSharedObjects = 16;
constexpr size_t kSharedBytes = 48 << 10, kStackBytes = 128 << 10, kGap = 64;
constexpr unsigned kWithoutSync = 1;  // a flag of __tsan_switch_to_fiber

struct Context {
  void* registers[5];
  void* tsan;
};

enum class State { Ready, AtWarp, AtBlock, Done };

struct Thread {
  Context context;
  unsigned index;
  State state;
  WarpOp op;
  uint32_t value;
  int source_lane;
  uint32_t result;
  unsigned warp_syncs, block_syncs;
};

// ThreadSanitizer knows a meeting by its address. Meetings alternate between two, so that a thread
// that has run ahead to the next one does not hand its writes to those still leaving the last.
using Meeting = char[2];

struct Multiprocessor {
  Thread threads[kMaxThreads];
  unsigned started, blocks_run;
  Meeting block_end, block_sync, warp_sync[kMaxThreads / kWarp];
  struct {
    const void* key;
    char* data;
  } objects[kMaxSharedObjects];
  int object_count;
  size_t shared_used;
  alignas(16) char shared[kSharedBytes];
};

Multiprocessor* multiprocessors[kMultiprocessors];
std::minstd_rand random_bits;
Context scheduler;
char grid_start;

struct {
  void (*body)(const void*);
  const void* closure;
  unsigned block;
  Multiprocessor* home;
  Thread* thread;
  cudaError_t error;
} now;

void acquire(char* meeting) {
  if (__tsan_acquire) __tsan_acquire(meeting);
}

void release(char* meeting) {
  if (__tsan_release) __tsan_release(meeting);
}

// The builtins skip swapcontext's system call, and the sanitizers' interceptors.
__attribute__((noinline)) void jump(Context& to) {
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan, kWithoutSync);
  __builtin_longjmp(to.registers, 1);
}

__attribute__((noinline)) void switch_context(Context& from, Context& to) {
  if (!__builtin_setjmp(from.registers)) jump(to);
}

void wait(State state) {
  now.thread->state = state;
  switch_context(now.thread->context, scheduler);
}

[[noreturn]] void fail(cudaError_t error) {
  now.error = error;
  for (;;) wait(State::Done);
}

void thread_main() {
  for (;;) {
    wait(State::Done);
    acquire(&grid_start);
    acquire(now.home->block_end + (now.home->blocks_run + 1) % 2);
    now.body(now.closure);
    release(now.home->block_end + now.home->blocks_run % 2);
  }
}

__attribute__((noinline)) void enter(ucontext_t& context) {
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&context);
}

void start_thread(Thread& thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, thread_main, 0);
  thread.context.tsan = __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr;
  now.thread = &thread;
  enter(context);
}

// Until its lanes wait for the block, or end.
void run_warp(Thread* lanes) {
  for (;;) {
    const unsigned first = random_bits(), step = random_bits() | 1;
    for (unsigned i = 0; i < kWarp && !now.error; ++i) {
      now.thread = lanes + (first + i * step) % kWarp;
      switch_context(scheduler, now.thread->context);
    }
    if (now.error || std::none_of(lanes, lanes + kWarp, [](const Thread& t) { return t.state == State::AtWarp; }))
      return;
    uint32_t votes = 0;
    for (int i = 0; i < kWarp; ++i) {
      if (lanes[i].state != State::AtWarp || lanes[i].op != lanes[0].op)
        now.error = "lanes diverged at a warp operation";
      votes |= (lanes[i].value & 1) << i;
    }
    for (int i = 0; i < kWarp; ++i)
      lanes[i].result = lanes[i].op == WarpOp::Ballot ? votes : lanes[lanes[i].source_lane & (kWarp - 1)].value;
  }
}

void run_block(Multiprocessor& home, unsigned size) {
  now.home = &home;
  Thread* const threads = home.threads;
  for (; home.started < size; ++home.started) start_thread(threads[home.started]);
  for (unsigned i = 0; i < size; ++i) threads[i].index = i, threads[i].warp_syncs = threads[i].block_syncs = 0;
  home.object_count = 0, home.shared_used = 0;
  if (__asan_poison_memory_region) __asan_poison_memory_region(home.shared, kSharedBytes);

  unsigned warps[kMaxThreads / kWarp];
  std::iota(warps, warps + size / kWarp, 0);
  while (!now.error) {
    std::shuffle(warps, warps + size / kWarp, random_bits);
    for (unsigned i = 0; i < size / kWarp; ++i) run_warp(threads + warps[i] * kWarp);
    const unsigned waiting =
        std::count_if(threads, threads + size, [](const Thread& t) { return t.state == State::AtBlock; });
    if (!waiting) break;
    if (waiting < size && !now.error) now.error = "threads diverged at a block barrier";
    const bool any = std::any_of(threads, threads + size, [](const Thread& t) { return t.value; });
    for (unsigned i = 0; i < size; ++i) threads[i].result = any;
  }
  // Threads that an error has left stuck never report their end, so that is done for them.
  for (unsigned i = 0; i < size && now.error && __tsan_switch_to_fiber; ++i) {
    __tsan_switch_to_fiber(threads[i].context.tsan, kWithoutSync);
    release(home.block_end);
    __tsan_switch_to_fiber(scheduler.tsan, kWithoutSync);
  }
  ++home.blocks_run;
}

}  // namespace

unsigned thread_index() { return now.thread->index; }
unsigned block_index() { return now.block; }

uint32_t meet_warp(WarpOp op, uint32_t mask, uint32_t value, int source_lane) {
  if (mask != ~0u) fail("a warp operation leaves out some lanes");
  Thread& self = *now.thread;
  self.op = op, self.value = value, self.source_lane = source_lane;
  char* meeting = op == WarpOp::Sync ? now.home->warp_sync[self.index / kWarp] + self.warp_syncs++ % 2 : nullptr;
  if (meeting) release(meeting);
  wait(State::AtWarp);
  if (meeting) acquire(meeting);
  return self.result;
}

bool meet_block(bool vote) {
  Thread& self = *now.thread;
  self.value = vote;
  char* meeting = now.home->block_sync + self.block_syncs++ % 2;
  release(meeting);
  wait(State::AtBlock);
  acquire(meeting);
  return self.result;
}

void* shared_memory(const void* key, size_t bytes) {
  Multiprocessor& home = *now.home;
  for (int i = 0; i < home.object_count; ++i) {
    if (home.objects[i].key == key) return home.objects[i].data;
  }
  if (home.shared_used + bytes > kSharedBytes || home.object_count == kMaxSharedObjects) fail("too much shared memory");
  char* data = home.shared + home.shared_used;
  home.shared_used += (bytes + 15) / 16 * 16 + kGap;
  home.objects[home.object_count++] = {key, data};
  if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(data, bytes);
  // Not memset, which ThreadSanitizer would count as this thread's write.
  for (size_t i = 0; i < bytes; ++i) static_cast<volatile char*>(data)[i] = char(random_bits());
  return data;
}

cudaError_t run_grid(unsigned blocks, unsigned threads, void (*body)(const void*), const void* closure) {
  if (!blocks || blocks > INT32_MAX || !threads || threads > kMaxThreads || threads % kWarp)
    return "invalid launch configuration";
  scheduler.tsan = __tsan_get_current_fiber ? __tsan_get_current_fiber() : nullptr;
  for (Multiprocessor*& home : multiprocessors) home = home ? home : new Multiprocessor();
  now.body = body, now.closure = closure, now.error = cudaSuccess;

  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_bits);
  release(&grid_start);
  for (unsigned i = 0; i < blocks && !now.error; ++i) {
    now.block = order[i];
    run_block(*multiprocessors[i % kMultiprocessors], threads);
  }
  for (Multiprocessor*& home : multiprocessors) {
    acquire(home->block_end), acquire(home->block_end + 1);
    if (now.error) home = nullptr;  // its fibres are stuck inside the kernel
  }
  return now.error;
}

}  // namespace emulator

// Takes the C library's place within this library: a failed assert ends the launch, not the process.
extern "C" __attribute__((visibility("hidden"))) void __assert_fail(const char* test, const char*, unsigned,
                                                                    const char*) {
  std::printf("Assertion `%s` failed.\n", test);
  std::fflush(stdout);
  emulator::fail("device-side assert triggered");
}
