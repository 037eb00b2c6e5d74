// DeltaNet's recurrence without shuffles. A thread holds a quarter of the keys of one column, and the four
// threads of a column meet in shared memory, with one barrier a token.

// Shared: a Chunk, and 2 THREADS floats.
KERNEL(delta_net, THREADS) {
  LOCAL Chunk* chunk = SHARED(Chunk);
  LOCAL float* exchange = (LOCAL float*)(chunk + 1);
  const int column = THREAD % 32, first_key = THREAD / 32 * THREAD_CELLS;
  Work work = find_work(args);
  float cells[THREAD_CELLS];
  load_state(args, &work, cells);

  for (int first = 0; first < work.n_tokens; first += CHUNK) {
    const int n = min(CHUNK, work.n_tokens - first);
    Inputs inputs;
    read_inputs(args, &work, first, &inputs);
    convolve(args, &work, &inputs, n, chunk);
    BARRIER();
    if (THREAD < 2 * n) {
      LOCAL const float* x = chunk->mixed[THREAD / 2] + THREAD % 2 * PADDED_SIZE;
      float squares = 0.0f;
      for (int i = 0; i < HEAD_SIZE; ++i) squares = fma(x[i], x[i], squares);
      chunk->scalars[THREAD / 2][2 + THREAD % 2] = length_factor(args, squares, THREAD % 2);
    }
    for (int token = 0; token < n; ++token) {
      if (first + token == work.span.n_commit) store_state(args, &work, cells);
      LOCAL const float* q = chunk->mixed[token] + first_key;
      LOCAL const float* k = q + PADDED_SIZE;
      // Tokens take the two halves in turn, so one can be written while the other is still read.
      LOCAL float* reads = exchange + token % 2 * THREADS + column;
      float read = 0.0f, mix = 0.0f;
      UNROLL for (int i = 0; i < THREAD_CELLS; ++i) read = fma(cells[i], k[i], read);
      reads[THREAD - column] = read;
      BARRIER();
      const float decay = chunk->scalars[token][0], k_factor = chunk->scalars[token][3];
      read = (reads[0] + reads[32]) + (reads[64] + reads[96]);
      const float delta = fma(-decay * k_factor, read, chunk->mixed[token][2 * PADDED_SIZE + column]) *
                          (chunk->scalars[token][1] * k_factor);
      UNROLL for (int i = 0; i < THREAD_CELLS; ++i) {
        cells[i] = fma(k[i], delta, cells[i] * decay);
        mix = fma(cells[i], q[i], mix);
      }
      chunk->outputs[token][THREAD / 32][column] = mix;
    }
    BARRIER();
    for (int i = 0; i < 2; ++i) {
      const int row = output_row(&work, first + OUTPUT_TOKEN(i));
      exchange[i * THREADS + THREAD] = store_output(args, chunk, OUTPUT_TOKEN(i), 4, row, read_z(args, row));
    }
    BARRIER();
    if (THREAD < n) {
      float squares = 0.0f;
      for (int i = 0; i < 32; ++i) squares += exchange[32 * THREAD + i];
      store_squares(args, new_row(&work, first + THREAD), squares);
    }
  }
  if (work.n_tokens && work.n_tokens == work.span.n_commit) store_state(args, &work, cells);
  if (THREAD == 0) chunk->n_readers = work.n_tokens ? count_reader(args) : 0;
  BARRIER();
  advance_history(args, &work, chunk->n_readers == N_READERS - 1);
}
