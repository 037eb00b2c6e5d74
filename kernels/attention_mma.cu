// Attention on half-float matrix instructions. Each warp holds 16 queries and their sums. The whole
// group decodes 32 positions into shared memory, keys and then values, so in a narrow batch the warps
// without a query still share the reading.

#define THREADS 128
#define TILE 32
#define STRIDE (PADDED_SIZE + 8)  // in half floats; the padding spreads 8 rows over all banks

#if __CUDA_ARCH__ >= 800
#define STAGE_UNROLL _Pragma("unroll 4")
#else
#define STAGE_UNROLL _Pragma("unroll 2")  // with more loads in flight, Turing spills
#endif

DEVICE u32 pack_halves(float low, float high) { return float_to_half(low) | float_to_half(high) << 16; }

// Positions outside [first, last] become zeros, so that nothing stale reaches a sum.
DEVICE void stage_tile(int bits, int word_offset, u16* staged, int slot, int start, int first, int last,
                       CACHE_PARAMETERS) {
  BARRIER();
  STAGE_UNROLL for (int i = THREAD; i < TILE * PADDED_SIZE / 8; i += THREADS) {
    const int row = i / (PADDED_SIZE / 8), column = i % (PADDED_SIZE / 8) * 8;
    float x[8] = {};
    if (start + row >= first && start + row <= last) {
      read_eight(bits, key_of(slot, start + row, GROUP_Y, CACHE_ARGUMENTS) + word_offset, column, x);
    }
    *(uint4*)(staged + row * STRIDE + column) =
        uint4{pack_halves(x[0], x[1]), pack_halves(x[2], x[3]), pack_halves(x[4], x[5]), pack_halves(x[6], x[7])};
  }
  BARRIER();
}

// The row that this lane names to load 16 x 16 as four matrices: down then across, or across then down.
DEVICE int down_first() { return THREAD % 16 * STRIDE + THREAD % 32 / 16 * 8; }
DEVICE int across_first() { return (THREAD % 8 + THREAD % 32 / 16 * 8) * STRIDE + THREAD % 16 / 8 * 8; }

// This lane's share of its warp's softmaxes: queries g and g + 8 are the halves 0 and 1.
struct Softmax {
  float peaks[2], totals[2];
  float sums[PADDED_SIZE / 8][4];
};

DEVICE void score_tile(const u16* queries, const u16* keys, float (&scores)[TILE / 8][4]) {
  _Pragma("unroll 4") for (int column = 0; column < PADDED_SIZE; column += 16) {
    u32 q[4], k[4];
    load_matrices(q, queries + down_first() + column);
    UNROLL for (int pair = 0; pair < TILE / 16; ++pair) {
      load_matrices(k, keys + 16 * pair * STRIDE + across_first() + column);
      multiply_half(scores[2 * pair], q, k);
      multiply_half(scores[2 * pair + 1], q, k + 2);
    }
  }
}

// Turns scores into weights, laid out as the left operand of the product with the values.
DEVICE void update_softmax(Softmax& softmax, const Query* own, int start, float (&scores)[TILE / 8][4], u32* weights) {
  UNROLL for (int h = 0; h < 2; ++h) {
    float peak = softmax.peaks[h], total = 0.0f;
    UNROLL for (int i = 0; i < TILE / 4; ++i) {
      float& score = scores[i / 2][2 * h + i % 2];
      if (!sees(own[h], start + i / 2 * 8 + THREAD % 4 * 2 + i % 2)) score = -INFINITE;
      peak = fmax(peak, score);
    }
    UNROLL for (int stride = 1; stride < 4; stride *= 2) peak = fmax(peak, __shfl_xor_sync(~0u, peak, stride));
    UNROLL for (int n = 0; n < TILE / 8; ++n) {
      const u32 pair = pack_halves(exponential(scores[n][2 * h] - peak), exponential(scores[n][2 * h + 1] - peak));
      weights[2 * n + h] = pair;
      total += half_to_float(pair) + half_to_float(pair >> 16);
    }
    UNROLL for (int stride = 1; stride < 4; stride *= 2) total += __shfl_xor_sync(~0u, total, stride);
    const float decay = exponential(softmax.peaks[h] - peak);
    softmax.peaks[h] = peak;
    softmax.totals[h] = fma(softmax.totals[h], decay, total);
    UNROLL for (int i = 0; i < PADDED_SIZE / 4; ++i) softmax.sums[i / 2][2 * h + i % 2] *= decay;
  }
}

DEVICE void add_values(Softmax& softmax, const u32* weights, const u16* values) {
  UNROLL for (int k = 0; k < TILE / 16; ++k) {
    UNROLL for (int n = 0; n < PADDED_SIZE / 8; n += 2) {
      u32 v[4];
      load_matrices_transposed(v, values + 16 * k * STRIDE + down_first() + 8 * n);
      multiply_half(softmax.sums[n], weights + 4 * k, v);
      multiply_half(softmax.sums[n + 1], weights + 4 * k, v + 2);
    }
  }
}

// The first `n_warps` warps have queries. Shared: (TILE + 16 n_warps) * STRIDE half floats.
KERNEL(THREADS) attention_mma(ATTENTION_PARAMETERS, int n_warps) {
  u16* staged = SHARED(u16);
  u16* own_queries = staged + (TILE + 16 * min(SUBGROUP, n_warps - 1)) * STRIDE;
  const int n_sharing = n_heads / n_kv_heads, first_query = GROUP_X * 16 * n_warps;
  const int end_row = min(*n_rows, ceil_div(first_query + 16 * n_warps, n_sharing));
  const bool has_queries = SUBGROUP < n_warps;

  for (int row = first_query / n_sharing; row < end_row;) {
    const Run run = find_run(row, end_row, positions, lasts, slots, window, first_split, n_splits);
    row = run.end_row;
    if (run.first_split >= run.end_split) continue;
    const int first = first_position(positions[run.first_row], window);
    Query own[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      const int in_warp = THREAD % 32 / 4 + 8 * h;
      own[h] = find_query(first_query + 16 * SUBGROUP + in_warp, run, positions, lasts, n_heads, n_kv_heads, window);
      for (int column = THREAD % 4; column < (has_queries ? PADDED_SIZE : 0); column += 4) {
        const bool is_live = own[h].last >= 0 && column < HEAD_SIZE;
        own_queries[in_warp * STRIDE + column] =
            (u16)float_to_half(is_live ? queries[(u64)own[h].index * HEAD_SIZE + column] : 0.0f);
      }
    }

    for (int split = run.first_split; split < run.end_split; ++split) {
      Softmax softmax = {{NO_PEAK, NO_PEAK}, {}, {}};
      const int end = min(split_start(split + 1, window), run.last_position + 1);
      for (int start = split_start(split, window); start < end; start += TILE) {
        u32 weights[TILE / 4] = {};
        stage_tile(KEY_BITS, 0, staged, run.slot, start, first, run.last_position, CACHE_ARGUMENTS);
        if (has_queries) {
          float scores[TILE / 8][4] = {};
          score_tile(own_queries, staged, scores);
          update_softmax(softmax, own, start, scores, weights);
        }
        stage_tile(VALUE_BITS, HEAD_WORDS(KEY_BITS), staged, run.slot, start, first, run.last_position,
                   CACHE_ARGUMENTS);
        if (has_queries) add_values(softmax, weights, staged);
      }
      if (!has_queries) continue;
      UNROLL for (int h = 0; h < 2; ++h) {
        const Target target = find_target(own[h], split, softmax.peaks[h], softmax.totals[h], window, n_parts, parts);
        __syncwarp();
        if (THREAD % 4 == 0) publish_softmax(target);
        UNROLL for (int i = 0; i < PADDED_SIZE / 4; ++i) {
          publish_value(target, i / 2 * 8 + THREAD % 4 * 2 + i % 2, softmax.sums[i / 2][2 * h + i % 2]);
        }
      }
    }
  }
}
