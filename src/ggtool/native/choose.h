// Token choice. One thread takes whole rows.
#pragma once

#include "kernel_set.h"

namespace gg {

void choose(const Choose& op, const KernelSet& kernels, ThreadPool& pool);

}  // namespace gg
