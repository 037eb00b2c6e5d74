// The end of attention: merge the parts, divide, rotate back and gate.

#define THREADS 128

// A group takes one query head of one row. Shared: HEAD_SIZE floats.
KERNEL(THREADS)
attention_finish(GLOBAL const int* n_rows, GLOBAL const int* positions, GLOBAL const int* lasts,
                 GLOBAL const float* parts, int n_parts, int n_heads, int window, GLOBAL const float* gates,
                 GLOBAL float* out SHARED_PARAMETER) {
  const int row = GROUP_Y, n = row < *n_rows ? HEAD_SIZE : 0;
  const u64 index = (u64)row * n_heads + GROUP_X;
  const int n_splits = split_of(lasts[row], window) - split_of(first_position(positions[row], window), window) + 1;
  LOCAL float* values = SHARED(float);
  for (int column = THREAD; column < n; column += THREADS) {
    float peak = NO_PEAK, total = 0.0f, value = 0.0f;
    GLOBAL const float* part = parts + index * n_parts * PART_FLOATS;
    for (int i = 0; i < min(n_parts, n_splits); ++i, part += PART_FLOATS) {
      const Merge merge = merge_softmax(peak, total, part[0], part[1]);
      peak = merge.peak;
      total = merge.total;
      value = merge_value(merge, value, part[4 + column]);
    }
    values[column] = value / total;
  }
  hadamard(values, n, ROTATION_SIZE(VALUE_BITS), THREADS);
  for (int column = THREAD; column < n; column += THREADS) {
    out[index * HEAD_SIZE + column] =
        values[column] * (gates ? sigmoid(gates[(2 * index + 1) * HEAD_SIZE + column]) : 1.0f);
  }
}
