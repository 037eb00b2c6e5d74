// Rows of floats to the activations that a product reads. One thread takes whole rows.
#pragma once

#include "../ops.h"
#include "../thread_pool.h"
#include "vector_math.h"

namespace gg {
namespace {

// Scales by the largest magnitude. A NaN makes the scale NaN, and so reaches the logits.
template <int Size>
GG_INLINE void encode_group(const float* x, int, Int8Group<Size>& group) {
  F32x16 peaks = splat(0), sum = splat(0);
  for (int i = 0; i < Size; i += kLanes) peaks = max_magnitude(peaks, load(x + i));
  const float peak = reduce(peaks, [](F32x16 a, F32x16 b) { return max_magnitude(a, b); });
  const F32x16 inverse = splat(peak > 1e-30f ? 127 / peak : 0);
  for (int i = 0; i < Size; i += kLanes) {
    store_rounded(group.codes + i, load(x + i) * inverse);
    sum = sum + load(group.codes + i);
  }
  group.scale = peak / 127;
  group.negated_sum = -int32_t(reduce_sum(sum));
}

GG_INLINE void encode_group(const float* x, int n_left, FloatGroup& group) {
  group = {};
  std::memcpy(group.values, x, smaller(n_left, FloatGroup::kSize) * sizeof(float));
}

// Writes one row's groups, which lie `stride` apart.
template <class Group>
void encode_row(const float* x, int n_columns, Group* groups, size_t stride) {
  for (int column = 0; column < n_columns; column += Group::kSize) {
    encode_group(x + column, n_columns - column, groups[column / Group::kSize * stride]);
  }
}

inline void encode_row(const float* x, const Activations& out, int row, int n_rows) {
  const auto encode = [&]<class Group>(Group*) {
    encode_row(x, out.n_columns, reinterpret_cast<Group*>(out.groups) + row, n_rows);
  };
  switch (out.group_size) {
    case 16: return encode(static_cast<Int8Group<16>*>(nullptr));
    case 32: return encode(static_cast<Int8Group<32>*>(nullptr));
    case 64: return encode(static_cast<Int8Group<64>*>(nullptr));
    case 128: return encode(static_cast<Int8Group<128>*>(nullptr));
    default: return encode(static_cast<FloatGroup*>(nullptr));
  }
}

void prepare(const Prepare& op, ThreadPool& pool) {
  const int n = op.out.n_columns, n_rows = *op.n_rows;
  pool.for_each(n_rows, [&](int row, Scratch& scratch) {
    float* normed = scratch.take<float>(2 * size_t(n));
    float* rotated = normed + n;
    const float* x = op.x + size_t(row) * n;
    if (op.norm) {
      rms_norm(x, op.norm, n, op.eps, normed);
      x = normed;
    }
    if (op.rotation.order) {
      for (int i = 0; i < n; ++i) rotated[i] = x[op.rotation.order[i]];
      x = rotated;
    }
    if (op.rotation.block_size) {
      multiply(x, op.rotation.signs, n, rotated);
      hadamard(rotated, n, op.rotation.block_size);
      x = rotated;
    }
    encode_row(x, op.out, row, n_rows);
  });
}

void norm(const Norm& op, ThreadPool& pool) {
  pool.for_each(*op.n_rows, [&](int row, Scratch&) {
    rms_norm(op.x + size_t(row) * op.n_columns, op.weight, op.n_columns, op.eps, op.out + size_t(row) * op.out_stride);
  });
}

}  // namespace
}  // namespace gg
