// Norm, order, signs, Hadamard and quantization, for any device and any size of row or block.

// Thread i takes the words i, i + THREADS and so on.
DEVICE void quantize_chunk(Activations out, int row, int first, int n, LOCAL const float* values, LOCAL u32* peaks,
                           LOCAL int* sums) {
  const int group_words = max(out.group_size / 4, 1);
  float own[4];
  for (int word = THREAD; word < n / 4; word += THREADS) {
    UNROLL for (int i = 0; i < 4; ++i) own[i] = values[4 * word + i];
    peaks[word] = peak_of_four(own);
  }
  BARRIER();
  for (int word = THREAD; word < n / 4; word += THREADS) {
    u32 peak = 0;
    for (int i = 0; i < group_words; ++i) peak = max(peak, peaks[(word & -group_words) + i]);
    UNROLL for (int i = 0; i < 4; ++i) own[i] = values[4 * word + i];
    const u32 codes = quantize_four(own, as_float(peak));
    *code_word(out, row, first + 4 * word) = codes;
    sums[word] = sum_of_codes(codes);
  }
  BARRIER();
  for (int word = THREAD * group_words; word < n / 4; word += THREADS * group_words) {
    u32 peak = 0;
    int sum = 0;
    for (int i = word; i < word + group_words; ++i) peak = max(peak, peaks[i]), sum += sums[i];
    store_terms(out, row, first + 4 * word, as_float(peak) / 127.0f, sum);
  }
}

// A group takes `chunk` columns of one row, and those past `n_row_groups` the gate products.
// Shared: chunk floats, chunk / 2 words and THREADS + 16 floats, or what the gates take.
KERNEL(prepare, THREADS) {
#ifdef GATE_OUTPUTS
  multiply_gates(args, GROUP_X - args.n_row_groups, SHARED(float));
  BARRIER();
#endif
  const int chunk = args.chunk, n_chunks = ceil_div(args.n_columns, chunk), first = GROUP_X % n_chunks * chunk;
  const bool is_live = GROUP_X < args.n_row_groups && GROUP_X / n_chunks < *args.n_rows;
  const int row = is_live ? GROUP_X / n_chunks : 0, n = is_live ? min(chunk, args.n_columns - first) : 0;
  LOCAL float* values = SHARED(float);
  GLOBAL const float* x = args.x + (u64)row * args.n_columns;
  const float factor =
      rms_factor(x, args.norm && n ? args.n_columns : 0, args.eps, THREADS, values + chunk + chunk / 2);
  for (int i = THREAD; i < n; i += THREADS) {
    const int source = args.order ? args.order[first + i] : first + i;
    float value = args.norm ? x[source] * factor * args.norm[source] : x[source];
#ifdef HEAD_SIZE
    value *= head_factor(args.heads, row, source);
#endif
    values[i] = args.signs ? value * args.signs[first + i] : value;
  }
  hadamard(values, n, args.block_size, THREADS);
  const Activations out = args.out;
  for (int i = THREAD; i < (out.group_size ? 0 : n); i += THREADS)
    out.values[(u64)row * out.stride + out.column + first + i] = as_uint(values[i]);
  quantize_chunk(out, row, first, out.group_size ? n : 0, values, SHARED(u32) + chunk, SHARED(int) + chunk + chunk / 4);
}
