// Token look-up, straight from the panels, so that a tied output matrix is held only once.

#define THREADS 256

DEVICE float read_weight(GLOBAL const u32* panel, int panel_row, int column) {
  GLOBAL const u32* unit = panel + column / UNIT_COLUMNS * UNIT_WORDS;
  const int g = panel_row % 8, h = panel_row / 8, in_unit = column % UNIT_COLUMNS;
#ifdef FLOAT_BITS
  float weights[2][4];
  read_floats(unit, in_unit / 4, g, weights);
  return weights[h][column % 4];
#else
  u32 codes[16];
  float terms[2][2];
  read_lane_codes(unit, in_unit / 128, 4 * g + column % 16 / 4, codes);
  read_terms(unit, in_unit / GROUP_SIZE, g, terms);
  return terms[h][0] * (float)(signed_byte(codes[column % 128 / 16 * 2 + h], column % 4) - ZERO) + terms[h][1];
#endif
}

// A group takes `chunk` columns of one row. Shared: chunk floats.
KERNEL(embed, THREADS) {
  const int row = GROUP_Y, first = GROUP_X * args.chunk;
  const int n = row < *args.n_rows ? min(args.chunk, args.n_columns - first) : 0, given = n ? args.tokens[row] : 0;
  const int token = given < 0 ? max(0, args.choices[~given].token) : given;
  LOCAL float* values = SHARED(float);
  GLOBAL const u32* panel = args.table + (u64)(token / 16) * ceil_div(args.n_columns, UNIT_COLUMNS) * UNIT_WORDS;
  for (int i = THREAD; i < n; i += THREADS) values[i] = read_weight(panel, token % 16, first + i);
  hadamard(values, n, args.block_size, THREADS);
  for (int i = THREAD; i < n; i += THREADS)
    args.out[(u64)row * args.n_columns + first + i] = args.signs ? values[i] * args.signs[first + i] : values[i];
}
