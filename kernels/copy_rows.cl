// Copies rows of floats. A group takes THREADS columns of one row.

#define THREADS 256

KERNEL(copy_rows, THREADS) {
  const int row = GROUP_Y, column = GROUP_X * THREADS + THREAD;
  if (row >= *args.n_rows || column >= args.n_columns) return;
  const int from = args.source_rows ? args.source_rows[row] : row, to = args.target_rows ? args.target_rows[row] : row;
  args.target[(u64)to * args.target_stride + args.column + column] =
      from < 0 ? 0.0f : args.source[(u64)from * args.n_columns + column];
}
