// Gated DeltaNet in one launch: all but the recurrence itself, which each kind of device has its own of.
//
// A span's tokens are its logged rows, then its new ones. The first n_commit reach the stored state;
// the others become the log, so a rejected draft is undone by not replaying it. A group takes a strip of
// 32 columns of one value head of one span, with its state in registers, and the tokens CHUNK at a time.
//
// `history` is [slot][WINDOW committed, then the log] of records. A record is one token before
// convolution: its channels (query heads, key heads, value heads), then the two gates once for each
// strip. `state` is [slot][value head][strip][quad][thread][4], with heads padded by zeros.

#define THREADS 128
#define CHUNK 8
#define WINDOW (CONV_SIZE - 1)
#define PADDED_SIZE (32 * STRIPS)
#define THREAD_CELLS (PADDED_SIZE / 4)
#define N_CHANNELS ((2 * args.n_key_heads + args.heads.n_heads) * HEAD_SIZE)
#define VALUE_HEAD (GROUP_X / STRIPS)
#define KEY_HEAD (VALUE_HEAD % args.n_key_heads)
#define FIRST_COLUMN (GROUP_X % STRIPS * 32)

// A group's channels are q, k and its strip of v. They are dealt to the threads in turn.
#define GROUP_CHANNELS (2 * PADDED_SIZE + 32)
#define THREAD_CHANNELS ((GROUP_CHANNELS + THREADS - 1) / THREADS)

// A chunk in shared memory. The padding of 4 spreads the rows over the banks.
typedef struct {
  float mixed[CHUNK][GROUP_CHANNELS + 4];  // after convolution
  float scalars[CHUNK][4];                 // decay, write strength, and the factors that give q and k their lengths
  float outputs[CHUNK][8][32 + 4];         // the terms of each column's output, before q's factor
  int n_readers;                           // that were done with the history before this group
} Chunk;

// What a thread reads for one chunk. Thread 2 token + which reads a gate.
typedef struct {
  float channels[THREAD_CHANNELS][WINDOW + CHUNK];
  float gate;
} Inputs;

// Where the group is in its span. One without a span has no tokens.
typedef struct {
  Span span;
  int n_tokens;
  bool is_fresh;
  int channels[THREAD_CHANNELS];  // negative for padding
  float taps[THREAD_CHANNELS][CONV_SIZE];
} Work;

DEVICE Work find_work(const Arguments args) {
  Work work;
  work.span = args.spans[GROUP_Y];
  work.n_tokens = GROUP_Y < *args.n_spans ? work.span.n_logged + work.span.n_rows : 0;
  work.is_fresh = !work.n_tokens || args.positions[work.span.first_row] == 0;
  UNROLL for (int own = 0; own < THREAD_CHANNELS; ++own) {
    const int i = own * THREADS + THREAD, kind = min(i / PADDED_SIZE, 2);
    const int column = i - kind * PADDED_SIZE + (kind == 2 ? FIRST_COLUMN : 0);
    const int head = kind * args.n_key_heads + (kind == 2 ? VALUE_HEAD : KEY_HEAD);
    const int channel = work.channels[own] = i < GROUP_CHANNELS && column < HEAD_SIZE ? head * HEAD_SIZE + column : -1;
    UNROLL for (int tap = 0; tap < CONV_SIZE; ++tap) {
      work.taps[own][tap] = args.conv[tap * N_CHANNELS + max(channel, 0)];
    }
  }
  return work;
}

DEVICE GLOBAL float* state_quad(const Arguments args, const Work* work, int quad) {
  const u64 strip = (u64)work->span.slot * args.heads.n_heads * STRIPS + GROUP_X;
  return args.state + 4 * ((strip * (THREAD_CELLS / 4) + quad) * THREADS + THREAD);
}

DEVICE void load_state(const Arguments args, const Work* work, float* cells) {
  UNROLL for (int i = 0; i < THREAD_CELLS; ++i) cells[i] = 0.0f;
  if (work->is_fresh) return;
  UNROLL for (int i = 0; i < THREAD_CELLS; i += 4) load_floats(state_quad(args, work, i / 4), cells + i);
}

DEVICE void store_state(const Arguments args, const Work* work, const float* cells) {
  UNROLL for (int i = 0; i < THREAD_CELLS; i += 4) {
    const float4 quad = {cells[i], cells[i + 1], cells[i + 2], cells[i + 3]};
    *(GLOBAL float4*)state_quad(args, work, i / 4) = quad;
  }
}

// Records are counted from the start of the window, so token i is record WINDOW + i.
DEVICE GLOBAL float* history_record(const Arguments args, const Work* work, int record) {
  return args.history +
         (u64)(work->span.slot * (WINDOW + args.max_logged) + record) * (N_CHANNELS + 2 * STRIPS * args.heads.n_heads);
}

DEVICE GLOBAL float* logged_gate(const Arguments args, const Work* work, int token) {
  return history_record(args, work, WINDOW + token) + N_CHANNELS + 2 * GROUP_X + THREAD % 2;
}

// Negative for a token in the log or the window.
DEVICE int new_row(const Work* work, int token) {
  return token < work->span.n_logged ? -1 : work->span.first_row + token - work->span.n_logged;
}

// For the tokens from `first` on, with the window before them.
DEVICE void read_inputs(const Arguments args, const Work* work, int first, Inputs* inputs) {
  UNROLL for (int i = 0; i < WINDOW + CHUNK; ++i) {
    const int token = first - WINDOW + i, row = new_row(work, token);
    const bool exists = token < work->n_tokens && (row >= 0 || !work->is_fresh);
    GLOBAL const float* record = row < 0 ? history_record(args, work, first + i) : args.qkv + (u64)row * N_CHANNELS;
    UNROLL for (int own = 0; own < THREAD_CHANNELS; ++own) {
      inputs->channels[own][i] = exists && work->channels[own] >= 0 ? record[work->channels[own]] : 0.0f;
    }
  }
  const int token = first + THREAD / 2, row = new_row(work, token);
  inputs->gate = 0.0f;
  if (THREAD < 2 * CHUNK && token < work->n_tokens) {
    GLOBAL const float* gates = THREAD % 2 ? args.beta : args.alpha;
    inputs->gate = row < 0 ? *logged_gate(args, work, token) : gates[row * args.heads.n_heads + VALUE_HEAD];
  }
}

// Fills `mixed`, and the first two scalars.
DEVICE void convolve(const Arguments args, const Work* work, const Inputs* inputs, int n_tokens, LOCAL Chunk* chunk) {
  UNROLL for (int token = 0; token < CHUNK; ++token) {
    if (token >= n_tokens) break;
    UNROLL for (int own = 0; own < THREAD_CHANNELS; ++own) {
      float x = 0.0f;
      UNROLL for (int tap = 0; tap < CONV_SIZE; ++tap) {
        x = fma(work->taps[own][tap], inputs->channels[own][token + tap], x);
      }
      if (own * THREADS + THREAD < GROUP_CHANNELS) chunk->mixed[token][own * THREADS + THREAD] = quick_silu(x);
    }
  }
  if (THREAD < 2 * CHUNK) {
    const float time_step = inputs->gate + args.dt_bias[VALUE_HEAD];
    const float softplus = time_step > 20.0f ? time_step : log1p(exponential(time_step));
    chunk->scalars[THREAD / 2][THREAD % 2] =
        THREAD % 2 ? sigmoid(inputs->gate) : exponential(args.a[VALUE_HEAD] * softplus);
  }
}

// From the sum of the squares of q, or of k.
DEVICE float length_factor(const Arguments args, float squares, bool is_key) {
  return 1.0f / sqrt((squares + args.heads.eps) * (is_key ? 1.0f : (float)HEAD_SIZE));
}

// A thread finishes column THREAD % 32 of two of a chunk's tokens, from `n_terms` terms each.
#define OUTPUT_TOKEN(i) (THREAD / 32 + 4 * (i))

// The row of that token if it has an output, or else a negative one.
DEVICE int output_row(const Work* work, int token) { return token < work->n_tokens ? new_row(work, token) : -1; }

DEVICE u64 output_index(const Arguments args, int row) {
  return ((u64)row * args.heads.n_heads + VALUE_HEAD) * HEAD_SIZE + FIRST_COLUMN + THREAD % 32;
}

DEVICE bool has_output(int row) { return row >= 0 && FIRST_COLUMN + THREAD % 32 < HEAD_SIZE; }

DEVICE float read_z(const Arguments args, int row) { return has_output(row) ? args.z[output_index(args, row)] : 0.0f; }

// Returns the square that counts toward the head's norm.
DEVICE float store_output(const Arguments args, LOCAL const Chunk* chunk, int token, int n_terms, int row, float z) {
  if (!has_output(row)) return 0.0f;
  float y = 0.0f;
  UNROLL for (int term = 0; term < n_terms; ++term) y += chunk->outputs[token][term][THREAD % 32];
  y *= chunk->scalars[token][2];
  args.out[output_index(args, row)] = y * args.norm[FIRST_COLUMN + THREAD % 32] * quick_silu(z);
  return y * y;
}

DEVICE void store_squares(const Arguments args, int row, float sum) {
  if (row >= 0) args.heads.squares[row * args.heads.n_heads * STRIPS + GROUP_X] = sum;
}

// Several groups read a key head's history, so the last of them to be done with it moves it up. One thread
// calls this after a barrier that follows the group's last convolution, by when those loads have all returned.
#define N_READERS (args.heads.n_heads / args.n_key_heads * STRIPS)

DEVICE int count_reader(const Arguments args) {
  GLOBAL int* counter = args.counters + GROUP_Y * args.n_key_heads + KEY_HEAD;
  const int n_before = INCREMENT(counter);
  if (n_before == N_READERS - 1) *counter = 0;
  return n_before;
}

// Drops the committed tokens from the front of the history.
DEVICE void advance_history(const Arguments args, Work* work, bool is_last_reader) {
  UNROLL for (int own = 0; own < THREAD_CHANNELS; ++own) {
    if (own * THREADS + THREAD < 2 * PADDED_SIZE && !is_last_reader) work->channels[own] = -1;
  }
  const int n_commit = work->span.n_commit, n_left = work->n_tokens - n_commit;
  for (int first = 0; first < (work->n_tokens ? max(n_left, 1) : 0); first += CHUNK) {
    Inputs inputs;
    read_inputs(args, work, n_commit + first, &inputs);
    BARRIER();
    // The records that the next step reads as its window are left to it.
    const int n_records = n_left - first > CHUNK ? CHUNK : WINDOW + n_left - first;
    UNROLL for (int i = 0; i < (WINDOW + CHUNK) * THREAD_CHANNELS; ++i) {
      const int record = i / THREAD_CHANNELS, own = i % THREAD_CHANNELS;
      if (record < n_records && work->channels[own] >= 0)
        history_record(args, work, first + record)[work->channels[own]] = inputs.channels[own][record];
    }
    if (THREAD < 2 * min(CHUNK, n_left - first)) *logged_gate(args, work, first + THREAD / 2) = inputs.gate;
  }
}

// Finishes the norm in place, where no `prepare` follows to do it. A group takes THREADS columns of one row.
KERNEL(scale_heads, THREADS) {
  const int row = GROUP_Y, column = GROUP_X * THREADS + THREAD, n_columns = args.heads.n_heads * HEAD_SIZE;
  if (row < *args.n_rows && column < n_columns)
    args.out[(u64)row * n_columns + column] *= head_factor(args.heads, row, column);
}
