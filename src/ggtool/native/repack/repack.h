// From GGUF rows to the panels that kernels read. Codes and scales are moved, never rounded.
#pragma once

#include "../layout.h"

namespace gg {

// Repacked weights are cached on disk. Raise a version whenever its repacker writes other bytes.
constexpr int kCpuLayoutVersion = 1, kGpuLayoutVersion = 1;

// Fills one panel from up to 16 consecutive rows. `panel` starts as zeros.
using Repack = void(Type type, const uint8_t* rows, size_t row_bytes, int n_rows, int n_columns, uint8_t* panel);

Repack repack_for_cpu;  // as in layout.h
Repack repack_for_gpu;  // as in kernels/weights.h

// The macros of kernels/weights.h. Float types have only the first two and the last two.
struct GpuLayout {
  int float_bits, is_bfloat;
  int base3, bits, group_size, zero, n_terms, float_terms;
  int unit_columns, unit_words;
};

GpuLayout gpu_layout(Type type);

}  // namespace gg
