#include "fibers.h"

#include <cstdlib>
#include <cstring>

Index threadIdx, blockIdx, blockDim;
void* block_shared_memory;

// Saves the registers that a call preserves, and carries on from another stack.
extern "C" void switch_stack(void** from, void* to);
asm(R"(
.text
.hidden switch_stack
.globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");

namespace {

enum State { kRunnable, kAtWarp, kAtBarrier, kDone };
// The odd size spreads the tops of the stacks over the cache.
constexpr unsigned kMaxThreads = 1024, kStackBytes = (64 << 10) + 320;

struct Fiber {
  void* top;
  State state;
  unsigned n_exchanges;
};

Fiber fibers[kMaxThreads];
alignas(64) char stacks[kMaxThreads][kStackBytes];
void* scheduler;
// Two sets, because a lane may hand in its next words while another still reads the last.
LaneWords exchanged[kMaxThreads / 32][2][32];
void (*thread_body)(const unsigned long long*);
const unsigned long long* thread_arguments;

void wait(State state) {
  fibers[threadIdx.x].state = state;
  switch_stack(&fibers[threadIdx.x].top, scheduler);
}

void run_thread() {
  thread_body(thread_arguments);
  wait(kDone);
}

unsigned count(unsigned first, unsigned n, State state) {
  unsigned found = 0;
  for (unsigned thread = first; thread < first + n; ++thread) found += fibers[thread].state == state;
  return found;
}

// Runs a warp until it is at a barrier or done.
const char* run_warp(unsigned first, bool backwards) {
  for (;;) {
    for (unsigned lane = 0; lane < 32; ++lane) {
      threadIdx.x = first + (backwards ? 31 - lane : lane);
      switch_stack(&scheduler, fibers[threadIdx.x].top);
    }
    const unsigned n_waiting = count(first, 32, kAtWarp);
    if (n_waiting < 32) return n_waiting ? "every lane of a warp takes part in a warp instruction" : nullptr;
  }
}

// Each warp runs as far ahead as it can, in either order, so that a missing barrier changes a result.
const char* run_block(unsigned n_threads, bool backwards) {
  for (unsigned thread = 0; thread < n_threads; ++thread) {
    void** top = reinterpret_cast<void**>(stacks[thread] + kStackBytes) - 8;
    top[6] = reinterpret_cast<void*>(run_thread);
    fibers[thread] = {top, kRunnable, 0};
  }
  for (;;) {
    for (unsigned first = 0; first < n_threads; first += 32) {
      if (const char* problem = run_warp(backwards ? n_threads - 32 - first : first, backwards)) return problem;
    }
    const unsigned n_waiting = count(0, n_threads, kAtBarrier);
    if (n_waiting < n_threads) return n_waiting ? "every thread of a block reaches a barrier" : nullptr;
  }
}

}  // namespace

void __syncthreads() { wait(kAtBarrier); }

const LaneWords* exchange_in_warp(const void* data, unsigned n_bytes) {
  LaneWords* words = exchanged[threadIdx.x / 32][fibers[threadIdx.x].n_exchanges++ % 2];
  std::memcpy(words[threadIdx.x % 32], data, n_bytes);
  wait(kAtWarp);
  return words;
}

const char* run_grid(FakeGrid grid, void (*thread)(const unsigned long long*), const unsigned long long* arguments) {
  if (grid.n_threads % 32) return "a block is whole warps";
  thread_body = thread;
  thread_arguments = arguments;
  blockDim = {grid.n_threads, 1, 1};
  block_shared_memory = std::malloc(grid.shared_bytes + !grid.shared_bytes);
  const char* problem = nullptr;
  for (unsigned block = 0; !problem && block < grid.x * grid.y * grid.z; ++block) {
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    std::memset(block_shared_memory, 0xff, grid.shared_bytes);  // NaNs
    problem = run_block(grid.n_threads, block % 2);
  }
  std::free(block_shared_memory);
  return problem;
}
