// How one group lists the tokens of a row that can matter, and finds the key at which a cut falls.
//
// Candidates are gathered as keys in no fixed order, so everything after that is a maximum or an
// integer sum, which no order can change.
//
// A step that a row does not need runs over no tokens, and a loop with barriers runs at least once.
// Branching around barriers instead multiplies the time that some compilers take.

#define THREADS 256
#define MASS_UNIT 1099511627776.0f  // 2^40
#define MASSLESS_GAP -28.0f         // a token this far from the peak has less than one unit of mass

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

// Where a cut may still fall. The keys from `low` up have enough weight, and those from `high` up lack `missing`.
typedef struct {
  u64 low, high, missing;
} Search;

// The group's shared memory. An int for each slice follows it, or the keys that `report_top` ranks.
typedef struct {
  u64 scratch[THREADS + 16];
  u64 samples[THREADS], splitters[THREADS];  // the same keys, in no order and best first
  u32 bins[THREADS][2];  // the low and high halves of a weight, as OpenCL 1.2 has atomic sums of only 32 bits
  Search search;
  int n_keys, n_slices, n_samples, unused;
} Workspace;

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

// The lowest key that a token with this logit can have.
DEVICE u64 lowest_key(float logit) { return key_of(logit, -1); }

// A probability, in units of 2^-40 of the peak's.
DEVICE u64 mass_of(float logit, float peak) { return (u64)(exponential(logit - peak) * MASS_UNIT); }

// How many keys were listed, and this thread's share of the mass of the other tokens.
typedef struct {
  int n;
  u64 mass_below;
} Gathered;

// Lists in `keys` every token from `bound` up. It reads only the slices that can hold one, or with `weighs_rest` those
// that have any mass too.
DEVICE Gathered gather(Row row, int n_vocab, u64 bound, bool weighs_rest, float peak, GLOBAL u64* keys,
                       LOCAL Workspace* work) {
  LOCAL int* listed = (LOCAL int*)(work + 1);
  const u64 least_best = weighs_rest ? min(bound, lowest_key(peak + MASSLESS_GAP)) : bound;
  if (THREAD == 0) work->n_keys = work->n_slices = 0;
  BARRIER();
  for (int i = THREAD; i < ceil_div(n_vocab, SLICE_TOKENS); i += THREADS) {
    if (row.slices[i].best[row.is_adjusted] >= least_best) listed[INCREMENT(&work->n_slices)] = i * SLICE_TOKENS;
  }
  BARRIER();
  Gathered gathered = {0, 0};
  const float least_logit = logit_of(bound);  // NaN for a bound of 0, which no logit is below
  // Eight loads go out before the first is looked at. A thread has two tokens of each slice.
  for (int first = 0, end = work->n_slices; first < end; first += 4) {
    int tokens[8];
    float logits[8];
    UNROLL for (int i = 0; i < 8; ++i) {
      tokens[i] = (first + i / 2 < end ? listed[first + i / 2] : n_vocab) + i % 2 * THREADS + THREAD;
      logits[i] = tokens[i] < n_vocab ? row.logits[tokens[i]] : -INFINITE;
    }
    UNROLL for (int i = 0; i < 8; ++i) {
      if (!(logits[i] < least_logit) && tokens[i] < n_vocab && key_of(logits[i], tokens[i]) >= bound) {
        keys[INCREMENT(&work->n_keys)] = key_of(logits[i], tokens[i]);
        logits[i] = -INFINITE;
      }
    }
    if (!weighs_rest) continue;
    UNROLL for (int i = 0; i < 8; ++i) gathered.mass_below += mass_of(logits[i], peak);
  }
  BARRIER();
  gathered.n = work->n_keys;
  BARRIER();
  return gathered;
}

DEVICE int count_greater(LOCAL const u64* keys, int n, u64 key) {
  int count = 0;
  UNROLL_8 for (int i = 0; i < n; ++i) count += keys[i] > key;
  return count;
}

// This thread's share of the mass of the keys from `floor` up.
DEVICE u64 own_mass(GLOBAL const u64* keys, int n, u64 floor, float peak) {
  u64 mass = 0;
  for (int i = THREAD; i < n; i += THREADS) mass += keys[i] >= floor ? mass_of(logit_of(keys[i]), peak) : 0;
  return mass;
}

// Of the tokens from `bound` up, lists at least the k best. With a k of 0 it lists enough to hold `top_p` of the row's
// mass, and weighs the others unless that is all of it.
//
// The k-th best of the threads' own best keys cannot beat the k-th best of all, and few keys or slices reach it. For
// top-p or a greater k the worst of them is tried first, which about 1,500 tokens reach if their order is random.
DEVICE Gathered gather_best(Row row, int n_vocab, int k, float top_p, u64 bound, float peak, GLOBAL u64* keys,
                            LOCAL Workspace* work) {
  const bool by_mass = !k && top_p < 1.0f;
  const int n_owners = k || by_mass ? min(THREADS, ceil_div(n_vocab, SLICE_TOKENS)) : 0;
  work->samples[THREAD] = row.own;
  BARRIER();
  const bool is_tried = count_greater(work->samples, n_owners, row.own) == min(k ? k : THREADS, n_owners) - 1;
  u64 tried = max(bound, reduce(is_tried ? row.own : 0, false, work->scratch));
  Gathered gathered;
  float surplus;
  NO_UNROLL do {
    gathered = gather(row, n_vocab, tried, by_mass, peak, keys, work);
    const bool may_retry = tried > bound;
    const float listed = (float)own_mass(keys, by_mass && may_retry ? gathered.n : 0, 0, peak);
    // The margin outweighs all rounding, so the order of this sum can change only the time that is taken.
    const float spare_mass = listed * (1.0f - top_p - 1e-5f) - (float)gathered.mass_below * top_p;
    const float own = !may_retry ? 1.0f : by_mass ? spare_mass : (float)(gathered.n + 1 - k);
    surplus = group_sum(own, THREADS, (LOCAL float*)work->scratch);
    tried = bound;
  }
  while (surplus <= 0.0f)
    ;
  return gathered;
}

DEVICE bool is_in_question(u64 key, Search search) { return key > search.low && key < search.high; }

// One of this thread's keys that are in question, picked by a hash of its token. It is 0 if there are none.
DEVICE u64 sample_key(GLOBAL const u64* keys, int n, Search search) {
  u64 sample = 0;
  u32 greatest = 0;
  UNROLL_8 for (int i = THREAD; i < n; i += THREADS) {
    const u32 hash = (u32)keys[i] * 0x9e3779b1u;
    if (is_in_question(keys[i], search) && hash >= greatest) sample = keys[i], greatest = hash;
  }
  return sample;
}

// Adds a key's weight to the bin of the greatest splitter that it reaches. Below them all it has no bin.
DEVICE void add_to_bin(u64 key, bool by_mass, float peak, LOCAL Workspace* work) {
  if (key < work->splitters[THREADS - 1]) return;
  int bin = 0;
  UNROLL for (int step = THREADS / 2; step > 0; step /= 2) bin += work->splitters[bin + step - 1] > key ? step : 0;
  const u64 weight = by_mass ? mass_of(logit_of(key), peak) : 1;
  const u32 low = (u32)weight, sum = ATOMIC_ADD(&work->bins[bin][0], low) + low;
  const u32 high = (u32)(weight >> 32) + (sum < low);
  if (high) ATOMIC_ADD(&work->bins[bin][1], high);
}

DEVICE u64 weight_in_bin(int bin, LOCAL const Workspace* work) {
  return (u64)work->bins[bin][1] << 32 | work->bins[bin][0];
}

// A thread looks at the bin of its own number. One of them finds that the weight runs out there, or after the last.
DEVICE void narrow_search(Search search, int n_splitters, LOCAL Workspace* work) {
  u64 above = 0;
  for (int bin = 0; bin < THREAD; ++bin) above += weight_in_bin(bin, work);
  const u64 through = above + weight_in_bin(THREAD, work);
  if (above < search.missing && through >= search.missing) {
    work->search.low = work->splitters[THREAD];
    work->search.high = THREAD ? work->splitters[THREAD - 1] : search.high;
    work->search.missing = search.missing - above;
  } else if (through < search.missing && THREAD == n_splitters - 1) {
    work->search.high = work->splitters[THREAD];
    work->search.missing = search.missing - through;
  }
}

// The highest key such that those from it up weigh `target`: in number, or with `by_mass` in probability. It is 0 for a
// target of 0, or one that they all cannot reach.
//
// In a round each thread offers a splitter from the keys that are still in question, and those are weighed between
// the splitters. Only one gap stays in question. That is one round for up to THREADS keys, and about four for 250,000.
DEVICE u64 find_floor(GLOBAL const u64* keys, int n, u64 target, bool by_mass, float peak, LOCAL Workspace* work) {
  const int n_searched = target ? n : 0;
  Search search = {0, ~(u64)0, target};
  int n_splitters = min(n_searched, THREADS);
  work->samples[THREAD] = sample_key(keys, n_searched, search);
  if (THREAD == 0) work->search = search;
  NO_UNROLL do {
    work->splitters[THREAD] = 0;
    work->bins[THREAD][0] = work->bins[THREAD][1] = 0;
    BARRIER();
    const u64 splitter = THREAD < n_splitters ? work->samples[THREAD] : 0;
    const int rank = count_greater(work->samples, splitter ? n_splitters : 0, splitter);
    if (splitter) work->splitters[rank] = splitter;
    if (THREAD == 0) work->n_samples = 0;
    BARRIER();
    for (int i = THREAD; i < n_searched; i += THREADS) {
      if (is_in_question(keys[i], search)) add_to_bin(keys[i], by_mass, peak, work);
    }
    BARRIER();
    if (THREAD < n_splitters) narrow_search(search, n_splitters, work);
    BARRIER();
    search = work->search;
    const u64 sample = sample_key(keys, n_searched, search);
    if (sample) work->samples[INCREMENT(&work->n_samples)] = sample;
    BARRIER();
    n_splitters = work->n_samples;
  }
  while (n_splitters > 0)
    ;
  return search.low;
}
