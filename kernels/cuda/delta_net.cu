// DeltaNet's recurrence on shuffles. Eight lanes share two columns, each with every eighth quad of keys, so a
// token needs no barrier. The next chunk's inputs load while this one runs.

#define KEY_QUADS (PADDED_SIZE / 32)  // for each thread and column

DEVICE float dot_quads(const float* cells, const float4* x) {
  float sums[4] = {};
  UNROLL for (int i = 0; i < KEY_QUADS; ++i) {
    sums[0] = fma(cells[4 * i], x[i].x, sums[0]), sums[1] = fma(cells[4 * i + 1], x[i].y, sums[1]);
    sums[2] = fma(cells[4 * i + 2], x[i].z, sums[2]), sums[3] = fma(cells[4 * i + 3], x[i].w, sums[3]);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

DEVICE float sum_of_eight_lanes(float x) {
  UNROLL for (int stride = 1; stride < 8; stride *= 2) x += __shfl_xor_sync(~0u, x, stride);
  return x;
}

DEVICE void read_own_quads(const float* head, float4* out) {
  UNROLL for (int i = 0; i < KEY_QUADS; ++i) out[i] = ((const float4*)head)[8 * i + THREAD % 8];
}

// Eight lanes take the q of one token, and the next eight its k.
DEVICE void measure_lengths(const Arguments& args, Chunk* chunk) {
  const int token = THREAD / 16, is_key = THREAD / 8 % 2;
  float4 x[KEY_QUADS];
  read_own_quads(chunk->mixed[token] + is_key * PADDED_SIZE, x);
  const float squares = sum_of_eight_lanes(dot_quads(&x[0].x, x));
  if (THREAD % 8 == 0) chunk->scalars[token][2 + is_key] = length_factor(args, squares, is_key);
}

DEVICE void take_token(Chunk* chunk, int token, float* cells) {
  const float4 scalars = *(const float4*)chunk->scalars[token];
  const float decay = scalars.x, strength = scalars.y, k_factor = scalars.w;
  const float2 v = ((const float2*)(chunk->mixed[token] + 2 * PADDED_SIZE))[THREAD / 8];
  float4 q[KEY_QUADS], k[KEY_QUADS];
  read_own_quads(chunk->mixed[token], q);
  read_own_quads(chunk->mixed[token] + PADDED_SIZE, k);
  float mixes[2];
  UNROLL for (int column = 0; column < 2; ++column) {
    float* own = cells + column * 4 * KEY_QUADS;
    const float delta =
        fma(-decay * k_factor, sum_of_eight_lanes(dot_quads(own, k)), column ? v.y : v.x) * (strength * k_factor);
    UNROLL for (int i = 0; i < KEY_QUADS; ++i) {
      const float key[4] = {k[i].x, k[i].y, k[i].z, k[i].w};
      UNROLL for (int j = 0; j < 4; ++j) own[4 * i + j] = fma(key[j], delta, own[4 * i + j] * decay);
    }
    mixes[column] = dot_quads(own, q);
  }
  ((float2*)chunk->outputs[token][THREAD % 8])[THREAD / 8] = {mixes[0], mixes[1]};
}

// Shared: a Chunk.
EAGER_KERNEL(delta_net, THREADS, 2) {
  Chunk* chunk = SHARED(Chunk);
  Work work = find_work(args);
  float cells[THREAD_CELLS];
  load_state(args, &work, cells);
  await_inputs();
  release_next_kernel();
  if (!work.n_tokens) return;

  Inputs inputs;
  read_inputs(args, &work, 0, &inputs);
  NO_UNROLL for (int first = 0; first < work.n_tokens; first += CHUNK) {
    const int n = min(CHUNK, work.n_tokens - first);
    const bool is_last = first + n == work.n_tokens;
    convolve(args, &work, &inputs, n, chunk);
    if (!is_last) read_inputs(args, &work, first + CHUNK, &inputs);
    float z[2];
    UNROLL for (int i = 0; i < 2; ++i) z[i] = read_z(args, output_row(&work, first + OUTPUT_TOKEN(i)));
    BARRIER();
    measure_lengths(args, chunk);
    if (is_last && THREAD == THREADS - 1) chunk->n_readers = count_reader(args);
    BARRIER();
    NO_UNROLL for (int token = 0; token < n; ++token) {
      if (first + token == work.span.n_commit) store_state(args, &work, cells);
      take_token(chunk, token, cells);
    }
    BARRIER();
    UNROLL for (int i = 0; i < 2; ++i) {
      const int row = output_row(&work, first + OUTPUT_TOKEN(i));
      const float squares = subgroup_sum(store_output(args, chunk, OUTPUT_TOKEN(i), 8, row, z[i]));
      if (LEADS_SUBGROUP) store_squares(args, row, squares);
    }
  }
  if (work.n_tokens == work.span.n_commit) store_state(args, &work, cells);
  advance_history(args, &work, chunk->n_readers == N_READERS - 1);
}
