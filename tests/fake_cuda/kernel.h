// What a kernel library exports to the fake driver, as `fake_NAME`.
#pragma once

struct FakeGrid {
  unsigned x, y, z, n_threads, shared_bytes;
};

struct FakeKernel {
  int max_threads, n_arguments;
  const int* argument_bytes;
  // Each argument is in the low bytes of a word. Returns the rule that the kernel broke, or null.
  const char* (*run)(const unsigned long long* arguments, FakeGrid grid);
};
