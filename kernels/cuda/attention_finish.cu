// The end of attention. A group is one warp, and merges one slice of one query's parts, a lane two columns. The
// rotation needs the whole head, so the last of a query's groups to finish does that, and the gate.

#define LANE_VALUES (HEAD_SIZE / 32)

// A lane's two columns of a softmax in progress.
struct Columns {
  float2 softmax, values;  // the first is the peak and the total
};

DEVICE Columns merge_columns(Columns old, Columns own) {
  const Merge merge = merge_softmax(old.softmax.x, old.softmax.y, own.softmax.x, own.softmax.y);
  return {{merge.peak, merge.total},
          {merge_value(merge, old.values.x, own.values.x), merge_value(merge, old.values.y, own.values.y)}};
}

DEVICE Columns merge_parts(Parts parts) {
  Columns merged = {{NO_PEAK, 0.0f}, {0.0f, 0.0f}};
  const float* part = parts.first;
  _Pragma("unroll 16") for (int i = 0; i < parts.count; ++i, part += PART_FLOATS) {
    merged = merge_columns(merged, {*(const float2*)part, ((const float2*)(part + 4))[LANE]});
  }
  return merged;
}

DEVICE void merge_slice(const Arguments& args, Query query, int row, float* head) {
  Columns merged = merge_parts(main_parts(args, query, GROUP_Z));
  if (args.n_recent_parts) merged = merge_columns(merged, merge_parts(recent_parts(args, query, row, GROUP_Z)));
  const float total = merged.softmax.y;
  ((float2*)(head + GROUP_Z * SLICE_COLUMNS))[LANE] = {merged.values.x / total, merged.values.y / total};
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
  const bool is_live = row < *args.n_rows;
  const Query query = query_at(args, row, GROUP_X, is_live);
  await_inputs();
  release_next_kernel();
  if (!is_live) return;
  float* head = args.out + (u64)query.index * HEAD_SIZE;
  if (2 * LANE < SLICE_COLUMNS) merge_slice(args, query, row, head);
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
