// One launch, as the fake driver hands it to a kernel library.
#pragma once

#include <unordered_set>

// Addresses divided by 4.
using WordSet = std::unordered_set<unsigned long long>;

struct FakeGrid {
  unsigned x, y, z, n_threads, shared_bytes;
  const WordSet* unfinished;  // what the kernel before this one writes, if the two may overlap
  WordSet* written;           // gets what this one writes, if it was compiled to tell
};
