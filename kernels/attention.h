// What the attention kernels share: the splits, and the one way in which their results merge.
//
// A group takes one KV head and a tile of queries, counted along [row][query head of that KV head],
// so it reads each cached row once for all of them. For each split it folds tiles of positions into a
// fresh softmax, and then publishes that. In a narrow batch a group takes one split and fills a part
// of its own. In a wide one it takes many, and merges each into part 0. `attention_finish` merges
// whatever parts there are. The merges are the same, in the same order, so the bits are too.

// A part is a softmax in progress: its peak and total, two unused floats, then the weighted values.
#define PART_FLOATS (4 + PADDED_SIZE)
#define NO_PEAK -1e30f

// As `KvShape` in backends/ops.py defines it.
DEVICE int first_position(int position, int window) { return window ? max(0, position + 1 - window) : 0; }

// Splits are 128 wide up to 4,096, then 32 to each doubling. Under a window they are all 256 wide.
DEVICE int split_of(int position, int window) {
  if (window) return position / 256;
  int level = 0;
  while (position >> level >= 8192) ++level;
  return 32 * level + (position >> level) / 128;
}

DEVICE int split_start(int split, int window) {
  return window ? 256 * split : split < 64 ? 128 * split : (4096 + split % 32 * 128) << (split / 32 - 1);
}

#define ATTENTION_PARAMETERS                                                                               \
  GLOBAL const int *n_rows, GLOBAL const int *positions, GLOBAL const int *lasts, GLOBAL const int *slots, \
      GLOBAL const float *queries, int n_heads, int window, int first_split, int n_splits, int n_parts,    \
      GLOBAL float *parts, CACHE_PARAMETERS

// The rows of a tile that belong to one sequence, and the splits that this group takes of it.
typedef struct {
  int first_row, end_row, slot, last_position, first_split, end_split;
} Run;

DEVICE Run find_run(int row, int end_row, GLOBAL const int* positions, GLOBAL const int* lasts, GLOBAL const int* slots,
                    int window, int first_split, int n_splits) {
  Run run;
  run.first_row = run.end_row = row;
  run.slot = slots[row];
  while (run.end_row < end_row && slots[run.end_row] == run.slot) ++run.end_row;
  run.last_position = lasts[run.end_row - 1];
  run.first_split = split_of(first_position(positions[row], window), window) + first_split + GROUP_Z * n_splits;
  run.end_split = min(run.first_split + n_splits, split_of(run.last_position, window) + 1);
  return run;
}

// One query. If it is outside the run, it sees no position.
typedef struct {
  int index;  // along [row][query head]
  int first, last;
} Query;

DEVICE Query find_query(int in_kv_head, Run run, GLOBAL const int* positions, GLOBAL const int* lasts, int n_heads,
                        int n_kv_heads, int window) {
  const int n_sharing = n_heads / n_kv_heads, row = in_kv_head / n_sharing;
  Query query;
  query.index = row * n_heads + GROUP_Y * n_sharing + in_kv_head % n_sharing;
  const bool is_in_run = row >= run.first_row && row < run.end_row;
  query.last = is_in_run ? lasts[row] : -1;
  query.first = is_in_run ? first_position(positions[row], window) : 0;
  return query;
}

DEVICE bool sees(Query query, int position) { return position >= query.first && position <= query.last; }

typedef struct {
  float peak, total, old_share, new_share;
} Merge;

DEVICE Merge merge_softmax(float old_peak, float old_total, float peak, float total) {
  Merge merge;
  merge.peak = fmax(old_peak, peak);
  merge.old_share = exponential(old_peak - merge.peak);
  merge.new_share = exponential(peak - merge.peak);
  merge.total = fma(total, merge.new_share, old_total * merge.old_share);
  return merge;
}

DEVICE float merge_value(Merge merge, float old_value, float value) {
  return fma(value, merge.new_share, old_value * merge.old_share);
}

// Where one query's result for one split goes.
typedef struct {
  GLOBAL float* part;
  Merge merge;
  bool is_wanted, is_first;
} Target;

// Reads the part's old peak and total, so a barrier must come before `publish_softmax`.
DEVICE Target find_target(Query query, int split, float peak, float total, int window, int n_parts,
                          GLOBAL float* parts) {
  const int index = split - split_of(query.first, window);
  Target target;
  target.is_wanted = query.last >= 0 && index >= 0 && split <= split_of(query.last, window);
  target.is_first = n_parts > 1 || index == 0 || !target.is_wanted;
  target.part = parts + (target.is_wanted ? ((u64)query.index * n_parts + (n_parts > 1 ? index : 0)) * PART_FLOATS : 0);
  target.merge =
      merge_softmax(target.is_first ? NO_PEAK : target.part[0], target.is_first ? 0.0f : target.part[1], peak, total);
  return target;
}

DEVICE void publish_softmax(Target target) {
  if (!target.is_wanted) return;
  target.part[0] = target.merge.peak;
  target.part[1] = target.merge.total;
}

DEVICE void publish_value(Target target, int column, float value) {
  if (target.is_wanted)
    target.part[4 + column] = merge_value(target.merge, target.is_first ? 0.0f : target.part[4 + column], value);
}
