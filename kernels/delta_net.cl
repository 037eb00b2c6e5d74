// Gated DeltaNet. A span's tokens are its logged rows, then its new ones. The first n_commit reach the
// stored state; the others become the log, so a rejected draft is undone by not replaying it.
//
// A record is one token: its channels (query heads, key heads, value heads), then two gates for each
// value head. `history` is [slot][conv_size - 1 committed, then the log] of records before convolution.
// `mixed` has records after it, with decay and write strength for gates: [span][max_logged], then the
// batch's rows. `state` is [slot][value head][key][column].

#define THREADS ((HEAD_SIZE + 31) / 32 * 32)

typedef struct {
  int slot, first_row, n_rows, n_logged, n_commit;
} Span;

#define DELTA_PARAMETERS                                                                                     \
  GLOBAL const int *n_spans, GLOBAL const Span *spans, GLOBAL const int *positions, GLOBAL const float *qkv, \
      GLOBAL const float *alpha, GLOBAL const float *beta, GLOBAL float *history, GLOBAL float *mixed,       \
      int n_key_heads, int n_value_heads, int conv_size, int max_logged, int n_slots, float eps
#define DELTA_ARGUMENTS                                                                                           \
  n_spans, spans, positions, qkv, alpha, beta, history, mixed, n_key_heads, n_value_heads, conv_size, max_logged, \
      n_slots, eps
#define N_CHANNELS ((2 * n_key_heads + n_value_heads) * HEAD_SIZE)
#define RECORD_FLOATS (N_CHANNELS + 2 * n_value_heads)

DEVICE GLOBAL float* history_record(Span span, int index, DELTA_PARAMETERS) {
  return history + ((u64)span.slot * (conv_size - 1 + max_logged) + index) * RECORD_FLOATS;
}

// A field of a span's record `index`, counted from the start of its convolution window.
DEVICE float read_input(Span span, int index, int field, DELTA_PARAMETERS) {
  const int row = span.first_row + index - (conv_size - 1 + span.n_logged), gate = field - N_CHANNELS;
  if (row < span.first_row)
    return positions[span.first_row] ? history_record(span, index, DELTA_ARGUMENTS)[field] : 0.0f;
  return gate < 0 ? qkv[(u64)row * N_CHANNELS + field] : (gate % 2 ? beta : alpha)[row * n_value_heads + gate / 2];
}

// A group takes one head of one record of `mixed`, and a thread one channel. Shared: THREADS + 16 floats.
KERNEL(THREADS)
delta_convolve(DELTA_PARAMETERS, GLOBAL const float* conv, GLOBAL const float* a,
               GLOBAL const float* dt_bias SHARED_PARAMETER) {
  const int head = GROUP_X, row = GROUP_Y - n_slots * max_logged;
  int index = row < 0 ? GROUP_Y / max_logged : 0;
  while (row >= 0 && index < *n_spans && row >= spans[index].first_row + spans[index].n_rows) ++index;
  const Span span = spans[min(index, n_slots - 1)];
  const int token = row < 0 ? GROUP_Y % max_logged : span.n_logged + row - span.first_row;
  const bool is_live = index < *n_spans && (row >= 0 || token < span.n_logged) && THREAD < HEAD_SIZE;

  const int channel = head * HEAD_SIZE + THREAD, value_head = head - 2 * n_key_heads;
  float x = 0.0f;
  for (int tap = 0; tap < (is_live ? conv_size : 0); ++tap) {
    x = fma(conv[tap * N_CHANNELS + channel], read_input(span, token + tap, channel, DELTA_ARGUMENTS), x);
  }
  x = silu(x);
  const float length = sqrt(group_sum(x * x, THREADS, SHARED(float)) + eps);
  if (value_head < 0) x /= head < n_key_heads ? length * sqrt((float)HEAD_SIZE) : length;
  GLOBAL float* record = mixed + (u64)GROUP_Y * RECORD_FLOATS;
  if (is_live) record[channel] = x;
  for (int which = 0; which < (is_live && THREAD == 0 && value_head >= 0 ? 2 : 0); ++which) {
    const int field = N_CHANNELS + 2 * value_head + which;
    const float gate = read_input(span, token + conv_size - 1, field, DELTA_ARGUMENTS),
                time_step = gate + dt_bias[value_head];
    const float softplus = time_step > 20.0f ? time_step : log1p(exponential(time_step));
    record[field] = which ? sigmoid(gate) : exponential(a[value_head] * softplus);
  }
}

// Drops the committed tokens from the front of the history. A thread takes whole fields.
DEVICE void advance_history(Span span, int first_field, int n_threads, DELTA_PARAMETERS) {
  for (int field = first_field; field < RECORD_FLOATS; field += n_threads) {
    for (int i = 0; i < conv_size - 1 + span.n_logged + span.n_rows - span.n_commit; ++i) {
      history_record(span, i, DELTA_ARGUMENTS)[field] = read_input(span, span.n_commit + i, field, DELTA_ARGUMENTS);
    }
  }
}

// A group takes one value head of one span, and a thread one column of its state, in registers. The
// groups past the value heads advance the history. Shared: 2 HEAD_SIZE + THREADS + 16 floats.
KERNEL(THREADS)
delta_recur(DELTA_PARAMETERS, GLOBAL float* state, GLOBAL const float* z, GLOBAL const float* norm, GLOBAL float* out,
            int n_history_groups SHARED_PARAMETER) {
  const Span span = spans[GROUP_Y];
  const int head = min(GROUP_X, n_value_heads - 1), column = min(THREAD, HEAD_SIZE - 1);
  const int n_tokens = GROUP_Y < *n_spans && GROUP_X < n_value_heads ? span.n_logged + span.n_rows : 0;
  if (GROUP_Y < *n_spans && GROUP_X >= n_value_heads) {
    advance_history(span, (GROUP_X - n_value_heads) * THREADS + THREAD, n_history_groups * THREADS, DELTA_ARGUMENTS);
  }
  LOCAL float* q = SHARED(float);
  LOCAL float* k = q + HEAD_SIZE;
  const bool is_live = THREAD < HEAD_SIZE && n_tokens > 0, is_fresh = positions[span.first_row] == 0;
  state += ((u64)span.slot * n_value_heads + head) * HEAD_SIZE * HEAD_SIZE + column;
  float cells[HEAD_SIZE];
  UNROLL for (int key = 0; key < HEAD_SIZE; ++key) cells[key] = is_fresh || !is_live ? 0.0f : state[key * HEAD_SIZE];

  for (int token = 0;; ++token) {
    if (token == span.n_commit && is_live) {
      UNROLL for (int key = 0; key < HEAD_SIZE; ++key) state[key * HEAD_SIZE] = cells[key];
    }
    if (token == n_tokens) break;
    const int row = span.first_row + token - span.n_logged;
    GLOBAL const float* record =
        mixed +
        (u64)(token < span.n_logged ? GROUP_Y * max_logged + token : n_slots * max_logged + row) * RECORD_FLOATS;
    if (is_live) {
      q[column] = record[head % n_key_heads * HEAD_SIZE + column];
      k[column] = record[(n_key_heads + head % n_key_heads) * HEAD_SIZE + column];
    }
    const float v = record[(2 * n_key_heads + head) * HEAD_SIZE + column];
    const float decay = record[N_CHANNELS + 2 * head], strength = record[N_CHANNELS + 2 * head + 1];
    BARRIER();
    // Four chains each, by key modulo 4, hide the latency of the additions.
    float read[4] = {0.0f, 0.0f, 0.0f, 0.0f}, mixes[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    UNROLL for (int key = 0; key < HEAD_SIZE; ++key) read[key % 4] = fma(cells[key], k[key], read[key % 4]);
    const float delta = (v - decay * ((read[0] + read[1]) + (read[2] + read[3]))) * strength;
    // Without this barrier the compiler keeps all of k in registers, and spills the state.
    BARRIER();
    UNROLL for (int key = 0; key < HEAD_SIZE; ++key) {
      cells[key] = fma(k[key], delta, cells[key] * decay);
      mixes[key % 4] = fma(cells[key], q[key], mixes[key % 4]);
    }
    const float y = is_live ? (mixes[0] + mixes[1]) + (mixes[2] + mixes[3]) : 0.0f;
    const float factor = 1.0f / sqrt(group_sum(y * y, THREADS, k + HEAD_SIZE) / (float)HEAD_SIZE + eps);
    if (is_live && token >= span.n_logged) {
      const u64 at = ((u64)row * n_value_heads + head) * HEAD_SIZE + column;
      out[at] = y * factor * norm[column] * silu(z[at]);
    }
  }
}
