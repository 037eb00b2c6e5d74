// Token look-up, straight from the panels, so that a tied output matrix is held only once.

#define THREADS 128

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
KERNEL(THREADS)
embed(GLOBAL const int* n_rows, GLOBAL const int* tokens, GLOBAL const u32* table, int n_columns,
      GLOBAL const float* signs, int block_size, int chunk, GLOBAL float* out SHARED_PARAMETER) {
  const int row = GROUP_Y, first = GROUP_X * chunk, n = row < *n_rows ? min(chunk, n_columns - first) : 0;
  LOCAL float* values = SHARED(float);
  GLOBAL const u32* panel = table + (u64)(tokens[row] / 16) * ceil_div(n_columns, UNIT_COLUMNS) * UNIT_WORDS;
  for (int i = THREAD; i < n; i += THREADS) values[i] = read_weight(panel, tokens[row] % 16, first + i);
  hadamard(values, n, block_size, THREADS);
  for (int i = THREAD; i < n; i += THREADS)
    out[(u64)row * n_columns + first + i] = signs ? values[i] * signs[first + i] : values[i];
}
