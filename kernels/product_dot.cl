// Matrix products on dot-product or float instructions. A thread multiplies rows g and g + 8 of one
// unit at a time, and decodes each weight once for all its activation rows. A dead row is never stored.

#define THREADS 128
#define FEW_ROWS 8
#define WIDE_ROWS 16
#define N_PASSES (args.epilogue == SWIGLU ? 2 : 1)  // SWIGLU is STORE for the first matrix, then GATE for the second

typedef struct {
  GLOBAL const u32* units;
  GLOBAL const float* bias;
  GLOBAL float* out;
  int first_output, n_outputs, epilogue;
  bool exists;
} Panel;

// Panels are numbered through the three matrices in turn.
DEVICE Panel find_panel(const Arguments args, int index, int pass) {
  const int n_first = ceil_div(args.first.n_outputs, 16), n_second = ceil_div(args.second.n_outputs, 16);
  const int matrix = args.epilogue == SWIGLU ? pass : (index >= n_first) + (index >= n_first + n_second);
  if (args.epilogue != SWIGLU) index -= (matrix > 0 ? n_first : 0) + (matrix > 1 ? n_second : 0);
  Projection own = args.first;
  if (matrix == 1) own = args.second;
  if (matrix == 2) own = args.third;
  Panel panel;
  panel.n_outputs = own.n_outputs;
  panel.first_output = 16 * index;
  panel.exists = panel.first_output < panel.n_outputs;
  panel.units = own.weights + (panel.exists ? (u64)index * args.n_units * UNIT_WORDS : 0);
  panel.bias = own.bias;
  panel.out = own.out;
  panel.epilogue = args.epilogue == SWIGLU ? (pass ? GATE : STORE) : args.epilogue;
  return panel;
}

DEVICE void store_output(Panel panel, int row, int panel_row, float value) {
  const int output = panel.first_output + panel_row;
  if (output >= panel.n_outputs) return;
  GLOBAL float* out = panel.out + (u64)row * panel.n_outputs + output;
  if (panel.bias) value += panel.bias[output];
  *out = panel.epilogue == ADD ? *out + value : panel.epilogue == GATE ? silu(*out) * value : value;
}

// In a narrow batch, a group's threads share out a panel's units, ROUND_UNITS at a time, and leave
// their sums in `parts` as [unit][row][panel row]. Thread 16 row + panel row then adds them in order.
#define ROUND_UNITS 16

DEVICE float add_round(float total, LOCAL const float* parts, int n_parts, int max_rows, int n_live) {
  BARRIER();
  if (THREAD < 16 * n_live) {
    for (int unit = 0; unit < n_parts; ++unit) total += parts[unit * max_rows * 16 + THREAD];
  }
  BARRIER();
  return total;
}

#ifndef FLOAT_BITS
// Adds one group's product. `x` is the activations' scale and sum, and the first subtraction is exact.
DEVICE float fold_group(float sum, int dot, const float* terms, float2 x) {
  const float centred = as_float((u32)dot) - fma(x.y, (float)ZERO, ORIGIN);
  sum = fma(centred, terms[0] * x.x, sum);
  return N_TERMS == 2 ? fma(terms[1], x.x * x.y, sum) : sum;
}
#endif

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
      UNROLL for (int i = 0; i < 8; ++i) {
        sums[row][i % 2] = fma(weights[i % 2][i / 2], as_float(values[i / 2]), sums[row][i % 2]);
      }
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
        int dots[2] = {ORIGIN_BITS, ORIGIN_BITS};
        UNROLL for (int step = group * GROUP_SIZE / 16; step < (group + 1) * GROUP_SIZE / 16; ++step) {
          u32 values[4];
          load_quad(x + x_block * 32 + 4 * step, values);
          UNROLL for (int i = 0; i < 8; ++i) {
            dots[i % 2] = dot4(codes[i / 2][2 * step + i % 2], values[i / 2], dots[i % 2]);
          }
        }
        const float2 x_term = x_terms[x_block * BLOCK_GROUPS + group];
        UNROLL for (int h = 0; h < 2; ++h) sums[row][h] = fold_group(sums[row][h], dots[h], terms[h], x_term);
      }
    }
  }
#endif
}

DEVICE void multiply_unit_at(const Arguments args, Panel panel, int unit, int first_row, int max_rows, int n_live,
                             float sums[][2]) {
  const int n_units = args.n_units, x_unit = first_row * n_units + unit;
  GLOBAL const u32* x = args.x;
  GLOBAL const float2* x_terms = (GLOBAL const float2*)args.x_terms;
#ifdef FLOAT_BITS
  x += (u64)x_unit * UNIT_COLUMNS;
#else
  x += (u64)x_unit * (UNIT_COLUMNS / 4);
  x_terms += (u64)x_unit * 4 * BLOCK_GROUPS;
#endif
  multiply_unit(panel.units + unit * UNIT_WORDS, THREAD % 8, x, x_terms, n_units, max_rows, n_live, sums);
}

// A group takes one panel and `max_rows` rows. Shared: ROUND_UNITS * max_rows * 16 floats.
DEVICE void multiply_narrow(const Arguments args, int max_rows, LOCAL float* parts) {
  const int n_units = args.n_units, first_row = GROUP_Y * max_rows, n_live = min(max_rows, *args.n_rows - first_row);
  for (int pass = 0; pass < N_PASSES; ++pass) {
    const Panel panel = find_panel(args, GROUP_X, pass);
    float total = 0.0f;
    for (int first = 0; first < n_units; first += ROUND_UNITS) {
      if (first + THREAD / 8 < n_units && n_live > 0) {
        float sums[FEW_ROWS][2];
        multiply_unit_at(args, panel, first + THREAD / 8, first_row, max_rows, n_live, sums);
        UNROLL for (int i = 0; i < 2 * max_rows; ++i) {
          parts[THREAD / 8 * max_rows * 16 + 8 * i + THREAD % 8] = sums[i / 2][i % 2];
        }
      }
      total = add_round(total, parts, min(ROUND_UNITS, n_units - first), max_rows, n_live);
    }
    if (THREAD < 16 * n_live) store_output(panel, first_row + THREAD / 16, THREAD % 16, total);
  }
}

KERNEL(mat_mul_one, THREADS) { multiply_narrow(args, 1, SHARED(float)); }

KERNEL(mat_mul_few, THREADS) { multiply_narrow(args, FEW_ROWS, SHARED(float)); }

// A group takes 16 panels and WIDE_ROWS rows. Its threads walk the units together, so each load of
// activations is one broadcast.
KERNEL(mat_mul_many, THREADS) {
  const int first_row = GROUP_Y * WIDE_ROWS, n_live = min(WIDE_ROWS, *args.n_rows - first_row);
  for (int pass = 0; pass < N_PASSES; ++pass) {
    const Panel panel = find_panel(args, GROUP_X * 16 + THREAD / 8, pass);
    if (!panel.exists || n_live <= 0) return;
    float totals[WIDE_ROWS][2], sums[WIDE_ROWS][2];
    UNROLL for (int i = 0; i < 2 * WIDE_ROWS; ++i) totals[i / 2][i % 2] = 0.0f;
    for (int unit = 0; unit < args.n_units; ++unit) {
      multiply_unit_at(args, panel, unit, first_row, WIDE_ROWS, n_live, sums);
      UNROLL for (int i = 0; i < 2 * WIDE_ROWS; ++i) totals[i / 2][i % 2] += sums[i / 2][i % 2];
    }
    UNROLL for (int i = 0; i < 2 * WIDE_ROWS; ++i) {
      if (i / 2 < n_live) store_output(panel, first_row + i / 2, THREAD % 8 + i % 2 * 8, totals[i / 2][i % 2]);
    }
  }
}
