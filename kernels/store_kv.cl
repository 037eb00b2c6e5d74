// Norm and RoPE for queries and keys, and the write to the cache.

#define THREADS 128

// The one of 32 values that has the greatest magnitude, or NaN if there is one.
DEVICE float extreme_of_block(LOCAL const float* x) {
  float extreme = 0.0f;
  for (int i = 0; i < 32; ++i) extreme = fabs(x[i]) > fabs(extreme) || x[i] != x[i] ? x[i] : extreme;
  return extreme;
}

// The scale of ggml's Q8_0 or Q4_0.
DEVICE float block_scale(int bits, LOCAL const float* x) {
  const float extreme = extreme_of_block(x);
  return bits == 8 ? fabs(extreme) / 127.0f : extreme / -8.0f;
}

DEVICE u32 encode_element(int bits, float x, float scale) {
  if (bits == 32) return as_uint(x);
  if (bits == 16) return float_to_half(x);
  const float ratio = fabs(scale) > 1e-30f && is_finite(scale) ? x * (1.0f / scale) : 0.0f;
  return bits == 8 ? (u32)(int)round(ratio) & 255 : (u32)min(15, (int)(ratio + 8.5f));
}

typedef struct {
  u32 code;
  float level;
} Nearest;

DEVICE Nearest nearest_level(float ratio) {
  Nearest nearest = {0, level_of(0)};
  UNROLL for (int code = 1; code < 8; ++code) {
    const bool is_past = ratio > (level_of(code - 1) + level_of(code)) * 0.5f;
    nearest.code = is_past ? code : nearest.code;
    nearest.level = is_past ? level_of(code) : nearest.level;
  }
  return nearest;
}

// One try at 32 values: `inverse` takes them to their levels, and `scale` fits those back.
typedef struct {
  float inverse, scale, energy;
} Fit;

DEVICE Fit fit_levels(LOCAL const float* x, float inverse) {
  float sum = 0.0f, norm = 0.0f;
  UNROLL_8 for (int i = 0; i < 32; ++i) {
    const float level = nearest_level(x[i] * inverse).level;
    sum = fma(level, x[i], sum);
    norm = fma(level, level, norm);
  }
  const Fit fit = {inverse, sum / norm, sum * (sum / norm)};
  return fit;
}

// As backends/reference/q3_0.py defines it. A thread writes eight columns.
DEVICE void write_levels(LOCAL const float* x, GLOBAL u32* head) {
  for (int octet = THREAD; octet < PADDED_SIZE / 8; octet += THREADS) {
    LOCAL const float* block = x + octet / 4 * 32;
    const float extreme = extreme_of_block(block);
    const Fit first = fit_levels(block, -35.0f / extreme), second = fit_levels(block, -30.0f / extreme);
    const Fit best = second.energy > first.energy ? second : first;
    u32 lows = 0, highs = 0;
    UNROLL for (int i = 0; i < 8; ++i) {
      const u32 code = nearest_level(x[8 * octet + i] * best.inverse).code;
      lows |= (code & 3) << (i / 4 * 8 + i % 2 * 4 + (i & 2));
      highs |= code >> 2 << (i % 2 * 4 + (i / 2 ^ 2));
    }
    ((GLOBAL u16*)head)[octet] = (u16)lows;
    ((GLOBAL u8*)head)[HIGH_PLANE + octet] = (u8)highs;
    if (octet % 4 == 0) ((GLOBAL u16*)(head + PADDED_SIZE * 3 / 32))[octet / 4] = (u16)float_to_half(best.scale);
  }
}

// A thread writes whole words.
DEVICE void write_words(int bits, LOCAL const float* x, GLOBAL u32* head) {
  const int per_word = 32 / bits;
  for (int word = THREAD; word < PADDED_SIZE / per_word; word += THREADS) {
    const int column = word * per_word;
    const float scale = bits <= 8 ? block_scale(bits, x + column / 32 * 32) : 1.0f;
    u32 packed = 0;
    for (int i = 0; i < per_word; ++i) packed |= encode_element(bits, x[column + i], scale) << i * bits;
    head[word] = packed;
    if (bits <= 8 && column % 32 == 0)
      ((GLOBAL u16*)(head + PADDED_SIZE / per_word))[column / 32] = (u16)float_to_half(scale);
  }
}

DEVICE void write_head(int bits, LOCAL const float* x, GLOBAL u32* head) {
  if (bits == 3) {
    write_levels(x, head);
  } else {
    write_words(bits, x, head);
  }
}

// The recent ring is laid out as a cache with no slow tier, and 8 bits in place of fewer.
#define RECENT_BITS(bits) ((bits) < 8 ? 8 : (bits))
#define RECENT_WORDS(bits) ((HEAD_BYTES(RECENT_BITS(bits)) + 15) / 16 * 4)

DEVICE GLOBAL u32* recent_key_of(const Arguments args, int row, int kv_head) {
  const int cell = args.slots[row] * args.n_recent_cells + args.positions[row] % args.n_recent_cells;
  return args.recent + (u64)(cell * args.cache.n_heads + kv_head) * (RECENT_WORDS(KEY_BITS) + RECENT_WORDS(VALUE_BITS));
}

// A group takes one head of one row: query heads come first, then keys, then values.
// Shared: PADDED_SIZE + THREADS + 16 floats.
KERNEL(store_kv, THREADS) {
  const int row = GROUP_Y, n_heads = args.n_heads, n_kv_heads = args.cache.n_heads;
  const bool is_query = GROUP_X < n_heads, is_value = GROUP_X >= n_heads + n_kv_heads;
  const int head = is_query ? GROUP_X : (GROUP_X - n_heads) % n_kv_heads;
  const u64 offset = ((u64)row * (is_query ? n_heads : n_kv_heads) + head) * HEAD_SIZE;
  GLOBAL const float* source = is_query ? args.q + offset * (1 + args.gated) : (is_value ? args.v : args.k) + offset;
  GLOBAL const float* norm = is_query ? args.q_norm : args.k_norm;
  LOCAL float* x = SHARED(float);

  const float factor = rms_factor(source, HEAD_SIZE, args.eps, THREADS, x + PADDED_SIZE);
  for (int i = THREAD; i < PADDED_SIZE; i += THREADS) {
    x[i] = i >= HEAD_SIZE ? 0.0f : norm && !is_value ? source[i] * factor * norm[i] : source[i];
  }
  BARRIER();
  for (int pair = THREAD; pair < (is_value ? 0 : args.n_pairs); pair += THREADS) {
    const int place = args.places ? args.places[3 * row + args.axes[pair]] : args.positions[row];
    // Whole turns overflow, which leaves the angle exact at any position.
    const float half_turns = (float)(int)(u32)((u64)place * args.turns[pair] >> 32) * 4.65661287e-10f;  // 2^-31
    const float cosine = cospi(half_turns), sine = sinpi(half_turns);
    const int i = args.adjacent_pairs ? 2 * pair : pair, j = args.adjacent_pairs ? i + 1 : i + args.n_pairs;
    const float a = x[i], b = x[j];
    x[i] = a * cosine - b * sine;
    x[j] = a * sine + b * cosine;
  }
  hadamard(x, HEAD_SIZE, is_value ? ROTATION_SIZE(VALUE_BITS) : ROTATION_SIZE(KEY_BITS), THREADS);

  GLOBAL u32* key = key_of(args.cache, args.slots[row], args.positions[row], is_query ? 0 : head);
  if (row >= *args.n_rows) return;
  if (is_query) {
    for (int i = THREAD; i < HEAD_SIZE; i += THREADS) args.queries[offset + i] = x[i] * (1.0f / sqrt((float)HEAD_SIZE));
  } else if (is_value) {
    write_head(VALUE_BITS, x, key + HEAD_WORDS(KEY_BITS));
    if (args.recent) write_words(RECENT_BITS(VALUE_BITS), x, recent_key_of(args, row, head) + RECENT_WORDS(KEY_BITS));
  } else {
    write_head(KEY_BITS, x, key);
    if (args.recent) write_words(RECENT_BITS(KEY_BITS), x, recent_key_of(args, row, head));
  }
}
