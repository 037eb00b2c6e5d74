// DFlash's walk along a block's candidates, in two launches. `weigh_successors` reads the candidates' rows of one
// table, all at once. Then `walk` takes a span, and reads one row of the other table for each token that it draws.
// The tables may lie in host memory, so neither kernel reads a row that it does not need.
//
// Without a selector there is only `walk`, and no macro of weights.h.

#define THREADS 256

DEVICE int target_token(GLOBAL const Candidate* candidate, GLOBAL const int* vocabulary) {
  return vocabulary ? vocabulary[candidate->token] : candidate->token;
}

#ifdef UNIT_COLUMNS
// A group takes one candidate of one row. `factors` is [row][candidate][rank], and gets hidden * successor.
KERNEL(weigh_successors, THREADS) {
  const int row = GROUP_Y, index = row * args.n_candidates + GROUP_X, rank = args.rank;
  if (row >= *args.n_rows) return;
  const int token = target_token(args.top + index, args.vocabulary);
  for (int i = THREAD; i < rank; i += THREADS)
    args.factors[(u64)index * rank + i] = args.hidden[row * rank + i] * read_weight(args.table, rank, token, i);
}
#endif

// What the selector adds to the score of candidate THREAD. Takes THREADS floats.
DEVICE float selector_term(const Arguments args, int row, int previous, LOCAL float* scratch) {
  float term = 0.0f;
#ifdef UNIT_COLUMNS
  const int k = args.n_candidates, n_lanes = THREADS / k, candidate = THREAD / n_lanes, rank = args.rank;
  float sum = 0.0f;
  for (int first = 0; first < rank; first += THREADS) {
    const int n = min(THREADS, rank - first);
    scratch[THREAD] = THREAD < n ? read_weight(args.table, rank, previous, first + THREAD) : 0.0f;
    BARRIER();
    UNROLL_8 for (int i = THREAD % n_lanes; i < (candidate < k ? n : 0); i += n_lanes) {
      sum = fma(scratch[i], args.factors[(u64)(row * k + candidate) * rank + first + i], sum);
    }
    BARRIER();
  }
  scratch[THREAD] = sum;
  BARRIER();
  for (int i = 0; i < (THREAD < k ? n_lanes : 0); ++i) term += scratch[THREAD * n_lanes + i];
#endif
  return term;
}

// How many of the best candidates top-k, top-p and min-p keep. `masses` are relative to the best, and in order.
DEVICE int count_kept(LOCAL const float* masses, int n, ChoiceSettings settings) {
  n = min(n, settings.temperature <= 0.0f ? 1 : settings.top_k > 0 ? settings.top_k : n);
  float total = 0.0f, before = 0.0f;
  for (int i = 0; i < n; ++i) total += masses[i];
  int n_kept = 0;
  for (int i = 0; i < n; before += masses[i++])
    n_kept += i == 0 || (masses[i] >= settings.min_p && (settings.top_p >= 1.0f || before < settings.top_p * total));
  return n_kept;
}

// A group takes one span, and its first threads a candidate each.
// Shared: for each candidate a word of 64 bits and six of 32, and then THREADS floats.
KERNEL(walk, THREADS) {
  const int k = args.n_candidates, n_own = THREAD < k ? k : 0;
  LOCAL u64* draws = SHARED(u64);
  LOCAL int* tokens = (LOCAL int*)(draws + k);
  LOCAL float *scores = (LOCAL float*)(tokens + k), *adjusted = scores + k, *unadjusted_masses = adjusted + k;
  LOCAL float *masses = unadjusted_masses + k, *weights = masses + k;  // these two are in order, best first

  const bool is_live = GROUP_X < *args.n_spans;
  const Span span = args.spans[GROUP_X];
  const int first_row = is_live ? span.first_row - GROUP_X : 0, n_rows = is_live ? span.n_rows - 1 : 0;
  ChoiceSettings settings = args.settings[first_row];
  const float temperature = settings.temperature > 0.0f ? settings.temperature : 1.0f;
  int previous = is_live ? args.tokens[span.first_row] : 0;

  NO_UNROLL for (int row = first_row; row < first_row + n_rows; ++row, ++settings.position) {
    GLOBAL Choice* choice = args.choices + *args.first_choice + row;
    GLOBAL const Candidate* own = args.top + row * k + min(THREAD, k - 1);
    const bool is_listed = choice->token >= 0;
    const int token = target_token(own, args.vocabulary);
    const float score = own->logit + selector_term(args, row, max(0, previous), weights + k);
    if (n_own) {
      tokens[THREAD] = token;
      scores[THREAD] = adjusted[THREAD] = score;
    }
    BARRIER();
    for (int i = THREAD; i < settings.n_adjustments; i += THREADS) {
      const Adjustment change = args.adjustments[settings.first_adjustment + i];
      for (int j = 0; j < k; ++j) {
        if (tokens[j] == change.token) adjusted[j] = penalized(scores[j] + change.bias, change);
      }
    }
    BARRIER();

    const u64 key = key_of(adjusted[min(THREAD, k - 1)], token);
    float peak = -INFINITE, unadjusted_peak = -INFINITE;
    int place = 0;
    for (int j = 0; j < n_own; ++j) {
      const u64 other = key_of(adjusted[j], tokens[j]);
      place += other > key || (other == key && j < THREAD);  // a row that is not listed may repeat a token
      peak = fmax(peak, adjusted[j]);
      unadjusted_peak = fmax(unadjusted_peak, scores[j]);
    }
    const float gap = logit_of(key) - peak;
    if (n_own) {
      unadjusted_masses[THREAD] = exponential(score - unadjusted_peak);
      masses[place] = exponential(gap);
      weights[place] = exponential(gap / temperature);
    }
    BARRIER();

    const int n_kept = count_kept(masses, n_own, settings);
    float total = 0.0f, unadjusted_total = 0.0f;
    for (int j = 0; j < n_own; ++j) {
      total += j < n_kept ? weights[j] : 0.0f;
      unadjusted_total += unadjusted_masses[j];
    }
    const float log_sum_exp = unadjusted_peak + log(unadjusted_total);
    const bool is_kept = place < n_kept && is_listed && previous >= 0 && is_finite(log_sum_exp) && is_finite(peak);
    if (n_own) {
      draws[THREAD] = is_kept ? key_of(gap / temperature + gumbel(random_bits(settings, token)), token) : 0;
      args.proposed[row * k + THREAD].token = token;
      args.proposed[row * k + THREAD].probability = is_kept ? weights[place] / total : 0.0f;
    }
    BARRIER();

    // PoCL 7.1 picks the wrong thread if each compares its own token with the draw, so the writer goes by its index.
    u64 best = 0;
    int winner = 0;
    for (int j = 0; j < k; ++j) {
      winner = draws[j] > best ? j : winner;
      best = max(best, draws[j]);
    }
    previous = token_of(best);  // -1 if there is none
    if (THREAD == winner) {
      choice->token = previous;
      choice->logit = score;
      choice->log_sum_exp = log_sum_exp;
    }
  }
}
