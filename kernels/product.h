// What the product kernels share: their parameters, merged matrices, and the epilogue.
//
// Activations are [row][n_units * UNIT_COLUMNS] as floats, or as int8 with a scale and sum for each
// group in `x_terms`. Their rows are padded to a whole tile, and a dead row is never stored.

enum { STORE, ADD, GATE, SWIGLU };  // GATE multiplies by silu(out); SWIGLU is STORE for matrix 0, then GATE for 1

#define MATRIX_PARAMETERS(i) \
  GLOBAL const u32 *weights##i, GLOBAL const float *bias##i, GLOBAL float *out##i, int n_outputs##i
#define PRODUCT_PARAMETERS                                                                                \
  GLOBAL const int *n_rows, GLOBAL const u32 *x, GLOBAL const float2 *x_terms, int n_units, int epilogue, \
      MATRIX_PARAMETERS(0), MATRIX_PARAMETERS(1), MATRIX_PARAMETERS(2)
#define PRODUCT_ARGUMENTS                                                                                      \
  n_rows, x, x_terms, n_units, epilogue, weights0, bias0, out0, n_outputs0, weights1, bias1, out1, n_outputs1, \
      weights2, bias2, out2, n_outputs2
#define N_PASSES (epilogue == SWIGLU ? 2 : 1)

typedef struct {
  GLOBAL const u32* units;
  GLOBAL const float* bias;
  GLOBAL float* out;
  int first_output, n_outputs, epilogue;
  bool exists;
} Panel;

// Panels are numbered through the three matrices in turn.
DEVICE Panel find_panel(int index, int pass, PRODUCT_PARAMETERS) {
  const int n_first = ceil_div(n_outputs0, 16), n_second = ceil_div(n_outputs1, 16);
  const int matrix = epilogue == SWIGLU ? pass : (index >= n_first) + (index >= n_first + n_second);
  if (epilogue != SWIGLU) index -= (matrix > 0 ? n_first : 0) + (matrix > 1 ? n_second : 0);
  Panel panel;
  panel.n_outputs = matrix == 0 ? n_outputs0 : matrix == 1 ? n_outputs1 : n_outputs2;
  panel.first_output = 16 * index;
  panel.exists = panel.first_output < panel.n_outputs;
  panel.units = (matrix == 0   ? weights0
                 : matrix == 1 ? weights1
                               : weights2) +
                (panel.exists ? (u64)index * n_units * UNIT_WORDS : 0);
  panel.bias = matrix == 0 ? bias0 : matrix == 1 ? bias1 : bias2;
  panel.out = matrix == 0 ? out0 : matrix == 1 ? out1 : out2;
  panel.epilogue = epilogue == SWIGLU ? (pass ? GATE : STORE) : epilogue;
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
