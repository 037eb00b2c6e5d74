// Token choice, in two launches. `survey` reads the logits, a slice to a group, and adjusts them. Then
// `choose` takes a row, and reads only the slices that can hold a candidate.

#define LARGEST_NOISE 23.0f  // of `gumbel`, whose uniform draw has 32 bits
// A draw below this has noise under 7. That is all but one in 1,024.
#define RARE_DRAW 0xffc00000u
#define USUAL_NOISE 7.0f
#define LEAST_BEST_SCORE -4.0f  // the best token's log-weight is 0, and no noise is this low
#define SURVEY_THREADS 64

DEVICE bool is_adjusted(ChoiceSettings settings) { return settings.n_adjustments > 0 || settings.mask; }

// The peak that a slice's sum is counted from. It is finite even if every token is banned.
DEVICE float peak_of(u64 best) { return fmax(logit_of(best), -3e38f); }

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

  GLOBAL const Adjustment* changes = args.adjustments + settings.first_adjustment;
  const int n_changes = n ? settings.n_adjustments : 0;
  for (int i = THREAD; i < n_changes; i += SURVEY_THREADS) {
    const Adjustment change = changes[i];
    if (change.token < first || change.token >= first + n) continue;
    values[change.token - first] = penalized(values[change.token - first] + change.bias, change);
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

DEVICE void report_top(Row row, int n_vocab, int n_top, GLOBAL Candidate* top, GLOBAL u64* keys,
                       LOCAL Workspace* work) {
  LOCAL u64* best = (LOCAL u64*)(work + 1);
  const int n = gather_best(row, n_top ? n_vocab : 0, n_top, 1.0f, 0, 0.0f, keys, work).n;
  if (THREAD == 0) work->n_keys = 0;
  const u64 floor = find_floor(keys, n, n > n_top ? n_top : 0, false, 0.0f, work);
  for (int i = THREAD; i < n; i += THREADS) {
    if (keys[i] >= floor) best[INCREMENT(&work->n_keys)] = keys[i];
  }
  BARRIER();
  for (int i = THREAD, n_best = work->n_keys; i < n_best; i += THREADS) {
    GLOBAL Candidate* place = top + count_greater(best, n_best, best[i]);
    place->token = token_of(best[i]);
    place->logit = logit_of(best[i]);
  }
  BARRIER();
}

// Minus infinity for a token that the cuts drop.
DEVICE float log_weight(u64 key, u64 floor, float peak, ChoiceSettings settings) {
  const float gap = logit_of(key) - peak;
  if (key < floor || (settings.min_p > 0.0f && exponential(gap) < settings.min_p)) return -INFINITE;
  return gap / settings.temperature;
}

// How far from the peak a token can be and still change the draw. The hundredths outweigh all rounding.
DEVICE float widest_gap(ChoiceSettings settings, bool has_top_k, int n_vocab) {
  // Beyond this no noise lets it win, it has no mass, and if it was proposed its weight is exactly 0.
  const float drawable = (settings.n_proposed ? -89.0f : MASSLESS_GAP) * settings.temperature;
  const float kept = fmax(drawable, log(settings.min_p) - 0.01f);
  if (settings.top_p >= 1.0f) return kept;
  // The mass that top-p divides is that of the k best, so all that have any must be listed.
  if (has_top_k) return kept < MASSLESS_GAP ? kept : MASSLESS_GAP;
  // The whole vocabulary at this gap would weigh less than what top-p leaves out.
  return fmax(kept, log(fmax(0.0f, 1.0f - settings.top_p - 1e-6f) / (float)n_vocab) - 0.01f);
}

// Top-k, top-p and min-p, in that order and before temperature; then the Gumbel-max draw.
// `q` is scratch for the proposed distribution, indexed by token. It may be the row's logits.
DEVICE int draw_token(Row row, int n_vocab, u64 best, ChoiceSettings settings, GLOBAL const Proposed* proposed,
                      GLOBAL float* q, GLOBAL u64* keys, LOCAL Workspace* work) {
  LOCAL u64* scratch = work->scratch;
  const float peak = logit_of(best);
  const int k = settings.top_k > 0 && settings.top_k < n_vocab ? settings.top_k : 0;
  const bool has_top_p = settings.top_p < 1.0f && n_vocab > 0;
  const u64 bound = lowest_key(peak + widest_gap(settings, k > 0, n_vocab));
  const Gathered gathered = gather_best(row, n_vocab, k, settings.top_p, bound, peak, keys, work);
  const int n = gathered.n;
  // A proposed token may be one that was not listed, so it needs the floor even if there are only k keys.
  u64 floor = find_floor(keys, n, n > k || settings.n_proposed ? k : 0, false, peak, work);
  const u64 whole = reduce(gathered.mass_below + own_mass(keys, has_top_p ? n : 0, floor, peak), true, scratch);
  const u64 target = (u64)((float)whole * settings.top_p);
  floor = max(floor, find_floor(keys, n, has_top_p ? max(target, (u64)1) : 0, true, peak, work));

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
    if (base + LARGEST_NOISE < LEAST_BEST_SCORE) continue;
    const u32 draw = random_bits(settings, token);
    // A proposal may take the best token's weight away, and then a lower score can win.
    if (!n_proposed && draw < RARE_DRAW && base + USUAL_NOISE < LEAST_BEST_SCORE) continue;
    winner = max(winner, key_of(base + gumbel(draw), token));
  }
  winner = reduce(winner, false, scratch);
  // No token has the id n_vocab, so its noise is free for the test.
  const float chance = ((float)random_bits(settings, n_vocab) + 0.5f) * 2.32830644e-10f;
  const bool is_kept = n_proposed && chance * proposed->probability * total <
                                         exponential(log_weight(drafted_key, floor, peak, settings));
  return is_kept ? drafted : token_of(winner ? winner : best);
}

// A group takes one row. `adjusted` and `keys` are [row][n_vocab] of scratch.
// Shared: a Workspace, and what follows it.
KERNEL(choose, THREADS) {
  const u64 index = GROUP_X, start = index * args.n_vocab;
  const ChoiceSettings settings = args.settings[index];
  const int n_vocab = GROUP_X < *args.n_rows ? args.n_vocab : 0;
  GLOBAL const Slice* slices = (GLOBAL const Slice*)args.slices + index * ceil_div(args.n_vocab, SLICE_TOKENS);
  GLOBAL u64* keys = args.keys + start;
  LOCAL Workspace* work = SHARED(Workspace);
  LOCAL u64* scratch = work->scratch;

  const Row raw = open_row(args.logits + start, slices, n_vocab, 0);
  const float peak = logit_of(reduce(raw.own, false, scratch));
  float sum = 0.0f;
  for (int i = THREAD; i < ceil_div(n_vocab, SLICE_TOKENS); i += THREADS)
    sum = fma(slices[i].sum, exponential(peak_of(slices[i].best[0]) - peak), sum);
  const float log_sum_exp = peak + log(group_sum(sum, THREADS, SHARED(float)));
  const int n_top = is_finite(log_sum_exp) ? settings.n_top : 0;
  report_top(raw, n_vocab, n_top, args.top + index * args.max_top, keys, work);

  const Row row =
      open_row(is_adjusted(settings) ? args.adjusted + start : raw.logits, slices, n_vocab, is_adjusted(settings));
  const u64 best = reduce(row.own, false, scratch);
  const bool is_usable = is_finite(log_sum_exp) && is_finite(logit_of(best)),
             is_drawn = is_usable && settings.temperature > 0.0f;
  const int drawn = draw_token(row, is_drawn ? n_vocab : 0, best, settings, args.proposed + index * args.max_proposed,
                               args.adjusted + start, keys, work);
  const int token = is_drawn ? drawn : is_usable ? token_of(best) : -1;
  if (THREAD == 0 && n_vocab) {
    GLOBAL Choice* choice = args.choices + (args.first_choice ? *args.first_choice : 0) + index;
    choice->token = token;
    choice->logit = token >= 0 ? raw.logits[token] : 0.0f;
    choice->log_sum_exp = log_sum_exp;
  }
}
