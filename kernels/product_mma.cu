// Matrix products on int8 matrix instructions. A warp multiplies one unit at a time, with the panel
// on the 16-wide side and the activation rows on the 8-wide side. The integer sums and the order of
// the floats are those of product_dot.cl, so the bits are too.

#define THREADS 256
#define WARPS (THREADS / 32)
#define UNIT_GROUPS (4 * BLOCK_GROUPS)

// sums[tile] = the fragment for rows 8 tile to + 7. Strides are in elements, from row to row.
template <int Tiles>
DEVICE void multiply_unit(const u32* unit, const u32* x, int x_stride, const float2* x_terms, int terms_stride,
                          float (&sums)[Tiles][4]) {
  const int lane = THREAD % 32, g = lane / 4, t = lane % 4;
  UNROLL for (int i = 0; i < 4 * Tiles; ++i) sums[i / 4][i % 4] = 0.0f;
  UNROLL for (int block = 0; block < 4; ++block) {
    u32 codes[16];
    read_lane_codes(unit, block, lane, codes);
    UNROLL for (int group = 0; group < BLOCK_GROUPS; ++group) {
      float terms[2][2];
      read_terms(unit, block * BLOCK_GROUPS + group, g, terms);
      UNROLL for (int tile = 0; tile < Tiles; ++tile) {
        int dots[4] = {DOT_ORIGIN, DOT_ORIGIN, DOT_ORIGIN, DOT_ORIGIN};
        UNROLL for (int k = group * GROUP_SIZE / 32; k < (group + 1) * GROUP_SIZE / 32; ++k) {
          const u32* words = x + (8 * tile + g) * x_stride + 32 * block + 8 * k + t;
          const u32 values[2] = {words[0], words[4]};
          multiply_int8(dots, codes + 4 * k, values);
        }
        UNROLL for (int i = 0; i < 4; ++i) {
          const float2 x_term = x_terms[(8 * tile + 2 * t + i % 2) * terms_stride + block * BLOCK_GROUPS + group];
          sums[tile][i] = fold_group(sums[tile][i], dots[i], terms[i / 2], x_term);
        }
      }
    }
  }
}

// Where sums[tile][i] belongs.
DEVICE int row_of(int tile, int i) { return 8 * tile + THREAD % 4 * 2 + i % 2; }
DEVICE int panel_row_of(int i) { return THREAD % 32 / 4 + i / 2 * 8; }

// A group takes one panel and 8 Tiles rows. Shared: ROUND_UNITS * 8 Tiles * 16 floats.
template <int Tiles>
DEVICE void multiply_narrow(float* parts, PRODUCT_PARAMETERS) {
  const int first_row = GROUP_Y * 8 * Tiles, n_live = min(8 * Tiles, *n_rows - first_row);
  if (n_live <= 0) return;
  for (int pass = 0; pass < N_PASSES; ++pass) {
    const Panel panel = find_panel(GROUP_X, pass, PRODUCT_ARGUMENTS);
    float total = 0.0f;
    for (int first = 0; first < n_units; first += ROUND_UNITS) {
      const int n_parts = min(ROUND_UNITS, n_units - first);
      for (int part = SUBGROUP; part < n_parts; part += WARPS) {
        const int x_unit = first_row * n_units + first + part;
        float sums[Tiles][4];
        multiply_unit(panel.units + (first + part) * UNIT_WORDS, x + x_unit * (UNIT_COLUMNS / 4),
                      n_units * (UNIT_COLUMNS / 4), x_terms + x_unit * UNIT_GROUPS, n_units * UNIT_GROUPS, sums);
        UNROLL for (int i = 0; i < 4 * Tiles; ++i) {
          parts[(part * 8 * Tiles + row_of(i / 4, i % 4)) * 16 + panel_row_of(i % 4)] = sums[i / 4][i % 4];
        }
      }
      total = add_round(total, parts, n_parts, 8 * Tiles, n_live);
    }
    if (THREAD < 16 * n_live) store_output(panel, first_row + THREAD / 16, THREAD % 16, total);
  }
}

KERNEL(THREADS) mat_mul_mma_8(PRODUCT_PARAMETERS) { multiply_narrow<1>(SHARED(float), PRODUCT_ARGUMENTS); }

KERNEL(THREADS) mat_mul_mma_16(PRODUCT_PARAMETERS) { multiply_narrow<2>(SHARED(float), PRODUCT_ARGUMENTS); }

#define WIDE_TILES 8
#define WIDE_ROWS (8 * WIDE_TILES)
// Padded, so that the lanes of a fragment read different banks.
#define STAGED_WORDS (UNIT_COLUMNS / 4 + 4)
#define STAGED_TERMS (UNIT_GROUPS + 1)

// A group takes a panel for each warp and WIDE_ROWS rows, whose activations it stages a unit at a time.
// Shared: WIDE_ROWS * (STAGED_WORDS words + STAGED_TERMS pairs of floats).
KERNEL(THREADS) mat_mul_mma_wide(PRODUCT_PARAMETERS) {
  const int first_row = GROUP_Y * WIDE_ROWS, n_live = *n_rows - first_row;
  if (n_live <= 0) return;
  u32* staged = SHARED(u32);
  float2* staged_terms = (float2*)(staged + WIDE_ROWS * STAGED_WORDS);
  for (int pass = 0; pass < N_PASSES; ++pass) {
    const Panel panel = find_panel(GROUP_X * WARPS + SUBGROUP, pass, PRODUCT_ARGUMENTS);
    float totals[WIDE_TILES][4] = {}, sums[WIDE_TILES][4];
    for (int unit = 0; unit < n_units; ++unit) {
      BARRIER();
      UNROLL for (int i = 0; i < WIDE_ROWS / WARPS; ++i) {
        const int row = i * WARPS + SUBGROUP, lane = THREAD % 32;
        const u64 x_unit = (u64)(first_row + row) * n_units + unit;
        ((uint4*)(staged + row * STAGED_WORDS))[lane] = ((const uint4*)(x + x_unit * (UNIT_COLUMNS / 4)))[lane];
        if (lane < UNIT_GROUPS) staged_terms[row * STAGED_TERMS + lane] = x_terms[x_unit * UNIT_GROUPS + lane];
      }
      BARRIER();
      if (!panel.exists) continue;
      multiply_unit(panel.units + unit * UNIT_WORDS, staged, STAGED_WORDS, staged_terms, STAGED_TERMS, sums);
      UNROLL for (int i = 0; i < 4 * WIDE_TILES; ++i) totals[i / 4][i % 4] += sums[i / 4][i % 4];
    }
    UNROLL for (int i = 0; i < 4 * WIDE_TILES; ++i) {
      const int row = row_of(i / 4, i % 4);
      if (row < n_live) store_output(panel, first_row + row, panel_row_of(i % 4), totals[i / 4][i % 4]);
    }
  }
}
