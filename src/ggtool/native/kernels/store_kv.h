// Norm and RoPE for queries and keys, and the write to the cache. One thread takes whole rows.
#pragma once

#include <initializer_list>
#include <numbers>

#include "../thread_pool.h"
#include "kv_cache.h"

namespace gg {
namespace {

// `rotor` holds the cosine of each pair's angle, then the sines.
inline void rope(const StoreKv& op, const float* rotor, float* x) {
  const int n = op.n_pairs;
  const int step = op.adjacent_pairs ? 2 : 1, partner = op.adjacent_pairs ? 1 : n;
  for (int i = 0; i < n; ++i) {
    const float a = x[i * step], b = x[i * step + partner];
    x[i * step] = a * rotor[i] - b * rotor[n + i];
    x[i * step + partner] = a * rotor[n + i] + b * rotor[i];
  }
}

inline void finish_head(const StoreKv& op, const float* x, const float* norm, const float* rotor, float* out) {
  const int size = op.cache.head_size;
  if (norm) {
    rms_norm(x, norm, size, op.eps, out);
  } else {
    std::memcpy(out, x, size * sizeof(float));
  }
  rope(op, rotor, out);
  if (const int block_size = kv_rotation_size(op.cache.key_type, size)) hadamard(out, size, block_size);
}

// Writes one head of a row's key or value to the cache, and to the recent ring if there is one.
template <bool IsKey>
void store_head(const StoreKv& op, int row, int head, const float* x) {
  const int position = op.positions[row];
  for (const KvCache* cache : {&op.cache, &op.recent}) {
    if (!*cache) continue;
    const KvHead target(*cache, op.slots[row], head);
    uint8_t* tile = IsKey ? target.keys(position) : target.values(position);
    with_kv_format(IsKey ? cache->key_type : cache->value_type, [&]<class Format>(Format) {
      write_kv_row<Format, IsKey>(x, cache->head_size, tile, position % kLanes);
    });
  }
}

void store_kv(const StoreKv& op, ThreadPool& pool) {
  const KvCache& cache = op.cache;
  const int size = cache.head_size;
  pool.for_each(*op.n_rows, [&](size_t row, Scratch& scratch) {
    float* vector = scratch.take<float>(size + 2 * op.n_pairs);
    float* rotor = vector + size;
    const int position = op.positions[row];
    for (int i = 0; i < op.n_pairs; ++i) {
      const int place = op.places ? op.places[row * kAxes + op.axes[i]] : position;
      // Whole turns overflow, which leaves the angle exact at any position.
      const double angle = double(int64_t(place * op.turns[i])) * (std::numbers::pi * 0x1p-63);
      rotor[i] = float(std::cos(angle));
      rotor[op.n_pairs + i] = float(std::sin(angle));
    }
    for (int head = 0; head < op.n_heads; ++head) {
      const size_t offset = (row * op.n_heads + head) * size;
      finish_head(op, op.q + offset * (op.gated ? 2 : 1), op.q_norm, rotor, op.queries + offset);
      scale(op.queries + offset, size, 1 / std::sqrt(float(size)));
    }
    for (int head = 0; head < cache.n_heads; ++head) {
      const size_t offset = (row * cache.n_heads + head) * size;
      finish_head(op, op.k + offset, op.k_norm, rotor, vector);
      store_head<true>(op, row, head, vector);
      std::memcpy(vector, op.v + offset, size * sizeof(float));
      if (const int block_size = kv_rotation_size(cache.value_type, size)) hadamard(vector, size, block_size);
      store_head<false>(op, row, head, vector);
    }
  });
}

}  // namespace
}  // namespace gg
