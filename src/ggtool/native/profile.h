// Where a program's time goes, and what the hardware could do in that time.
#pragma once

#include <map>
#include <string>

#include "kernel_set.h"

namespace gg {

// Bytes are those of weights, caches and state, which come from main memory. Activations do not count.
struct Cost {
  double seconds = 0, n_bytes = 0, n_multiply_adds = 0;
};

using Profile = std::map<std::string, Cost>;  // by the name of the op

// Adds an op that has just run, with the row counts that its buffers now hold.
void add_to_profile(Profile& profile, const Op& op, double seconds);

struct Roofs {
  double bytes_per_second, multiply_adds_per_second;
};

// The best of several runs on all the threads. It takes about a second, and a gigabyte.
Roofs measure_roofs(const KernelSet& kernels, ThreadPool& pool);

}  // namespace gg
