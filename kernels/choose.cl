// Token choice, in two launches. `survey` reads the logits, a slice to a group, and adjusts them. Then
// `choose` takes a row, and reads only the slices that can hold a candidate.
//
// Candidates are gathered as keys in no fixed order, so everything after that is a maximum or an
// integer sum, which no order can change.
//
// A step that a row does not need runs over no tokens. Branching around its barriers instead
// multiplies the time that some compilers take.

#define THREADS 256
#define MASS_UNIT 1099511627776.0f  // 2^40
#define LARGEST_NOISE 23.0f         // of `gumbel`, whose uniform draw has 32 bits
#define SURVEY_THREADS 64

// What a survey leaves for each SLICE_TOKENS tokens: the best keys before and after adjustment, and the
// sum of exp(logit - the best logit).
typedef struct {
  u64 best[2];
  float sum, unused;
} Slice;

// The sum or the maximum over the group. Takes n_threads + 16 words of 64 bits.
DEVICE u64 reduce_among(int n_threads, u64 x, bool is_sum, LOCAL u64* scratch) {
  scratch[16 + THREAD] = x;
  BARRIER();
  if (THREAD < 16) {
    u64 part = 0;
    for (int i = THREAD; i < n_threads; i += 16) part = is_sum ? part + scratch[16 + i] : max(part, scratch[16 + i]);
    scratch[THREAD] = part;
  }
  BARRIER();
  u64 whole = 0;
  for (int i = 0; i < 16; ++i) whole = is_sum ? whole + scratch[i] : max(whole, scratch[i]);
  BARRIER();
  return whole;
}

DEVICE u64 reduce(u64 x, bool is_sum, LOCAL u64* scratch) { return reduce_among(THREADS, x, is_sum, scratch); }

DEVICE bool is_adjusted(ChoiceSettings settings) { return settings.n_adjustments > 0 || settings.mask; }

// The peak that a slice's sum is counted from. It is finite even if every token is banned.
DEVICE float peak_of(u64 best) { return fmax(logit_of(best), -3e38f); }

// Whether `token` is one of the choices that the first entries stand for, among the first `n`.
DEVICE bool is_queued(int token, GLOBAL const Adjustment* changes, int n, GLOBAL const Choice* choices) {
  bool is_found = false;
  for (int i = 0; i < n && changes[i].token < 0; ++i) is_found |= choices[~changes[i].token].token == token;
  return is_found;
}

// A group takes one slice of one row. Shared: SURVEY_THREADS + 16 words of 64 bits, and SLICE_TOKENS floats.
KERNEL(survey, SURVEY_THREADS) {
  const u64 row = GROUP_Y;
  const ChoiceSettings settings = args.settings[row];
  const int first = GROUP_X * SLICE_TOKENS, n = GROUP_Y < *args.n_rows ? min(SLICE_TOKENS, args.n_vocab - first) : 0;
  LOCAL u64* scratch = SHARED(u64);
  LOCAL float* values = (LOCAL float*)(scratch + SURVEY_THREADS + 16);
  Slice slice = {{0, 0}, 0.0f, 0.0f};
  UNROLL_8 for (int i = THREAD; i < n; i += SURVEY_THREADS) {
    values[i] = args.logits[row * args.n_vocab + first + i];
    slice.best[0] = max(slice.best[0], key_of(values[i], first + i));
  }
  slice.best[0] = reduce_among(SURVEY_THREADS, slice.best[0], false, scratch);
  for (int i = THREAD; i < n; i += SURVEY_THREADS) slice.sum += exponential(values[i] - peak_of(slice.best[0]));
  slice.sum = group_sum(slice.sum, SURVEY_THREADS, SHARED(float));

  // A token that was chosen on the device takes its bias in the first loop, and its penalties in the second.
  GLOBAL const Adjustment* changes = args.adjustments + settings.first_adjustment;
  const int n_changes = n ? settings.n_adjustments : 0;
  for (int i = THREAD; i < n_changes; i += SURVEY_THREADS) {
    const Adjustment change = changes[i];
    if (change.token < first || change.token >= first + n) continue;
    const float biased = values[change.token - first] + change.bias;
    values[change.token - first] =
        is_queued(change.token, changes, i, args.choices) ? biased : penalized(biased, change);
  }
  BARRIER();
  for (int i = THREAD; i < n_changes && changes[i].token < 0; i += SURVEY_THREADS) {
    const int token = args.choices[~changes[i].token].token;
    if (token < first || token >= first + n || is_queued(token, changes, i, args.choices)) continue;
    values[token - first] = penalized(values[token - first], changes[i]);
  }
  BARRIER();
  for (int token = first + THREAD; token < first + (is_adjusted(settings) ? n : 0); token += SURVEY_THREADS) {
    const int mask_word = (settings.mask - 1) * ceil_div(args.n_vocab, 32) + token / 32;
    const float logit = !settings.mask || args.masks[mask_word] >> token % 32 & 1 ? values[token - first] : -INFINITE;
    args.adjusted[row * args.n_vocab + token] = logit;
    slice.best[1] = max(slice.best[1], key_of(logit, token));
  }
  slice.best[1] = reduce_among(SURVEY_THREADS, slice.best[1], false, scratch);
  if (THREAD == 0) ((GLOBAL Slice*)args.slices)[row * ceil_div(args.n_vocab, SLICE_TOKENS) + GROUP_X] = slice;
}

// A row's logits, before or after adjustment, with their survey and the best key in this thread's share of it.
typedef struct {
  GLOBAL const float* logits;
  GLOBAL const Slice* slices;
  int is_adjusted;
  u64 own;
} Row;

DEVICE Row open_row(GLOBAL const float* logits, GLOBAL const Slice* slices, int n_vocab, int is_adjusted) {
  Row row = {logits, slices, is_adjusted, 0};
  for (int i = THREAD; i < ceil_div(n_vocab, SLICE_TOKENS); i += THREADS)
    row.own = max(row.own, slices[i].best[is_adjusted]);
  return row;
}

// Lists in `keys` a superset of the k best tokens, and returns its size. The k-th best of the
// threads' own best keys cannot beat the k-th best of all, and few keys or slices reach it.
DEVICE int gather(Row row, int n_vocab, int k, GLOBAL u64* keys, LOCAL u64* scratch) {
  LOCAL int* counts = (LOCAL int*)(scratch + 16 + THREADS);  // of keys, and of the slices that follow
  LOCAL int* listed = counts + 2;
  const int n_slices = ceil_div(n_vocab, SLICE_TOKENS);
  scratch[THREAD] = row.own;
  if (THREAD < 2) counts[THREAD] = 0;
  BARRIER();
  int n_better = 0;
  UNROLL_8 for (int i = 0; i < min(THREADS, n_slices); ++i) n_better += scratch[i] > row.own;
  BARRIER();
  const u64 bound = reduce(n_better == k - 1 ? row.own : 0, false, scratch);
  for (int i = THREAD; i < n_slices; i += THREADS) {
    if (row.slices[i].best[row.is_adjusted] >= bound) listed[INCREMENT(counts + 1)] = i;
  }
  BARRIER();
  // Eight loads go out before the first is looked at.
  for (int first = THREAD, end = counts[1] * SLICE_TOKENS; first < end; first += 8 * THREADS) {
    u64 found[8];
    UNROLL for (int j = 0; j < 8; ++j) {
      const int i = first + j * THREADS,
                token = i < end ? listed[i / SLICE_TOKENS] * SLICE_TOKENS + i % SLICE_TOKENS : n_vocab;
      found[j] = token < n_vocab ? key_of(row.logits[token], token) : 0;
    }
    UNROLL for (int j = 0; j < 8; ++j) {
      if (found[j] && found[j] >= bound) keys[INCREMENT(counts)] = found[j];
    }
  }
  BARRIER();
  const int n = counts[0];
  BARRIER();
  return n;
}

DEVICE u64 weight_of(u64 key, bool by_mass, float peak) {
  return by_mass ? (u64)(exponential(logit_of(key) - peak) * MASS_UNIT) : 1;
}

// The number of keys from `floor` up, or with `by_mass` their probability in units of 2^-40 of the peak's.
DEVICE u64 weigh(GLOBAL const u64* keys, int n, u64 floor, bool by_mass, float peak, LOCAL u64* scratch) {
  u64 weight = 0;
  for (int i = THREAD; i < n; i += THREADS) {
    if (keys[i] >= floor) weight += weight_of(keys[i], by_mass, peak);
  }
  return reduce(weight, true, scratch);
}

// The highest floor that keeps a weight of `target`. A target of 0 keeps everything. With few keys, each
// thread tries one as the floor. With many, it is found bit by bit.
DEVICE u64 find_floor(GLOBAL const u64* keys, int n, u64 target, bool by_mass, float peak, LOCAL u64* scratch) {
  const int n_tried = target && n <= THREADS ? n : 0;
  const u64 own = THREAD < n_tried ? keys[THREAD] : 0;
  u64 weight = 0;
  UNROLL_8 for (int i = 0; i < (own ? n_tried : 0); ++i) {
    weight += keys[i] >= own ? weight_of(keys[i], by_mass, peak) : 0;
  }
  u64 floor = reduce(weight >= target ? own : 0, false, scratch);
  NO_UNROLL for (int bit = target && !n_tried ? 63 : -1; bit >= 0; --bit) {
    if (weigh(keys, n, floor | (u64)1 << bit, by_mass, peak, scratch) >= target) floor |= (u64)1 << bit;
  }
  return floor;
}

DEVICE void report_top(GLOBAL const u64* keys, int n, int n_top, GLOBAL Candidate* top, LOCAL u64* scratch) {
  const u64 floor = find_floor(keys, n, n_top, false, 0.0f, scratch);
  for (int i = THREAD; i < n; i += THREADS) {
    if (keys[i] < floor) continue;
    int rank = 0;
    for (int j = 0; j < n; ++j) rank += keys[j] > keys[i];
    top[rank].token = token_of(keys[i]);
    top[rank].logit = logit_of(keys[i]);
  }
  BARRIER();
}

// Minus infinity for a token that the cuts drop.
DEVICE float log_weight(u64 key, u64 floor, float peak, ChoiceSettings settings) {
  const float gap = logit_of(key) - peak;
  return key < floor || exponential(gap) < settings.min_p ? -INFINITE : gap / settings.temperature;
}

// Top-k, top-p and min-p, in that order and before temperature; then the Gumbel-max draw.
// `q` is scratch for the proposed distribution, indexed by token. It may be the row's logits.
DEVICE int draw_token(Row row, int n_vocab, u64 best, ChoiceSettings settings, GLOBAL const Proposed* proposed,
                      GLOBAL float* q, GLOBAL u64* keys, LOCAL u64* scratch) {
  const float peak = logit_of(best);
  const int k = settings.top_k > 0 ? min(settings.top_k, n_vocab) : n_vocab;
  const int n = gather(row, n_vocab, k, keys, scratch);
  // A proposed token may be one that `gather` left out, so it needs the floor even if there are only k keys.
  u64 floor = find_floor(keys, n, n > k || (settings.n_proposed && n_vocab > k) ? k : 0, false, peak, scratch);
  const int n_weighed = settings.top_p < 1.0f ? n : 0;
  const u64 target = (u64)((float)weigh(keys, n_weighed, floor, true, peak, scratch) * settings.top_p);
  floor = max(floor, find_floor(keys, n, n_weighed ? max(target, (u64)1) : 0, true, peak, scratch));

  const int n_proposed = n_vocab ? settings.n_proposed : 0, drafted = n_proposed ? proposed->token : 0;
  const u64 drafted_key = n_proposed ? key_of(row.logits[drafted], drafted) : 0;
  u64 mass = 0;
  for (int i = THREAD; i < (n_proposed ? n : 0); i += THREADS) {
    mass += (u64)(exponential(log_weight(keys[i], floor, peak, settings)) * MASS_UNIT);
  }
  const float total = (float)reduce(mass, true, scratch) / MASS_UNIT;
  for (int i = THREAD; i < (n_proposed ? n : 0); i += THREADS) q[token_of(keys[i])] = 0.0f;
  BARRIER();
  for (int i = THREAD; i < n_proposed; i += THREADS) q[proposed[i].token] = proposed[i].probability;
  BARRIER();

  u64 winner = 0;
  for (int i = THREAD; i < n; i += THREADS) {
    const int token = token_of(keys[i]);
    float base = log_weight(keys[i], floor, peak, settings);
    if (n_proposed && q[token] > 0.0f) base = log(fmax(0.0f, exponential(base) - total * q[token]));
    // The best token scores above -4.
    if (base + LARGEST_NOISE < -4.0f) continue;
    winner = max(winner, key_of(base + gumbel(random_bits(settings, token)), token));
  }
  winner = reduce(winner, false, scratch);
  // No token has the id n_vocab, so its noise is free for the test.
  const float chance = ((float)random_bits(settings, n_vocab) + 0.5f) * 2.32830644e-10f;
  const bool is_kept = n_proposed && chance * proposed->probability * total <
                                         exponential(log_weight(drafted_key, floor, peak, settings));
  return is_kept ? drafted : token_of(winner ? winner : best);
}

// A group takes one row. `adjusted` and `keys` are [row][n_vocab] of scratch.
// Shared: THREADS + 17 words of 64 bits, and an int for each slice.
KERNEL(choose, THREADS) {
  const u64 index = GROUP_X, start = index * args.n_vocab;
  const ChoiceSettings settings = args.settings[index];
  const int n_vocab = GROUP_X < *args.n_rows ? args.n_vocab : 0;
  GLOBAL const Slice* slices = (GLOBAL const Slice*)args.slices + index * ceil_div(args.n_vocab, SLICE_TOKENS);
  GLOBAL u64* keys = args.keys + start;
  LOCAL u64* scratch = SHARED(u64);

  const Row raw = open_row(args.logits + start, slices, n_vocab, 0);
  const float peak = logit_of(reduce(raw.own, false, scratch));
  float sum = 0.0f;
  for (int i = THREAD; i < ceil_div(n_vocab, SLICE_TOKENS); i += THREADS)
    sum = fma(slices[i].sum, exponential(peak_of(slices[i].best[0]) - peak), sum);
  const float log_sum_exp = peak + log(group_sum(sum, THREADS, SHARED(float)));
  const int n_top = is_finite(log_sum_exp) ? settings.n_top : 0;
  report_top(keys, gather(raw, n_top ? n_vocab : 0, n_top, keys, scratch), n_top, args.top + index * args.max_top,
             scratch);

  const Row row =
      open_row(is_adjusted(settings) ? args.adjusted + start : raw.logits, slices, n_vocab, is_adjusted(settings));
  const u64 best = reduce(row.own, false, scratch);
  const bool is_usable = is_finite(log_sum_exp) && is_finite(logit_of(best)),
             is_drawn = is_usable && settings.temperature > 0.0f;
  const int drawn = draw_token(row, is_drawn ? n_vocab : 0, best, settings, args.proposed + index * args.max_proposed,
                               args.adjusted + start, keys, scratch);
  const int token = is_drawn ? drawn : is_usable ? token_of(best) : -1;
  if (THREAD == 0 && n_vocab) {
    GLOBAL Choice* choice = args.choices + (args.first_choice ? *args.first_choice : 0) + index;
    choice->token = token;
    choice->logit = token >= 0 ? raw.logits[token] : 0.0f;
    choice->log_sum_exp = log_sum_exp;
  }
}
