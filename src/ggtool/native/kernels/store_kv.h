// Norm and RoPE for queries and keys, and the write to the cache. One thread takes whole rows.
#pragma once

#include "../thread_pool.h"
#include "kv_cache.h"

namespace gg {
namespace {

// `turns` holds the cosine of each pair's angle, then the sines.
inline void rope(const StoreKv& op, const float* turns, float* x) {
  const int n = op.n_frequencies;
  const int step = op.adjacent_pairs ? 2 : 1, partner = op.adjacent_pairs ? 1 : n;
  for (int i = 0; i < n; ++i) {
    const float a = x[i * step], b = x[i * step + partner];
    x[i * step] = a * turns[i] - b * turns[n + i];
    x[i * step + partner] = a * turns[n + i] + b * turns[i];
  }
}

inline void finish_head(const StoreKv& op, const float* x, const float* norm, const float* turns, float* out) {
  const int size = op.cache.head_size;
  if (norm) {
    rms_norm(x, norm, size, op.eps, out);
  } else {
    std::memcpy(out, x, size * sizeof(float));
  }
  rope(op, turns, out);
  if (const int block_size = kv_rotation_size(op.cache.key_type, size)) hadamard(out, size, block_size);
}

void store_kv(const StoreKv& op, ThreadPool& pool) {
  const KvCache& cache = op.cache;
  const int size = cache.head_size;
  pool.for_each(*op.n_rows, [&](size_t row, Scratch& scratch) {
    float* vector = scratch.take<float>(size + 2 * op.n_frequencies);
    float* turns = vector + size;
    const int position = op.positions[row], lane = position % kLanes;
    for (int i = 0; i < op.n_frequencies; ++i) {
      // In double: at position 262,143 a float angle would be off by a hundredth of a radian.
      turns[i] = float(std::cos(position * op.frequencies[i]));
      turns[op.n_frequencies + i] = float(std::sin(position * op.frequencies[i]));
    }
    for (int head = 0; head < op.n_heads; ++head) {
      const size_t offset = (row * op.n_heads + head) * size;
      finish_head(op, op.q + offset * (op.gated ? 2 : 1), op.q_norm, turns, op.queries + offset);
      scale(op.queries + offset, size, 1 / std::sqrt(float(size)));
    }
    for (int head = 0; head < cache.n_heads; ++head) {
      const KvHead target(cache, op.slots[row], head);
      const size_t offset = (row * cache.n_heads + head) * size;
      finish_head(op, op.k + offset, op.k_norm, turns, vector);
      with_kv_format(cache.key_type, [&]<class Format>(Format) {
        write_kv_row<Format, true>(vector, size, target.keys(position), lane);
      });
      std::memcpy(vector, op.v + offset, size * sizeof(float));
      if (const int block_size = kv_rotation_size(cache.value_type, size)) hadamard(vector, size, block_size);
      with_kv_format(cache.value_type, [&]<class Format>(Format) {
        write_kv_row<Format, false>(vector, size, target.values(position), lane);
      });
    }
  });
}

}  // namespace
}  // namespace gg
