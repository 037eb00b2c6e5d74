// What the attention kernels share: the splits, and the one way in which their results merge.
//
// A group takes one KV head and a tile of queries, counted along [row][query head of that KV head],
// so it reads each cached row once for all of them. For each split it folds tiles of positions into a
// fresh softmax, and then publishes that. In a narrow batch a group takes one split and fills a part
// of its own. In a wide one it takes many, and merges each into part 0. A second kernel merges
// whatever parts there are. The merges are the same, in the same order, so the bits are too.
//
// With a recent ring the kernel runs twice, each time with parts of its own: once on the ring, and once on the main
// cache up to the ring's edge. The second kernel merges each set of parts, and then the two results.

// A part is a softmax in progress, in PART_SLICES runs of columns. Each run is the peak and the total,
// two unused floats, then its weighted values.
#define SLICE_COLUMNS (PADDED_SIZE / PART_SLICES)
#define SLICE_FLOATS (4 + SLICE_COLUMNS)
#define PART_FLOATS (PART_SLICES * SLICE_FLOATS)
#define NO_PEAK -1e30f

// As backends/recent_ring.py defines it.
DEVICE int recent_start(int position) { return max(0, position - 128) & -64; }

// The first position that a row reads in this launch. `KvShape` in backends/ops.py defines the window.
DEVICE int first_seen(const Arguments args, int row) {
  if (args.reach == RECENT_POSITIONS) return recent_start(args.positions[row]);
  return args.window ? max(0, args.positions[row] + 1 - args.window) : 0;
}

// The last, which is -1 if the ring has all that the row reads.
DEVICE int last_seen(const Arguments args, int row) {
  return args.reach == OLDER_POSITIONS ? recent_start(args.positions[row]) - 1 : args.lasts[row];
}

// 64 splits are FIRST_SPLIT wide, and then come 32 to each doubling. Under a window all are twice as wide as that.
DEVICE int split_of(int position, int window) {
  if (window) return position / (2 * FIRST_SPLIT);
  int level = 0;
  while (position >> level >= 64 * FIRST_SPLIT) ++level;
  return 32 * level + (position >> level) / FIRST_SPLIT;
}

DEVICE int split_after(int last, int window) { return last < 0 ? 0 : split_of(last, window) + 1; }

DEVICE int split_start(int split, int window) {
  return FIRST_SPLIT * (window ? 2 * split : split < 64 ? split : (32 + split % 32) << (split / 32 - 1));
}

// This group's queries, counted along [row][query head of its KV head], and the row after their last.
#define N_SHARING (args.n_heads / args.cache.n_heads)
#define FIRST_QUERY (args.first_row * N_SHARING + GROUP_X * args.group_queries)
#define END_ROW min(min(*args.n_rows, args.end_row), ceil_div(FIRST_QUERY + args.group_queries, N_SHARING))

// The group's rows that belong to one sequence, the positions that they see, and the splits that it takes of those.
typedef struct {
  int first_row, end_row, slot, first_position, last_position, first_split, end_split;
} Run;

DEVICE Run find_run(const Arguments args, int row, int end_row) {
  Run run;
  run.first_row = run.end_row = row;
  run.slot = args.slots[row];
  while (run.end_row < end_row && args.slots[run.end_row] == run.slot) ++run.end_row;
  run.first_position = first_seen(args, row);
  run.last_position = last_seen(args, run.end_row - 1);
  // The last splits are the widest, so they start first. A launch may be sized for more splits than the run has,
  // and the groups that are left over come last and take none.
  const int first = split_of(run.first_position, args.window), end = split_after(run.last_position, args.window);
  run.first_split = args.n_parts > 1 ? end - 1 - GROUP_Z : first + args.first_split;
  run.end_split = run.first_split < first ? run.first_split : min(run.first_split + args.n_splits, end);
  return run;
}

// One query. If it is outside the run, it sees no position and no split.
typedef struct {
  int index;  // along [row][query head]
  int first, last, first_split, end_split;
} Query;

DEVICE Query query_at(const Arguments args, int row, int head, bool is_live) {
  Query query;
  query.index = row * args.n_heads + head;
  query.first = is_live ? first_seen(args, row) : 0;
  query.last = is_live ? last_seen(args, row) : -1;
  query.first_split = split_of(query.first, args.window);
  query.end_split = split_after(query.last, args.window);
  return query;
}

DEVICE Query find_query(const Arguments args, Run run, int in_group) {
  const int row = (FIRST_QUERY + in_group) / N_SHARING,
            head = GROUP_Y * N_SHARING + (FIRST_QUERY + in_group) % N_SHARING;
  return query_at(args, row, head, in_group < args.group_queries && row >= run.first_row && row < run.end_row);
}

DEVICE GLOBAL float* part_of(const Arguments args, Query query, int part, int slice) {
  return args.parts + ((u64)(query.index - args.first_row * args.n_heads) * args.n_parts + part) * PART_FLOATS +
         slice * SLICE_FLOATS;
}

// One slice of a query's parts, which are PART_FLOATS apart, for the kernel that finishes.
typedef struct {
  GLOBAL const float* first;
  int count;
} Parts;

DEVICE Parts main_parts(const Arguments args, Query query, int slice) {
  const Parts parts = {part_of(args, query, 0, slice), min(args.n_parts, query.end_split - query.first_split)};
  return parts;
}

// The ring's launch takes every row at once, and its splits are those of a window.
DEVICE Parts recent_parts(const Arguments args, Query query, int row, int slice) {
  const int position = args.positions[row], n_splits = split_after(position, 1) - split_of(recent_start(position), 1);
  const Parts parts = {args.recent_parts + (u64)query.index * args.n_recent_parts * PART_FLOATS + slice * SLICE_FLOATS,
                       min(args.n_recent_parts, n_splits)};
  return parts;
}

DEVICE bool sees(Query query, int position) { return position >= query.first && position <= query.last; }

typedef struct {
  float peak, total, old_share, new_share;
} Merge;

// What a softmax counts for beside one whose peak is higher by -gap.
DEVICE float share_of(float gap) {
#if WHOLE_PEAKS
  // Scores are in base 2 and peaks are integers, so this is exact. The sum leaves gap + 127 in the low bits.
  return as_float(as_uint(fmax(gap, -127.0f) + (ORIGIN + 127.0f)) << 23);
#else
  return exponential(gap);
#endif
}

DEVICE Merge merge_softmax(float old_peak, float old_total, float peak, float total) {
  Merge merge;
  merge.peak = fmax(old_peak, peak);
  merge.old_share = share_of(old_peak - merge.peak);
  merge.new_share = share_of(peak - merge.peak);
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
DEVICE Target find_target(const Arguments args, Query query, int split, int slice, float peak, float total) {
  const int index = split - query.first_split;
  Target target;
  target.is_wanted = index >= 0 && split < query.end_split;
  target.is_first = args.n_parts > 1 || index == 0 || !target.is_wanted;
  target.part = target.is_wanted ? part_of(args, query, args.n_parts > 1 ? index : 0, slice) : args.parts;
  target.merge =
      merge_softmax(target.is_first ? NO_PEAK : target.part[0], target.is_first ? 0.0f : target.part[1], peak, total);
  return target;
}

DEVICE void publish_softmax(Target target) {
  if (!target.is_wanted) return;
  target.part[0] = target.merge.peak;
  target.part[1] = target.merge.total;
}

// The end: the value in a column of a query's output, once its parts are merged and rotated back.
DEVICE void store_gated(const Arguments args, Query query, int column, float value) {
  const u64 at = (u64)query.index * HEAD_SIZE;
  args.out[at + column] = args.gates ? value * sigmoid(args.gates[2 * at + HEAD_SIZE + column]) : value;
}
