// Kernels over rows of floats.

#define THREADS 256

// Writes this chunk's codes, and each group's scale and exact sum. Thread i takes the words i,
// i + THREADS and so on. Peaks are compared as integers, so that a NaN becomes the scale.
DEVICE void quantize_chunk(LOCAL const float* values, LOCAL u32* peaks, LOCAL int* sums, int n, int group_size,
                           GLOBAL u32* codes, GLOBAL float* terms) {
  const int group_words = group_size / 4;
  for (int word = THREAD; word < n / 4; word += THREADS) {
    u32 peak = 0;
    UNROLL for (int i = 0; i < 4; ++i) peak = max(peak, as_uint(values[4 * word + i]) & 0x7fffffffu);
    peaks[word] = peak;
  }
  BARRIER();
  for (int word = THREAD; word < n / 4; word += THREADS) {
    u32 peak_bits = 0, packed = 0;
    for (int i = 0; i < group_words; ++i) peak_bits = max(peak_bits, peaks[(word & -group_words) + i]);
    const float peak = as_float(peak_bits);
    const bool usable = peak > 1e-30f && peak < INFINITE;
    int sum = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const int code = usable ? (int)rint(values[4 * word + i] * (127.0f / peak)) : 0;
      packed |= (u32)(code & 255) << 8 * i;
      sum += code;
    }
    codes[word] = packed;
    sums[word] = sum;
    if (word % group_words == 0) terms[word / group_words * 2] = peak / 127.0f;
  }
  BARRIER();
  for (int group = THREAD; group < n / 4 / group_words; group += THREADS) {
    int sum = 0;
    for (int i = 0; i < group_words; ++i) sum += sums[group * group_words + i];
    terms[2 * group + 1] = (float)sum;
  }
}

// Norm, order, signs, Hadamard and quantization. A group takes `chunk` columns of one row.
// With a group_size of 0, `out` gets floats from `out_column` on; otherwise int8 codes, and `terms`.
// Shared: chunk floats, chunk / 2 words, THREADS + 16 floats.
KERNEL(THREADS)
prepare(GLOBAL const int* n_rows, GLOBAL const float* x, int n_columns, GLOBAL const float* norm, float eps,
        GLOBAL const int* order, GLOBAL const float* signs, int block_size, int chunk, int group_size, GLOBAL u32* out,
        int out_stride, int out_column, GLOBAL float* terms SHARED_PARAMETER) {
  const int row = GROUP_Y, first = GROUP_X * chunk, n = row < *n_rows ? min(chunk, n_columns - first) : 0;
  LOCAL float* values = SHARED(float);
  x += (u64)row * n_columns;
  const float factor = rms_factor(x, norm && n ? n_columns : 0, eps, THREADS, values + chunk + chunk / 2);
  for (int i = THREAD; i < n; i += THREADS) {
    const int source = order ? order[first + i] : first + i;
    const float value = norm ? x[source] * factor * norm[source] : x[source];
    values[i] = signs ? value * signs[first + i] : value;
  }
  hadamard(values, n, block_size, THREADS);
  const u64 start = (u64)row * out_stride + out_column + first;
  for (int i = THREAD; i < (group_size ? 0 : n); i += THREADS) out[start + i] = as_uint(values[i]);
  quantize_chunk(values, SHARED(u32) + chunk, SHARED(int) + chunk + chunk / 4, group_size ? n : 0, max(group_size, 4),
                 out + start / 4, group_size ? terms + start / group_size * 2 : terms);
}

// A group takes one row.
KERNEL(THREADS)
copy_rows(GLOBAL const int* n_rows, int n_columns, GLOBAL const float* source, GLOBAL const int* source_rows,
          GLOBAL float* target, GLOBAL const int* target_rows, int target_stride, int column SHARED_PARAMETER) {
  const int row = GROUP_X;
  if (row >= *n_rows) return;
  const int from = source_rows ? source_rows[row] : row;
  target += (u64)(target_rows ? target_rows[row] : row) * target_stride + column;
  for (int i = THREAD; i < n_columns; i += THREADS) target[i] = from < 0 ? 0.0f : source[(u64)from * n_columns + i];
}

// A group takes THREADS columns of one row. `base` is [side][tap][column], and `extra` [row][side][tap][group].
KERNEL(THREADS)
block_conv(GLOBAL const int* n_rows, GLOBAL const int* slots, GLOBAL const float* x, GLOBAL const float* base,
           GLOBAL const float* extra, GLOBAL float* out, int n_columns, int n_taps, int n_groups, int side,
           int accumulate SHARED_PARAMETER) {
  const int row = GROUP_Y, column = GROUP_X * THREADS + THREAD, group = column / (n_columns / n_groups);
  if (row >= *n_rows || column >= n_columns) return;
  float sum = accumulate ? out[row * n_columns + column] : 0.0f;
  for (int tap = 0; tap < n_taps && tap <= row && slots[row - tap] == slots[row]; ++tap) {
    const float weight =
        base[(side * n_taps + tap) * n_columns + column] + extra[((2 * row + side) * n_taps + tap) * n_groups + group];
    sum = fma(weight, x[(row - tap) * n_columns + column], sum);
  }
  out[row * n_columns + column] = sum;
}
