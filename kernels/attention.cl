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
    UNROLL for (int i = 0; i < 8 * QUERIES; ++i) {
      scores[i / 8] = fma(k[i % 8], staged[i / 8 * PADDED_SIZE + column + i % 8], scores[i / 8]);
    }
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

DEVICE void publish_value(Target target, int column, float value) {
  if (target.is_wanted)
    target.part[4 + column] = merge_value(target.merge, target.is_first ? 0.0f : target.part[4 + column], value);
}

// Shared: QUERIES * (PADDED_SIZE + SCORE_STRIDE + 3 floats, and a Query).
KERNEL(attention, THREADS) {
  LOCAL float* staged = SHARED(float);
  LOCAL float* scores = staged + QUERIES * PADDED_SIZE;
  LOCAL float* state = scores + QUERIES * SCORE_STRIDE;
  LOCAL Query* tile = (LOCAL Query*)(state + 3 * QUERIES);
  const int window = args.window, end_row = END_ROW;

  for (int row = FIRST_QUERY / N_SHARING; row < end_row;) {
    const Run run = find_run(args, row, end_row);
    row = run.end_row;
    BARRIER();
    if (THREAD < QUERIES) tile[THREAD] = find_query(args, run, THREAD);
    BARRIER();
    for (int i = THREAD; i < QUERIES * PADDED_SIZE; i += THREADS) {
      const Query query = tile[i / PADDED_SIZE];
      staged[i] = query.last >= 0 && i % PADDED_SIZE < HEAD_SIZE
                      ? args.queries[(u64)query.index * HEAD_SIZE + i % PADDED_SIZE]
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
        if (THREAD < n_positions) score_key(key_of(args.cache, run.slot, start + THREAD, GROUP_Y), staged, own);
        UNROLL for (int q = 0; q < QUERIES; ++q) {
          scores[q * SCORE_STRIDE + THREAD] = sees(tile[q], start + THREAD) ? own[q] : -INFINITE;
        }
        update_softmax(scores, state, n_positions);
        UNROLL for (int i = 0; i < QUERIES * 2 * THREAD_PAIRS; ++i) {
          sums[i % QUERIES][i / QUERIES] *= state[i % QUERIES * 3 + 2];
        }
        // Cells before the window may hold anything.
        for (int i = max(0, run.first_position - start); i < n_positions; ++i) {
          add_value(key_of(args.cache, run.slot, start + i, GROUP_Y) + HEAD_WORDS(KEY_BITS), scores + i, sums);
        }
      }
      BARRIER();
      UNROLL for (int q = 0; q < QUERIES; ++q) {
        const Target target = find_target(args, tile[q], split, 0, state[3 * q], state[3 * q + 1]);
        UNROLL for (int i = 0; i < 2 * THREAD_PAIRS; ++i) {
          const int column = 2 * (i / 2 * THREADS + THREAD) + i % 2;
          if (column < PADDED_SIZE) publish_value(target, column, sums[q][i]);
        }
      }
      BARRIER();
      if (THREAD < QUERIES)
        publish_softmax(find_target(args, tile[THREAD], split, 0, state[3 * THREAD], state[3 * THREAD + 1]));
      BARRIER();
    }
  }
}

// One column of a softmax in progress.
typedef struct {
  float peak, total, value;
} Column;

DEVICE Column merge_column(Column old, Column own) {
  const Merge merge = merge_softmax(old.peak, old.total, own.peak, own.total);
  const Column merged = {merge.peak, merge.total, merge_value(merge, old.value, own.value)};
  return merged;
}

DEVICE Column merge_parts(Parts parts, int column) {
  Column merged = {NO_PEAK, 0.0f, 0.0f};
  GLOBAL const float* part = parts.first;
  for (int i = 0; i < parts.count; ++i, part += PART_FLOATS) {
    const Column own = {part[0], part[1], part[4 + column]};
    merged = merge_column(merged, own);
  }
  return merged;
}

// Merges the parts, divides, rotates back and gates. A group takes one query. Shared: HEAD_SIZE floats.
KERNEL(attention_finish, THREADS) {
  const int row = args.first_row + GROUP_Y, n = row < *args.n_rows ? HEAD_SIZE : 0;
  const Query query = query_at(args, row, GROUP_X, n > 0);
  LOCAL float* values = SHARED(float);
  for (int column = THREAD; column < n; column += THREADS) {
    Column merged = merge_parts(main_parts(args, query, 0), column);
    if (args.n_recent_parts) merged = merge_column(merged, merge_parts(recent_parts(args, query, row, 0), column));
    values[column] = merged.value / merged.total;
  }
  hadamard(values, n, ROTATION_SIZE(VALUE_BITS), THREADS);
  for (int column = THREAD; column < n; column += THREADS) store_gated(args, query, column, values[column]);
}
