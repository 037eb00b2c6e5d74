// The end of attention. A group is one warp, and merges one slice of one query's parts, a lane two columns. The
// rotation needs the whole head, so the last of a query's groups to finish does that, and the gate.

#define LANE_VALUES (HEAD_SIZE / 32)

DEVICE void merge_slice(const Arguments& args, Query query, float* head) {
  const float* part = part_of(args, query, 0, GROUP_Z);
  const int n_parts = min(args.n_parts, query.end_split - query.first_split);
  float peak = NO_PEAK, total = 0.0f;
  float2 values = {0.0f, 0.0f};
  _Pragma("unroll 16") for (int i = 0; i < n_parts; ++i, part += PART_FLOATS) {
    const float2 softmax = *(const float2*)part, own = ((const float2*)(part + 4))[LANE];
    const Merge merge = merge_softmax(peak, total, softmax.x, softmax.y);
    peak = merge.peak;
    total = merge.total;
    values = {merge_value(merge, values.x, own.x), merge_value(merge, values.y, own.y)};
  }
  ((float2*)(head + GROUP_Z * SLICE_COLUMNS))[LANE] = {values.x / total, values.y / total};
}

// Whether every other slice of the query is stored, where this group can see it.
DEVICE bool is_last_slice(int* counter) {
  __threadfence();
  __syncwarp();
  const bool is_last = __any_sync(~0u, LANE == 0 && INCREMENT(counter) == PART_SLICES - 1);
  if (is_last && LANE == 0) *counter = 0;
  __threadfence();
  return is_last;
}

EAGER_KERNEL(attention_finish, 32, 1) {
  const int row = args.first_row + GROUP_Y;
  const Query query = query_at(args, row, GROUP_X, row < *args.n_rows);
  await_inputs();
  release_next_kernel();
  if (query.last < 0) return;
  float* head = args.out + (u64)query.index * HEAD_SIZE;
  if (2 * LANE < SLICE_COLUMNS) merge_slice(args, query, head);
  if (!is_last_slice(args.counters + query.index)) return;

  float x[LANE_VALUES];
  UNROLL for (int i = 0; i < LANE_VALUES; ++i) x[i] = ((const volatile float*)head)[32 * i + LANE];
  UNROLL for (int stride = 1; stride < (ROTATION_SIZE(VALUE_BITS)); stride *= 2) {
    UNROLL for (int i = 0; i < LANE_VALUES; ++i) {
      const int partner = i ^ stride / 32;
      if (stride < 32) x[i] = butterfly(x[i], stride);
      if (partner > i) {
        const float sum = x[i] + x[partner];
        x[partner] = x[i] - x[partner], x[i] = sum;
      }
    }
  }
  const float scale = ROTATION_SIZE(VALUE_BITS) ? 1.0f / sqrt((float)HEAD_SIZE) : 1.0f;
  UNROLL for (int i = 0; i < LANE_VALUES; ++i) store_gated(args, query, 32 * i + LANE, x[i] * scale);
}
