// What a kernel library exports to the fake driver, as `fake_NAME`.
#pragma once

struct FakeGrid;

struct FakeKernel {
  int max_threads, argument_bytes;
  const int* pointer_offsets;  // in the argument, and then -1
  void (*thread)(const void* argument);
  const char* (*run)(const FakeKernel& kernel, const void* argument, const FakeGrid& grid);
};

// Returns the rule that the kernel broke, or null.
const char* run_grid(const FakeKernel& kernel, const void* argument, const FakeGrid& grid);
