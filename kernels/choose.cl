// Token choice. A group takes one row.
//
// A key orders tokens by logit and then by lower id. Candidates are gathered in no fixed order, so
// everything after that is a maximum or an integer sum, which no order can change.
//
// A step that a row does not need runs over no tokens. Branching around its barriers instead
// multiplies the time that some compilers take.

#define THREADS 256
#define MASS_UNIT 1099511627776.0f  // 2^40
#define LARGEST_NOISE 23.0f         // of `gumbel`, whose uniform draw has 32 bits

typedef struct {
  u64 seed;
  float temperature, top_p, min_p;
  int top_k, position, n_top, first_adjustment, n_adjustments, mask, n_proposed;
} Settings;

typedef struct {
  int token;
  float bias, repeat, penalty;
} Adjustment;

typedef struct {
  int token;
  float logit, log_sum_exp;
} Choice;

typedef struct {
  int token;
  float logit;
} Candidate;

typedef struct {
  int token;
  float probability;
} Proposed;

DEVICE u64 key_of(float logit, int token) {
  const u32 bits = as_uint(logit + 0.0f);  // -0 ties with +0
  return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | (u32)~token;
}

DEVICE int token_of(u64 key) { return (int)~(u32)key; }
DEVICE float logit_of(u64 key) { return as_float(key >> 63 ? (u32)(key >> 32) & 0x7fffffffu : ~(u32)(key >> 32)); }

// The sum or the maximum over the group. Takes THREADS + 16 words of 64 bits.
DEVICE u64 reduce(u64 x, bool is_sum, LOCAL u64* scratch) {
  scratch[16 + THREAD] = x;
  BARRIER();
  if (THREAD < 16) {
    u64 part = 0;
    for (int i = THREAD; i < THREADS; i += 16) part = is_sum ? part + scratch[16 + i] : max(part, scratch[16 + i]);
    scratch[THREAD] = part;
  }
  BARRIER();
  u64 whole = 0;
  for (int i = 0; i < 16; ++i) whole = is_sum ? whole + scratch[i] : max(whole, scratch[i]);
  BARRIER();
  return whole;
}

DEVICE u64 own_best(GLOBAL const float* logits, int n_vocab) {
  u64 best = 0;
  UNROLL_8 for (int token = THREAD; token < n_vocab; token += THREADS) best = max(best, key_of(logits[token], token));
  return best;
}

// Lists in `keys` a superset of the k best tokens, and returns its size. The k-th best of the
// threads' own best keys cannot beat the k-th best of all, and few keys reach it.
DEVICE int gather(GLOBAL const float* logits, int n_vocab, u64 own, int k, GLOBAL u64* keys, LOCAL u64* scratch) {
  LOCAL int* n_keys = (LOCAL int*)(scratch + 16 + THREADS);
  scratch[THREAD] = own;
  if (THREAD == 0) *n_keys = 0;
  BARRIER();
  int n_better = 0;
  for (int i = 0; i < THREADS; ++i) n_better += scratch[i] > own;
  BARRIER();
  const u64 bound = reduce(n_better == k - 1 ? own : 0, false, scratch);
  UNROLL_8 for (int token = THREAD; token < n_vocab; token += THREADS) {
    const u64 key = key_of(logits[token], token);
    if (key >= bound) keys[INCREMENT(n_keys)] = key;
  }
  BARRIER();
  const int n = *n_keys;
  BARRIER();
  return n;
}

// The number of keys from `floor` up, or with `by_mass` their probability in units of 2^-40 of the peak's.
DEVICE u64 weigh(GLOBAL const u64* keys, int n, u64 floor, bool by_mass, float peak, LOCAL u64* scratch) {
  u64 weight = 0;
  for (int i = THREAD; i < n; i += THREADS) {
    if (keys[i] >= floor) weight += by_mass ? (u64)(exponential(logit_of(keys[i]) - peak) * MASS_UNIT) : 1;
  }
  return reduce(weight, true, scratch);
}

// The highest floor that keeps a weight of `target`, found bit by bit. A target of 0 keeps everything.
DEVICE u64 find_floor(GLOBAL const u64* keys, int n, u64 target, bool by_mass, float peak, LOCAL u64* scratch) {
  u64 floor = 0;
  NO_UNROLL for (int bit = target ? 63 : -1; bit >= 0; --bit) {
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

// The finalizer of SplitMix64.
DEVICE u64 mix_bits(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9UL;
  x = (x ^ x >> 27) * 0x94d049bb133111ebUL;
  return x ^ x >> 31;
}

DEVICE u32 random_bits(Settings settings, int token) {
  return (u32)(mix_bits(mix_bits(settings.seed + 0x9e3779b97f4a7c15UL) ^ ((u64)settings.position << 32 | (u32)token)) >>
               32);
}

DEVICE float gumbel(u32 draw) {
  // A float cannot hold a draw near 1, which is where the noise is largest; its complement it can.
  const float small = ((float)(draw >> 31 ? ~draw : draw) + 0.5f) * 2.32830644e-10f;  // 2^-32
  return -log(draw >> 31 ? -log1p(-small) : -log(small));
}

// Minus infinity for a token that the cuts drop.
DEVICE float log_weight(u64 key, u64 floor, float peak, Settings settings) {
  const float gap = logit_of(key) - peak;
  return key < floor || exponential(gap) < settings.min_p ? -INFINITE : gap / settings.temperature;
}

// Top-k, top-p and min-p, in that order and before temperature; then the Gumbel-max draw.
// `q` is scratch for the proposed distribution, indexed by token. It may be `logits`.
DEVICE int draw_token(GLOBAL const float* logits, int n_vocab, u64 own, u64 best, Settings settings,
                      GLOBAL const Proposed* proposed, GLOBAL float* q, GLOBAL u64* keys, LOCAL u64* scratch) {
  const float peak = logit_of(best);
  const int k = settings.top_k > 0 ? min(settings.top_k, n_vocab) : n_vocab;
  const int n = gather(logits, n_vocab, own, k, keys, scratch);
  // A proposed token may be one that `gather` left out, so it needs the floor even if there are only k keys.
  u64 floor = find_floor(keys, n, n > k || (settings.n_proposed && n_vocab > k) ? k : 0, false, peak, scratch);
  const int n_weighed = settings.top_p < 1.0f ? n : 0;
  const u64 target = (u64)((float)weigh(keys, n_weighed, floor, true, peak, scratch) * settings.top_p);
  floor = max(floor, find_floor(keys, n, n_weighed ? max(target, (u64)1) : 0, true, peak, scratch));

  const int n_proposed = n_vocab ? settings.n_proposed : 0, drafted = n_proposed ? proposed->token : 0;
  const u64 drafted_key = n_proposed ? key_of(logits[drafted], drafted) : 0;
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

// `adjusted` and `keys` are [row][n_vocab] of scratch. Shared: THREADS + 17 words of 64 bits.
KERNEL(THREADS)
choose(GLOBAL const int* n_rows, GLOBAL const float* logits, int n_vocab, GLOBAL const Settings* all_settings,
       GLOBAL const Adjustment* adjustments, GLOBAL Choice* choices, GLOBAL Candidate* top, GLOBAL const u32* masks,
       GLOBAL const Proposed* proposed, int max_top, int max_proposed, GLOBAL float* adjusted,
       GLOBAL u64* keys SHARED_PARAMETER) {
  const u64 row = GROUP_X;
  Settings settings = all_settings[row];
  LOCAL u64* scratch = SHARED(u64);
  logits += row * n_vocab;
  adjusted += row * n_vocab;
  keys += row * n_vocab;
  if (GROUP_X >= *n_rows) n_vocab = settings.n_adjustments = settings.mask = 0;

  u64 own = own_best(logits, n_vocab), best = reduce(own, false, scratch);
  float sum = 0.0f;
  UNROLL_8 for (int token = THREAD; token < n_vocab; token += THREADS) sum +=
      exponential(logits[token] - logit_of(best));
  const float log_sum_exp = logit_of(best) + log(group_sum(sum, THREADS, SHARED(float)));
  const int n_top = is_finite(log_sum_exp) ? settings.n_top : 0;
  report_top(keys, gather(logits, n_top ? n_vocab : 0, own, n_top, keys, scratch), n_top, top + row * max_top, scratch);

  const bool is_adjusted = settings.n_adjustments > 0 || settings.mask;
  for (int i = THREAD; i < (is_adjusted ? n_vocab : 0); i += THREADS) adjusted[i] = logits[i];
  BARRIER();
  for (int i = THREAD; i < settings.n_adjustments; i += THREADS) {
    const Adjustment change = adjustments[settings.first_adjustment + i];
    const float biased = logits[change.token] + change.bias;
    adjusted[change.token] = (biased > 0.0f ? biased / change.repeat : biased * change.repeat) - change.penalty;
  }
  BARRIER();
  for (int i = THREAD; i < (settings.mask ? n_vocab : 0); i += THREADS) {
    if (!(masks[(settings.mask - 1) * ceil_div(n_vocab, 32) + i / 32] >> i % 32 & 1)) adjusted[i] = -INFINITE;
  }
  BARRIER();
  own = is_adjusted ? own_best(adjusted, n_vocab) : own;
  best = reduce(own, false, scratch);

  const bool is_usable = is_finite(log_sum_exp) && is_finite(logit_of(best)),
             is_drawn = is_usable && settings.temperature > 0.0f;
  const int drawn = draw_token(is_adjusted ? adjusted : logits, is_drawn ? n_vocab : 0, own, best, settings,
                               proposed + row * max_proposed, adjusted, keys, scratch);
  const int token = is_drawn ? drawn : is_usable ? token_of(best) : -1;
  if (THREAD == 0) {
    choices[row].token = token;
    choices[row].logit = token >= 0 ? logits[token] : 0.0f;
    choices[row].log_sum_exp = log_sum_exp;
  }
}
