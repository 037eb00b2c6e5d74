// Runs a grid one block at a time, with a fiber for each thread. x86-64 only.
#pragma once

#include "kernel.h"

struct Index {
  unsigned x, y, z;
};

extern Index threadIdx, blockIdx, blockDim;
extern void* block_shared_memory;

const char* run_grid(FakeGrid grid, void (*thread)(const unsigned long long*), const unsigned long long* arguments);
void __syncthreads();

// Every lane of the warp hands in 32 bytes. Returns them all, as [lane][8 words].
typedef unsigned LaneWords[8];
const LaneWords* exchange_in_warp(const void* data, unsigned n_bytes);
