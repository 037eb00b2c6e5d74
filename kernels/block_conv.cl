// DFlash2's convolution along a block. A group takes THREADS columns of one row.
// `base` is [side][tap][column], and `extra` [row][side][tap][group].

#define THREADS 256

KERNEL(block_conv, THREADS) {
  const int n_columns = args.n_columns, n_taps = args.n_taps;
  const int row = GROUP_Y, column = GROUP_X * THREADS + THREAD, group = column / (n_columns / args.n_groups);
  if (row >= *args.n_rows || column >= n_columns) return;
  float sum = args.accumulate ? args.out[row * n_columns + column] : 0.0f;
  for (int tap = 0; tap < n_taps && tap <= row && args.slots[row - tap] == args.slots[row]; ++tap) {
    const float weight = args.base[(args.side * n_taps + tap) * n_columns + column] +
                         args.extra[((2 * row + args.side) * n_taps + tap) * args.n_groups + group];
    sum = fma(weight, args.x[(row - tap) * n_columns + column], sum);
  }
  args.out[row * n_columns + column] = sum;
}
