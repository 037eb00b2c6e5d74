// Matrix products on dot-product or float instructions. A thread multiplies rows g and g + 8 of one
// unit at a time, and decodes each weight once for all its activation rows.

#define THREADS 128
#define FEW_ROWS 8
#define WIDE_ROWS 16

// sums[row][half] = the product with one unit. `x` and `x_terms` point at its columns in the first row.
DEVICE void multiply_unit(GLOBAL const u32* unit, int g, GLOBAL const u32* x, GLOBAL const float2* x_terms, int n_units,
                          int max_rows, int n_live, float sums[][2]) {
  UNROLL for (int row = 0; row < max_rows; ++row) sums[row][0] = sums[row][1] = 0.0f;
#ifdef FLOAT_BITS
  _Pragma("unroll 2") for (int c = 0; c < UNIT_COLUMNS / 4; ++c) {
    float weights[2][4];
    read_floats(unit, c, g, weights);
    UNROLL for (int row = 0; row < max_rows; ++row) {
      if (row >= n_live) continue;
      u32 values[4];
      load_quad(x + row * n_units * UNIT_COLUMNS + 4 * c, values);
      UNROLL for (int i = 0; i < 8; ++i) sums[row][i % 2] =
          fma(weights[i % 2][i / 2], as_float(values[i / 2]), sums[row][i % 2]);
    }
  }
#else
  NO_UNROLL for (int block = 0; block < 4; ++block) {
    u32 words[4][LOADED_PLANES], codes[4][16];
    UNROLL for (int plane = 0; plane < LOADED_PLANES; ++plane) {
      u32 quad[4];
      load_quad(unit + plane_start(block, plane) + 4 * g, quad);
      UNROLL for (int t = 0; t < 4; ++t) words[t][plane] = quad[t];
    }
    UNROLL for (int t = 0; t < 4; ++t) decode_block(words[t], block, codes[t]);
    UNROLL for (int group = 0; group < BLOCK_GROUPS; ++group) {
      float terms[2][2];
      read_terms(unit, block * BLOCK_GROUPS + group, g, terms);
      UNROLL for (int row = 0; row < max_rows; ++row) {
        if (row >= n_live) continue;
        const int x_block = row * n_units * 4 + block;
        int dots[2] = {DOT_ORIGIN, DOT_ORIGIN};
        UNROLL for (int step = group * GROUP_SIZE / 16; step < (group + 1) * GROUP_SIZE / 16; ++step) {
          u32 values[4];
          load_quad(x + x_block * 32 + 4 * step, values);
          UNROLL for (int i = 0; i < 8; ++i) dots[i % 2] =
              dot4(codes[i / 2][2 * step + i % 2], values[i / 2], dots[i % 2]);
        }
        const float2 x_term = x_terms[x_block * BLOCK_GROUPS + group];
        UNROLL for (int h = 0; h < 2; ++h) sums[row][h] = fold_group(sums[row][h], dots[h], terms[h], x_term);
      }
    }
  }
#endif
}

DEVICE void multiply_unit_at(Panel panel, int unit, int first_row, GLOBAL const u32* x, GLOBAL const float2* x_terms,
                             int n_units, int max_rows, int n_live, float sums[][2]) {
  const int x_unit = first_row * n_units + unit;
#ifdef FLOAT_BITS
  x += (u64)x_unit * UNIT_COLUMNS;
#else
  x += (u64)x_unit * (UNIT_COLUMNS / 4);
  x_terms += (u64)x_unit * 4 * BLOCK_GROUPS;
#endif
  multiply_unit(panel.units + unit * UNIT_WORDS, THREAD % 8, x, x_terms, n_units, max_rows, n_live, sums);
}

// A group takes one panel and `max_rows` rows. Shared: ROUND_UNITS * max_rows * 16 floats.
DEVICE void multiply_narrow(int max_rows, LOCAL float* parts, PRODUCT_PARAMETERS) {
  const int first_row = GROUP_Y * max_rows, n_live = min(max_rows, *n_rows - first_row);
  for (int pass = 0; pass < N_PASSES; ++pass) {
    const Panel panel = find_panel(GROUP_X, pass, PRODUCT_ARGUMENTS);
    float total = 0.0f;
    for (int first = 0; first < n_units; first += ROUND_UNITS) {
      if (first + THREAD / 8 < n_units && n_live > 0) {
        float sums[FEW_ROWS][2];
        multiply_unit_at(panel, first + THREAD / 8, first_row, x, x_terms, n_units, max_rows, n_live, sums);
        UNROLL for (int i = 0; i < 2 * max_rows; ++i) parts[THREAD / 8 * max_rows * 16 + 8 * i + THREAD % 8] =
            sums[i / 2][i % 2];
      }
      total = add_round(total, parts, min(ROUND_UNITS, n_units - first), max_rows, n_live);
    }
    if (THREAD < 16 * n_live) store_output(panel, first_row + THREAD / 16, THREAD % 16, total);
  }
}

KERNEL(THREADS) mat_mul_one(PRODUCT_PARAMETERS SHARED_PARAMETER) {
  multiply_narrow(1, SHARED(float), PRODUCT_ARGUMENTS);
}

KERNEL(THREADS) mat_mul_few(PRODUCT_PARAMETERS SHARED_PARAMETER) {
  multiply_narrow(FEW_ROWS, SHARED(float), PRODUCT_ARGUMENTS);
}

// A group takes 16 panels and WIDE_ROWS rows. Its threads walk the units together, so each load of
// activations is one broadcast.
KERNEL(THREADS) mat_mul_wide(PRODUCT_PARAMETERS SHARED_PARAMETER) {
  const int first_row = GROUP_Y * WIDE_ROWS, n_live = min(WIDE_ROWS, *n_rows - first_row);
  for (int pass = 0; pass < N_PASSES; ++pass) {
    const Panel panel = find_panel(GROUP_X * 16 + THREAD / 8, pass, PRODUCT_ARGUMENTS);
    if (!panel.exists || n_live <= 0) return;
    float totals[WIDE_ROWS][2], sums[WIDE_ROWS][2];
    UNROLL for (int i = 0; i < 2 * WIDE_ROWS; ++i) totals[i / 2][i % 2] = 0.0f;
    for (int unit = 0; unit < n_units; ++unit) {
      multiply_unit_at(panel, unit, first_row, x, x_terms, n_units, WIDE_ROWS, n_live, sums);
      UNROLL for (int i = 0; i < 2 * WIDE_ROWS; ++i) totals[i / 2][i % 2] += sums[i / 2][i % 2];
    }
    UNROLL for (int i = 0; i < 2 * WIDE_ROWS; ++i) {
      if (i / 2 < n_live) store_output(panel, first_row + i / 2, THREAD % 8 + i % 2 * 8, totals[i / 2][i % 2]);
    }
  }
}
