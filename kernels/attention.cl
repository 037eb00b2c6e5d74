// Attention without matrix instructions, for QUERIES queries and 128 positions at a time.
// For the scores a thread takes one position, and for the values pairs of columns.

#define THREADS 128
#define THREAD_PAIRS ((PADDED_SIZE / 2 + THREADS - 1) / THREADS)
#define SCORE_STRIDE (THREADS + 1)  // the odd stride puts each query's scan in its own bank

// Thread q turns query q's scores into weights, and updates its peak, total and decay in `state`.
DEVICE void update_softmax(LOCAL float* scores, LOCAL float* state, int n_positions) {
  BARRIER();
  if (THREAD < QUERIES) {
    float peak = state[3 * THREAD];
    for (int i = 0; i < n_positions; ++i) peak = fmax(peak, scores[THREAD * SCORE_STRIDE + i]);
    state[3 * THREAD + 2] = exponential(state[3 * THREAD] - peak);
    state[3 * THREAD] = peak;
  }
  BARRIER();
  for (int q = 0; q < QUERIES; ++q)
    scores[q * SCORE_STRIDE + THREAD] = exponential(scores[q * SCORE_STRIDE + THREAD] - state[3 * q]);
  BARRIER();
  if (THREAD < QUERIES) {
    float total = state[3 * THREAD + 1] * state[3 * THREAD + 2];
    for (int i = 0; i < n_positions; ++i) total += scores[THREAD * SCORE_STRIDE + i];
    state[3 * THREAD + 1] = total;
  }
}

DEVICE void score_key(GLOBAL const u32* key, LOCAL const float* staged, float* scores) {
  for (int column = 0; column < PADDED_SIZE; column += 8) {
    float k[8];
    read_eight(KEY_BITS, key, column, k);
    UNROLL for (int i = 0; i < 8 * QUERIES; ++i) scores[i / 8] =
        fma(k[i % 8], staged[i / 8 * PADDED_SIZE + column + i % 8], scores[i / 8]);
  }
}

DEVICE void add_value(GLOBAL const u32* value, LOCAL const float* weights, float sums[QUERIES][2 * THREAD_PAIRS]) {
  UNROLL for (int pair = 0; pair < THREAD_PAIRS; ++pair) {
    const int column = 2 * (pair * THREADS + THREAD);
    if (column >= PADDED_SIZE) continue;
    float v[2];
    read_two(VALUE_BITS, value, column, v);
    UNROLL for (int i = 0; i < 2 * QUERIES; ++i) {
      sums[i / 2][2 * pair + i % 2] = fma(weights[i / 2 * SCORE_STRIDE], v[i % 2], sums[i / 2][2 * pair + i % 2]);
    }
  }
}

// Shared: QUERIES * (PADDED_SIZE + SCORE_STRIDE + 3 floats, and a Query).
KERNEL(THREADS) attention(ATTENTION_PARAMETERS SHARED_PARAMETER) {
  LOCAL float* staged = SHARED(float);
  LOCAL float* scores = staged + QUERIES * PADDED_SIZE;
  LOCAL float* state = scores + QUERIES * SCORE_STRIDE;
  LOCAL Query* tile = (LOCAL Query*)(state + 3 * QUERIES);
  const int n_sharing = n_heads / n_kv_heads, first_query = GROUP_X * QUERIES;
  const int end_row = min(*n_rows, ceil_div(first_query + QUERIES, n_sharing));

  for (int row = first_query / n_sharing; row < end_row;) {
    const Run run = find_run(row, end_row, positions, lasts, slots, window, first_split, n_splits);
    row = run.end_row;
    BARRIER();
    if (THREAD < QUERIES)
      tile[THREAD] = find_query(first_query + THREAD, run, positions, lasts, n_heads, n_kv_heads, window);
    BARRIER();
    for (int i = THREAD; i < QUERIES * PADDED_SIZE; i += THREADS) {
      const Query query = tile[i / PADDED_SIZE];
      staged[i] = query.last >= 0 && i % PADDED_SIZE < HEAD_SIZE
                      ? queries[(u64)query.index * HEAD_SIZE + i % PADDED_SIZE]
                      : 0.0f;
    }

    for (int split = run.first_split; split < run.end_split; ++split) {
      float sums[QUERIES][2 * THREAD_PAIRS];
      UNROLL for (int i = 0; i < QUERIES * 2 * THREAD_PAIRS; ++i) sums[i % QUERIES][i / QUERIES] = 0.0f;
      if (THREAD < 3 * QUERIES) state[THREAD] = THREAD % 3 ? 0.0f : NO_PEAK;
      const int end = min(split_start(split + 1, window), run.last_position + 1);
      for (int start = split_start(split, window); start < end; start += THREADS) {
        const int n_positions = min(THREADS, end - start);
        float own[QUERIES];
        UNROLL for (int q = 0; q < QUERIES; ++q) own[q] = 0.0f;
        BARRIER();
        if (THREAD < n_positions) score_key(key_of(run.slot, start + THREAD, GROUP_Y, CACHE_ARGUMENTS), staged, own);
        UNROLL for (int q = 0; q < QUERIES; ++q) scores[q * SCORE_STRIDE + THREAD] =
            sees(tile[q], start + THREAD) ? own[q] : -INFINITE;
        update_softmax(scores, state, n_positions);
        UNROLL for (int i = 0; i < QUERIES * 2 * THREAD_PAIRS; ++i) sums[i % QUERIES][i / QUERIES] *=
            state[i % QUERIES * 3 + 2];
        // Cells before the window may hold anything.
        for (int i = max(0, first_position(positions[run.first_row], window) - start); i < n_positions; ++i) {
          add_value(key_of(run.slot, start + i, GROUP_Y, CACHE_ARGUMENTS) + HEAD_WORDS(KEY_BITS), scores + i, sums);
        }
      }
      BARRIER();
      UNROLL for (int q = 0; q < QUERIES; ++q) {
        const Target target = find_target(tile[q], split, state[3 * q], state[3 * q + 1], window, n_parts, parts);
        UNROLL for (int i = 0; i < 2 * THREAD_PAIRS; ++i) {
          const int column = 2 * (i / 2 * THREADS + THREAD) + i % 2;
          if (column < PADDED_SIZE) publish_value(target, column, sums[q][i]);
        }
      }
      BARRIER();
      if (THREAD < QUERIES)
        publish_softmax(
            find_target(tile[THREAD], split, state[3 * THREAD], state[3 * THREAD + 1], window, n_parts, parts));
      BARRIER();
    }
  }
}
