// Token look-up, straight from the panels, so that a tied output matrix is held only once.

#define THREADS 256

// A group takes `chunk` columns of one row. Shared: chunk floats.
KERNEL(embed, THREADS) {
  const int row = GROUP_Y, first = GROUP_X * args.chunk;
  const int n = row < *args.n_rows ? min(args.chunk, args.n_columns - first) : 0, given = n ? args.tokens[row] : 0;
  const int token = given < 0 ? max(0, args.choices[~given].token) : given;
  LOCAL float* values = SHARED(float);
  for (int i = THREAD; i < n; i += THREADS) values[i] = read_weight(args.table, args.n_columns, token, first + i);
  hadamard(values, n, args.block_size, THREADS);
  for (int i = THREAD; i < n; i += THREADS)
    args.out[(u64)row * args.n_columns + first + i] = args.signs ? values[i] * args.signs[first + i] : values[i];
}
