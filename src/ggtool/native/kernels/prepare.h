// Rows of floats to the activations that a product reads.
//
// A row passes through the norm, the rotation and the rounding in spans that stay in the L1 cache.
// Threads take whole rows, or runs of spans when the rows are too few to go round.
#pragma once

#include "../ops.h"
#include "../thread_pool.h"
#include "vector_math.h"

namespace gg {
namespace {

constexpr int kSpanColumns = 1024;  // a multiple of every group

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
  for (int i = 0; i < FloatGroup::kSize; i += kLanes)
    store(group.values + i, i < n_left ? load(x + i, n_left - i) : splat(0));
}

// Writes one row's groups, which lie `stride` apart.
template <class Group>
void encode_row(const float* x, int n_columns, Group* groups, size_t stride) {
  for (int column = 0; column < n_columns; column += Group::kSize) {
    encode_group(x + column, n_columns - column, groups[column / Group::kSize * stride]);
  }
}

inline void encode_span(const float* x, int first, int n, const Activations& out, int row, int n_rows) {
  const auto encode = [&]<class Group>(Group*) {
    encode_row(x, n, reinterpret_cast<Group*>(out.groups) + size_t(first / Group::kSize) * n_rows + row, n_rows);
  };
  switch (out.group_size) {
    case 16: return encode(static_cast<Int8Group<16>*>(nullptr));
    case 32: return encode(static_cast<Int8Group<32>*>(nullptr));
    case 64: return encode(static_cast<Int8Group<64>*>(nullptr));
    case 128: return encode(static_cast<Int8Group<128>*>(nullptr));
    default: return encode(static_cast<FloatGroup*>(nullptr));
  }
}

// Columns [first, first + n) of a row, normed and rotated. They end up in `buffer` unless nothing changes them.
inline const float* transform_span(const Prepare& op, const float* row, float norm_factor, int first, int n,
                                   float* buffer) {
  const float* x = row + first;
  if (op.rotation.order) {
    const int32_t* order = op.rotation.order + first;
    for (int i = 0; i < n; ++i) buffer[i] = op.norm ? row[order[i]] * norm_factor * op.norm[order[i]] : row[order[i]];
    x = buffer;
  } else if (op.norm) {
    scale_and_multiply(x, norm_factor, op.norm + first, n, buffer);
    x = buffer;
  }
  if (!op.rotation.block_size) return x;
  multiply(x, op.rotation.signs + first, n, buffer);
  hadamard(buffer, n, op.rotation.block_size);
  return buffer;
}

void prepare(const Prepare& op, ThreadPool& pool) {
  const int n_columns = op.out.n_columns, n_rows = *op.n_rows;
  if (n_rows == 0) return;
  const int span_columns = larger(kSpanColumns, op.rotation.block_size), n_spans = ceil_div(n_columns, span_columns);
  // One span is less work than handing it to another thread.
  const int n_parts = larger(1, smaller(n_spans / 2, pool.n_threads() / n_rows));
  pool.for_each(n_rows * n_parts, [&](int item, Scratch& scratch) {
    const int row = item / n_parts, part = item % n_parts;
    const float* x = op.x + size_t(row) * n_columns;
    const float norm_factor = op.norm ? inverse_rms(x, n_columns, op.eps) : 1;
    float* buffer = scratch.take<float>(span_columns);
    for (int span = n_spans * part / n_parts; span < n_spans * (part + 1) / n_parts; ++span) {
      const int first = span * span_columns, n = smaller(span_columns, n_columns - first);
      encode_span(transform_span(op, x, norm_factor, first, n, buffer), first, n, op.out, row, n_rows);
    }
  });
}

void norm(const Norm& op, ThreadPool& pool) {
  pool.for_each(*op.n_rows, [&](int row, Scratch&) {
    rms_norm(op.x + size_t(row) * op.n_columns, op.weight, op.n_columns, op.eps, op.out + size_t(row) * op.out_stride);
  });
}

}  // namespace
}  // namespace gg
