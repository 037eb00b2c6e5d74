// Norm, order, signs, Hadamard and quantization with one barrier, for blocks of 4 to 1,024.
//
// A group takes 1,024 columns of one row and a thread four, so a warp holds whole groups of int8.
// Factors that a whole row shares change no code, so they go into the scales alone.

#define WARPS (THREADS / 32)
#define AHEAD_WORDS (16 * 4 * THREADS)  // that one group prefetches

// Where dependent launch is missing, spare groups pull the start of the next matrix into L2.
DEVICE void prefetch_weights(const Arguments& args, int group) {
  UNROLL for (int i = 0; i < 4; ++i) prefetch_l2(args.ahead + group * AHEAD_WORDS + 16 * (i * THREADS + THREAD));
}

DEVICE void gather_four(const float* x, const int* sources, bool are_adjacent, float* out) {
  if (are_adjacent) return load_floats(x + sources[0], out);
  UNROLL for (int i = 0; i < 4; ++i) out[i] = x[sources[i]];
}

DEVICE float warp_squares(const float* x, int n_columns) {
  float sum = 0.0f;
  for (int first = 4 * THREAD; first < n_columns; first += 6 * 4 * THREADS) {
    float own[6][4] = {};  // so that the loads go out together
    UNROLL for (int i = 0; i < 6; ++i) {
      if (first + 4 * THREADS * i < n_columns) load_floats(x + first + 4 * THREADS * i, own[i]);
    }
    UNROLL for (int i = 0; i < 24; ++i) sum = fma(own[i / 4][i % 4], own[i / 4][i % 4], sum);
  }
  return subgroup_sum(sum);
}

// The levels of the transform that lie between warps, each of which has left its values in `exchange`.
DEVICE void mix_warps(const float4* exchange, int n_warps, float* x) {
  x[0] = x[1] = x[2] = x[3] = 0.0f;
  UNROLL for (int other = 0; other < WARPS; ++other) {
    if (other >= n_warps) break;
    const float4 part = exchange[32 * ((SUBGROUP & -n_warps) + other) + LANE];
    const float sign = __popc(other & SUBGROUP) % 2 ? -1.0f : 1.0f;
    x[0] = fma(part.x, sign, x[0]), x[1] = fma(part.y, sign, x[1]);
    x[2] = fma(part.z, sign, x[2]), x[3] = fma(part.w, sign, x[3]);
  }
}

DEVICE void store_quantized(Activations out, int row, int column, bool is_live, const float* x, float factor) {
  u32 peak = peak_of_four(x);
  UNROLL for (int stride = 1; stride < 32; stride *= 2) {
    if (4 * stride < out.group_size) peak = max(peak, __shfl_xor_sync(~0u, peak, stride));
  }
  const u32 codes = quantize_four(x, as_float(peak));
  int sum = sum_of_codes(codes);
  UNROLL for (int stride = 1; stride < 32; stride *= 2) {
    if (4 * stride < out.group_size) sum += __shfl_xor_sync(~0u, sum, stride);
  }
  if (!is_live) return;
  *code_word(out, row, column) = codes;
  if ((column & (out.group_size - 1)) == 0) store_terms(out, row, column, as_float(peak) * factor / 127.0f, sum);
}

// Groups come in this order: rows, gate products, prefetches. Shared: 4 THREADS + WARPS floats.
EAGER_KERNEL(prepare, THREADS, 2) {
  const int n_chunks = ceil_div(args.n_columns, 4 * THREADS), row = GROUP_X / n_chunks;
  if (GROUP_X >= args.n_row_groups || row >= *args.n_rows) {
    const int spare = GROUP_X - args.n_row_groups - args.n_gate_groups;
    if (spare >= 0) prefetch_weights(args, spare);
    await_inputs();
    release_next_kernel();
#ifdef GATE_OUTPUTS
    if (GROUP_X >= args.n_row_groups && spare < 0) multiply_gates(args, GROUP_X - args.n_row_groups, SHARED(float));
#endif
    return;
  }
  const int column = 4 * (GROUP_X % n_chunks * THREADS + THREAD);
  const bool is_live = column < args.n_columns;
  // A thread past the row's end is past the last block too. It reads the row's start, and stores nothing.
  int sources[4];
  float signs[4] = {1.0f, 1.0f, 1.0f, 1.0f}, norm[4] = {1.0f, 1.0f, 1.0f, 1.0f}, x[4];
  UNROLL for (int i = 0; i < 4; ++i) sources[i] = !is_live ? i : args.order ? args.order[column + i] : column + i;
  if (args.signs && is_live) load_floats(args.signs + column, signs);
  if (args.norm) gather_four(args.norm, sources, !args.order, norm);
  await_inputs();
  release_next_kernel();

  float4* exchange = SHARED(float4);
  float* squares = (float*)(exchange + THREADS);
  const float* input = args.x + (u64)row * args.n_columns;
  gather_four(input, sources, !args.order, x);
#ifdef HEAD_SIZE
  UNROLL for (int i = 0; i < 4; ++i) x[i] *= head_factor(args.heads, row, sources[i]);
#endif
  const float own_squares = args.norm ? warp_squares(input, args.n_columns) : 0.0f;
  UNROLL for (int i = 0; i < 4; ++i) x[i] *= norm[i] * signs[i];
  if (args.block_size) hadamard_of_four(x);
  UNROLL for (int stride = 1; stride < 32; stride *= 2) {
    if (4 * stride >= args.block_size) break;
    UNROLL for (int i = 0; i < 4; ++i) x[i] = butterfly(x[i], stride);
  }
  exchange[THREAD] = {x[0], x[1], x[2], x[3]};
  if (LEADS_SUBGROUP) squares[SUBGROUP] = own_squares;
  BARRIER();

  mix_warps(exchange, max(1, args.block_size / 128), x);
  float total = 0.0f, factor = args.block_size ? 1.0f / sqrt((float)args.block_size) : 1.0f;
  UNROLL for (int warp = 0; warp < WARPS; ++warp) total += squares[warp];
  if (args.norm) factor *= norm_factor(total, args.n_columns, args.eps);
  const Activations out = args.out;
  if (out.group_size) return store_quantized(out, row, column, is_live, x, factor);
  float4* target = (float4*)(out.values + (u64)row * out.stride + out.column + column);
  if (is_live) *target = {x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor};
}
