// The kernels of one instruction set. kernel_set.cpp is compiled once for each.
#pragma once

#include "ops.h"
#include "thread_pool.h"

namespace gg {

struct KernelSet {
  void (*embed)(const Embed&, ThreadPool&);
  void (*norm)(const Norm&, ThreadPool&);
  void (*layer_norm)(const LayerNorm&, ThreadPool&);
  void (*gelu)(const Gelu&, ThreadPool&);
  void (*prepare)(const Prepare&, ThreadPool&);
  void (*mat_mul)(const MatMul&, ThreadPool&);
  void (*swi_glu)(const SwiGlu&, ThreadPool&);
  void (*store_kv)(const StoreKv&, ThreadPool&);
  void (*attention)(const Attention&, ThreadPool&);
  void (*full_attention)(const FullAttention&, ThreadPool&);
  void (*delta_net)(const DeltaNet&, ThreadPool&);
  float (*log_sum_exp)(const float* x, int n);
  void (*read_streams)(const uint8_t* bytes, size_t stream_bytes, uint8_t* digest);
  double (*multiply_in_cache)(const uint8_t* bytes, int n_repeats, float* digest);
};

extern const KernelSet portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels, neon_kernels;

}  // namespace gg
