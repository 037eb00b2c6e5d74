// What the two `prepare` kernels share: the forms of activations, and the gate products.
//
// Rows are padded to a whole tile of the widest product, and columns to whole units, with zeros.
//   floats      [row][column]
//   int8        codes as [row][column], and a scale and a sum for each group, as [row][group] of floats
//   fragments   for matrix instructions: [64 rows][block of 128 columns] of stages. A stage is 8 tiles of 8 rows,
//               and a tile its codes and then its terms. Codes are [2][lane][4 words], where word i of lane
//               4g + t is row g, columns 16i + 4t to + 3. Terms are [group][2][t][4 words], for rows 2t and
//               2t + 1: each one's scale and -ORIGIN times that; then their two origins, twice. An origin is
//               what an integer sum starts from.

#define THREADS 256

DEVICE GLOBAL u32* tile_of(Activations out, int row, int column) {
  const int tile = (row / 64 * (out.stride / 128) + column / 128) * 8 + row / 8 % 8;
  return out.values + (u64)tile * (256 + 4096 / out.group_size);
}

// Of the four codes from `column` on.
DEVICE GLOBAL u32* code_word(Activations out, int row, int column) {
  if (!out.in_fragments) return out.values + ((u64)row * out.stride + column) / 4;
  const int word = column % 128 / 16, lane = row % 8 * 4 + column % 16 / 4;
  return tile_of(out, row, column) + word / 4 * 128 + 4 * lane + word % 4;
}

// Of the group that starts at `column`.
DEVICE void store_terms(Activations out, int row, int column, float scale, int sum) {
  if (out.in_fragments) {
    GLOBAL u32* terms = tile_of(out, row, column) + 256 + column % 128 / out.group_size * 32 + row % 8 / 2 * 4;
    // With 22 bits of mantissa the product is exact, so one fma can both remove the origin and apply the scale.
    scale = as_float(as_uint(scale) & ~3u);
    terms[row % 2 * 2] = as_uint(scale);
    terms[row % 2 * 2 + 1] = as_uint(-ORIGIN * scale);
    terms[16 + row % 2] = terms[18 + row % 2] = (u32)(ORIGIN_BITS - out.zero * sum);
  } else {
    GLOBAL u32* terms = out.terms + 2 * (u64)(row * (out.stride / out.group_size) + column / out.group_size);
    terms[0] = as_uint(scale);
    terms[1] = as_uint((float)sum);
  }
}

// Peaks are compared as integers, so that a NaN becomes the scale.
DEVICE u32 peak_of_four(const float* x) {
  u32 peak = 0;
  UNROLL for (int i = 0; i < 4; ++i) peak = max(peak, as_uint(x[i]) & 0x7fffffffu);
  return peak;
}

DEVICE u32 quantize_four(const float* x, float peak) {
  const bool is_usable = peak > 1e-30f && peak < INFINITE;
  u32 codes = 0;
  UNROLL for (int i = 0; i < 4; ++i) codes |= (u32)(is_usable ? (int)rint(x[i] * (127.0f / peak)) & 255 : 0) << 8 * i;
  return codes;
}

DEVICE int sum_of_codes(u32 codes) { return dot4(codes, 0x01010101u, 0); }

#ifdef GATE_OUTPUTS
// Two small float matrices that read the same normed row, such as DeltaNet's gates, would be a launch of a
// few groups. So they ride here. A group takes GATE_OUTPUTS outputs of GATE_ROWS rows, and a thread every
// THREADS-th four columns, whatever the two are.
#define GATE_ROWS 4
#define GATE_SUMS (GATE_ROWS * (GATE_OUTPUTS + 1))  // a row's products, and then its squares

#ifdef SUBGROUPS
#define N_PARTIALS N_SUBGROUPS
DEVICE void store_partial(LOCAL float* partials, float x) {
  x = subgroup_sum(x);
  if (LEADS_SUBGROUP) partials[SUBGROUP] = x;
}
#else
#define N_PARTIALS THREADS
DEVICE void store_partial(LOCAL float* partials, float x) { partials[THREAD] = x; }
#endif

// A negative `group` does nothing. Takes GATE_SUMS * N_PARTIALS floats.
DEVICE void multiply_gates(const Arguments args, int group, LOCAL float* partials) {
  // Outputs are numbered as they are stored: by matrix, panel, g and half.
  const int n_first = ceil_div(args.first_gate.n_outputs, 16) * 16;
  const int n_groups = (n_first + ceil_div(args.second_gate.n_outputs, 16) * 16) / GATE_OUTPUTS;
  const int first_row = max(group, 0) / n_groups * GATE_ROWS, n_live = group < 0 ? 0 : *args.n_rows - first_row;
  int first = max(group, 0) % n_groups * GATE_OUTPUTS;
  Projection gate = args.first_gate;
  if (first >= n_first) gate = args.second_gate, first -= n_first;
  GLOBAL const u32* panel = gate.weights + (u64)(first / 16) * ceil_div(args.n_columns, UNIT_COLUMNS) * UNIT_WORDS;

  float sums[GATE_ROWS][GATE_OUTPUTS + 1];
  UNROLL for (int i = 0; i < GATE_SUMS; ++i) sums[i % GATE_ROWS][i / GATE_ROWS] = 0.0f;
  for (int column = 4 * THREAD; column < (n_live > 0 ? args.n_columns : 0); column += 4 * THREADS) {
    float norm[4], x[GATE_ROWS][4], weights[(GATE_OUTPUTS + 1) / 2][2][4];
    load_floats(args.norm + column, norm);
    UNROLL for (int i = 0; i < GATE_OUTPUTS; i += 2) {
      read_floats(panel + column / UNIT_COLUMNS * UNIT_WORDS, column % UNIT_COLUMNS / 4, (first % 16 + i) / 2,
                  weights[i / 2]);
    }
    UNROLL for (int row = 0; row < GATE_ROWS; ++row) {
      load_floats(args.x + (u64)(first_row + min(row, n_live - 1)) * args.n_columns + column, x[row]);
    }
    UNROLL for (int i = 0; i < 4 * GATE_ROWS; ++i) {
      const int row = i / 4, t = i % 4;
      UNROLL for (int own = 0; own < GATE_OUTPUTS; ++own) {
        const bool half_index = GATE_OUTPUTS == 1 ? first % 2 : own % 2;
        sums[row][own] =
            fma(half_index ? weights[own / 2][1][t] : weights[own / 2][0][t], x[row][t] * norm[t], sums[row][own]);
      }
      sums[row][GATE_OUTPUTS] = fma(x[row][t], x[row][t], sums[row][GATE_OUTPUTS]);
    }
  }
  UNROLL for (int i = 0; i < GATE_SUMS; ++i) {
    store_partial(partials + i * N_PARTIALS, sums[i % GATE_ROWS][i / GATE_ROWS]);
  }
  BARRIER();
  const int row = THREAD % GATE_ROWS, own = THREAD / GATE_ROWS, stored = first + own;
  const int output = stored / 16 * 16 + stored % 16 / 2 + stored % 2 * 8;
  if (own < GATE_OUTPUTS && row < n_live && output < gate.n_outputs) {
    float product = 0.0f, squares = 0.0f;
    for (int i = 0; i < N_PARTIALS; ++i) {
      product += partials[THREAD * N_PARTIALS + i];
      squares += partials[(GATE_OUTPUTS * GATE_ROWS + row) * N_PARTIALS + i];
    }
    gate.out[(first_row + row) * gate.n_outputs + output] = product * norm_factor(squares, args.n_columns, args.eps);
  }
}
#endif
