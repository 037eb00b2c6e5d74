// Token choice, from whole rows of logits or along a block's candidates.
#pragma once

#include "kernel_set.h"

namespace gg {

void choose(const Choose& op, const KernelSet& kernels, ThreadPool& pool);
void walk(const Walk& op, const KernelSet& kernels, ThreadPool& pool);

}  // namespace gg
