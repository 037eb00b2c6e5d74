// Attention on half-float matrix instructions, for heads of 64, 128 or 256, at every width.
//
// Positions lie on the 16-wide side of the instruction and queries on the 8-wide side, in TILES tiles, so
// that one row's query heads fill a tile. The cache goes to shared memory as it is, 64 positions at a time,
// and is decoded in registers once for all queries. For the scores the four warps share out the positions,
// and for the values the columns.
//
// Shared memory limits how many groups a multiprocessor holds, so lowering/attention_memory.py sets two macros that
// save some. Neither changes a sum. With IS_PIPELINED the values load during the scores, and the next keys during the
// values. Without it they come only as far as L2 then, and take turns in one buffer. The first HELD_FRAGMENTS of the
// queries stay in registers.

#define THREADS 128
#define POSITIONS 64
#define QUERIES (8 * TILES)
#define OCTETS (HEAD_SIZE / 32)        // runs of 8 columns that a lane holds of a key
#define LANE_COLUMNS (HEAD_SIZE / 32)  // that a lane holds of a value
#define COLUMN_TILES (LANE_COLUMNS / 2)
// The four t take turns along a key, 16 bytes each where it has that many.
#define TURN_OCTETS (16 / LOADED_BITS < OCTETS ? 16 / LOADED_BITS : OCTETS)
// A head is copied in pieces of 16 bytes, or in seven smaller ones where it is not padded to those.
#define PIECE_WORDS (ALIGNMENT == 16 ? 4 : HEAD_SIZE / 64)
#define HEAD_PIECES(bits) (HEAD_WORDS(bits) / PIECE_WORDS)
#define STRIDE(bits) ((HEAD_WORDS(bits) + 3) / 4 | 1)  // odd, so that a warp's reads fall in separate banks
#define VALUES_START (IS_PIPELINED ? POSITIONS * STRIDE(KEY_BITS) : 0)
#define WIDER_BITS (KEY_BITS > VALUE_BITS ? KEY_BITS : VALUE_BITS)

#if PIECE_WORDS == 4
typedef uint4 Piece;
#elif PIECE_WORDS == 2
typedef uint2 Piece;
#else
typedef u32 Piece;
#endif

// What the warps tell one another about a query. Its 36 words also spread eight queries over the banks.
struct Exchange {
  u32 weights[32];  // [t][warp][2]: the warp's positions 2t + i and 2t + i + 8, as a pair
  float4 peaks;     // of each warp's positions
};

// The queries are in fragments, [tile][octet], and scaled for a softmax in base 2.
struct Staged {
  uint4 cells[VALUES_START + POSITIONS * STRIDE(IS_PIPELINED ? VALUE_BITS : WIDER_BITS)];
  uint4 queries[TILES * OCTETS - HELD_FRAGMENTS][32];
  Exchange exchanges[QUERIES];
  Query table[QUERIES];
};

struct HeldQueries {
  uint4 fragments[HELD_FRAGMENTS + !HELD_FRAGMENTS];  // an array may not be empty
};

// A lane's share of the softmaxes of queries 2t and 2t + 1 of each tile. A total is the sum for a column of ones.
struct Softmax {
  float peaks[TILES][2], totals[TILES][4], sums[TILES][COLUMN_TILES][4];
};

DEVICE int first_column_of(int octet) {
  return 8 * ((octet / TURN_OCTETS * 4 + LANE % 4) * TURN_OCTETS + octet % TURN_OCTETS);
}

// The lane scores this one of its warp's 16 positions, and the one 8 later. Neighbours are 4 apart, for the banks.
DEVICE int scored_position() { return LANE / 4 % 2 * 4 + LANE / 8; }

DEVICE uint4 load_fragment(const Arguments& args, const Staged& staged, int fragment) {
  const Query query = staged.table[fragment / OCTETS * 8 + LANE / 4];
  float x[8] = {};
  UNROLL for (int j = 0; j < 8; j += 4) {
    if (query.last >= 0)
      load_floats(args.queries + (u64)query.index * HEAD_SIZE + first_column_of(fragment % OCTETS) + j, x + j);
  }
  u32 pairs[4];
  UNROLL for (int j = 0; j < 4; ++j) {
    pairs[j] = pack_halves(x[paired_column(j, 0)] * LOG2_E, x[paired_column(j, 1)] * LOG2_E);
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

DEVICE HeldQueries stage_queries(const Arguments& args, Run run, Staged& staged) {
  BARRIER();
  if (THREAD < QUERIES) staged.table[THREAD] = find_query(args, run, THREAD);
  BARRIER();
  _Pragma("unroll 2") for (int i = HELD_FRAGMENTS + SUBGROUP; i < TILES * OCTETS; i += THREADS / 32) {
    staged.queries[i - HELD_FRAGMENTS][LANE] = load_fragment(args, staged, i);
  }
  HeldQueries held = {};
  UNROLL for (int i = 0; i < HELD_FRAGMENTS; ++i) held.fragments[i] = load_fragment(args, staged, i);
  return held;
}

// Four threads copy a position, and each does so for two.
struct Sources {
  const Piece* keys[2];
};

// A position that the run does not see may hold anything. The nearest that it does see is read in its place.
DEVICE Sources find_sources(const Arguments& args, Run run, int start, int first_cell) {
  Sources sources;
  UNROLL for (int i = 0; i < 2; ++i) {
    const int position = max(run.first_position, min(start + 32 * i + THREAD / 4, run.last_position));
    sources.keys[i] =
        (const Piece*)key_in_cell(args.cache, run.slot, first_cell + position - start, GROUP_Y) + THREAD % 4;
  }
  return sources;
}

template <int Bits>
DEVICE void stage_heads(uint4* to, Sources sources, int offset) {
  UNROLL for (int i = 0; i < 2; ++i) {
    UNROLL for (int piece = 0; piece < HEAD_PIECES(Bits); piece += 4) {
      if (piece + 4 > HEAD_PIECES(Bits) && piece + THREAD % 4 >= HEAD_PIECES(Bits)) break;
      copy_async((Piece*)(to + (32 * i + THREAD / 4) * STRIDE(Bits)) + THREAD % 4 + piece,
                 sources.keys[i] + offset + piece);
    }
  }
}

// The four threads of a position ask for 64 bytes each.
template <int Bits>
DEVICE void prefetch_heads(Sources sources, int offset) {
  UNROLL for (int i = 0; i < 2; ++i) {
    const u32* head = (const u32*)(sources.keys[i] - THREAD % 4 + offset);
    UNROLL for (int word = 0; word < HEAD_WORDS(Bits); word += 64) {
      prefetch_l2(head + min(word + THREAD % 4 * 16, HEAD_WORDS(Bits) - 1));
    }
  }
}

DEVICE void score_keys(const Staged& staged, const HeldQueries& held, float (&scores)[TILES][4]) {
  UNROLL for (int turn = 0; turn < OCTETS; turn += TURN_OCTETS) {
    KeyRun keys[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      const u8* key = (const u8*)(staged.cells + (16 * SUBGROUP + scored_position() + 8 * h) * STRIDE(KEY_BITS));
      load_key<TURN_OCTETS>(key, first_column_of(turn), keys[h]);
    }
    UNROLL for (int octet = 0; octet < TURN_OCTETS; ++octet) {
      u32 k[2][4];
      UNROLL for (int h = 0; h < 2; ++h) decode_key(keys[h], octet, k[h]);
      const u32 a[8] = {k[0][0], k[1][0], k[0][1], k[1][1], k[0][2], k[1][2], k[0][3], k[1][3]};
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const int i = tile * OCTETS + turn + octet;
        const uint4 q = i < HELD_FRAGMENTS ? held.fragments[i] : staged.queries[i - HELD_FRAGMENTS][LANE];
        const u32 b[4] = {q.x, q.y, q.z, q.w};
        multiply_half(scores[tile], a, b);
        multiply_half(scores[tile], a + 4, b + 2);
      }
    }
  }
}

// Of scores[tile][i], and of every other fragment's element i.
DEVICE int query_of(int tile, int i) { return 8 * tile + LANE % 4 * 2 + i % 2; }

DEVICE void mask_scores(const Staged& staged, int start, float (&scores)[TILES][4]) {
  UNROLL for (int i = 0; i < 4 * TILES; ++i) {
    const int position = start + 16 * SUBGROUP + scored_position() + i % 4 / 2 * 8;
    if (!sees(staged.table[query_of(i / 4, i)], position)) scores[i / 4][i % 4] = -INFINITE;
  }
}

// The first shuffle gives each of a lane's two queries to half of the g, so the others serve both at once.
DEVICE void share_peaks(Staged& staged, const float (&scores)[TILES][4]) {
  const bool is_odd = LANE / 4 % 2;
  UNROLL for (int tile = 0; tile < TILES; ++tile) {
    const float even = fmax(scores[tile][0], scores[tile][2]), odd = fmax(scores[tile][1], scores[tile][3]);
    float peak = fmax(is_odd ? odd : even, __shfl_xor_sync(~0u, is_odd ? even : odd, 4));
    UNROLL for (int stride = 8; stride < 32; stride *= 2) peak = fmax(peak, __shfl_xor_sync(~0u, peak, stride));
    if (LANE < 8) (&staged.exchanges[query_of(tile, is_odd)].peaks.x)[SUBGROUP] = ceil(peak);
  }
}

DEVICE void weigh_scores(Staged& staged, const float (&scores)[TILES][4], Softmax& softmax) {
  UNROLL for (int tile = 0; tile < TILES; ++tile) {
    float peaks[2];
    UNROLL for (int h = 0; h < 2; ++h) {
      Exchange& exchange = staged.exchanges[query_of(tile, h)];
      const float4 all = exchange.peaks;
      peaks[h] = fmax(softmax.peaks[tile][h], fmax(fmax(all.x, all.y), fmax(all.z, all.w)));
      exchange.weights[scored_position() / 2 * 8 + 2 * SUBGROUP + scored_position() % 2] =
          pack_halves(quick_exp2(scores[tile][h] - peaks[h]), quick_exp2(scores[tile][2 + h] - peaks[h]));
    }
    if (!__any_sync(~0u, peaks[0] != softmax.peaks[tile][0] || peaks[1] != softmax.peaks[tile][1])) continue;
    UNROLL for (int h = 0; h < 2; ++h) {
      const float decay = share_of(softmax.peaks[tile][h] - peaks[h]);
      UNROLL for (int i = 0; i < LANE_COLUMNS; ++i) softmax.sums[tile][i / 2][i % 2 * 2 + h] *= decay;
      softmax.totals[tile][h] *= decay;
      softmax.peaks[tile][h] = peaks[h];
    }
  }
}

// The lane's column i is half i % 2 of column tile i / 2.
DEVICE void add_values(const Staged& staged, Softmax& softmax) {
  const u32 ones[4] = {HALVES_ONE, 0, HALVES_ONE, 0};
  UNROLL for (int step = 0; step < POSITIONS / 16; ++step) {
    u32 v[2][8];
    UNROLL for (int i = 0; i < 2; ++i) {
      const uint4* low = staged.cells + VALUES_START + (16 * step + LANE % 4 * 2 + i) * STRIDE(VALUE_BITS);
      decode_values<LANE_COLUMNS>((const u8*)low, (const u8*)(low + 8 * STRIDE(VALUE_BITS)), THREAD / 4 * LANE_COLUMNS,
                                  v[i]);
    }
    UNROLL for (int tile = 0; tile < TILES; ++tile) {
      u32 weights[2];
      load_bytes<8>((const u8*)&staged.exchanges[8 * tile + LANE / 4].weights[LANE % 4 * 8 + 2 * step], weights);
      UNROLL for (int i = 0; i < LANE_COLUMNS; i += 2) {
        const u32 a[4] = {v[0][i], v[0][i + 1], v[1][i], v[1][i + 1]};
        multiply_half(softmax.sums[tile][i / 2], a, weights);
      }
      multiply_half(softmax.totals[tile], ones, weights);
    }
  }
}

// Each warp has a slice of the part to itself.
DEVICE void publish(const Arguments& args, const Staged& staged, int split, const Softmax& softmax) {
  UNROLL for (int i = 0; i < 2 * TILES; ++i) {
    const int tile = i / 2, h = i % 2;
    const Target target = find_target(args, staged.table[query_of(tile, h)], split, SUBGROUP, softmax.peaks[tile][h],
                                      softmax.totals[tile][h]);
    __syncwarp();
    if (!target.is_wanted) continue;
    if (LANE < 4) publish_softmax(target);
    float2* values = (float2*)(target.part + 4 + LANE / 4 * LANE_COLUMNS);
    float2 old[COLUMN_TILES];
    UNROLL for (int j = 0; j < COLUMN_TILES; ++j) old[j] = target.is_first ? float2{0.0f, 0.0f} : values[j];
    UNROLL for (int j = 0; j < COLUMN_TILES; ++j) {
      values[j] = {merge_value(target.merge, old[j].x, softmax.sums[tile][j][h]),
                   merge_value(target.merge, old[j].y, softmax.sums[tile][j][2 + h])};
    }
  }
}

DEVICE void attend_run(const Arguments& args, Run run, Staged& staged) {
  // Every query of the run sees the positions between these two.
  const int all_first = first_seen(args, run.end_row - 1), all_last = last_seen(args, run.first_row);
  const int end = min(split_start(run.end_split, args.window), run.last_position + 1);
  int start = max(split_start(run.first_split, args.window), run.first_position & -POSITIONS);
  int cell = start % args.cache.n_cells;
  const HeldQueries held = stage_queries(args, run, staged);
  Sources sources = find_sources(args, run, start, cell);
  stage_heads<KEY_BITS>(staged.cells, sources, 0);
  commit_copies();

  NO_UNROLL for (int split = run.first_split; split < run.end_split; ++split) {
    Softmax softmax = {};
    UNROLL for (int i = 0; i < 2 * TILES; ++i) softmax.peaks[i / 2][i % 2] = NO_PEAK;
    NO_UNROLL for (const int split_end = min(split_start(split + 1, args.window), end); start < split_end;
                   start += POSITIONS) {
      const auto stage_values = [&] {
        stage_heads<VALUE_BITS>(staged.cells + VALUES_START, sources, HEAD_PIECES(KEY_BITS));
        commit_copies();
      };
      const bool has_next = start + POSITIONS < end;
      await_copies<0>();
      BARRIER();
      IS_PIPELINED ? stage_values() : prefetch_heads<VALUE_BITS>(sources, HEAD_PIECES(KEY_BITS));
      float scores[TILES][4] = {};
      score_keys(staged, held, scores);
      if (start < all_first || start + POSITIONS - 1 > all_last) mask_scores(staged, start, scores);
      share_peaks(staged, scores);
      BARRIER();
      if (!IS_PIPELINED) stage_values();
      cell = cell + POSITIONS == args.cache.n_cells ? 0 : cell + POSITIONS;
      if (has_next) {
        sources = find_sources(args, run, start + POSITIONS, cell);
        IS_PIPELINED ? stage_heads<KEY_BITS>(staged.cells, sources, 0) : prefetch_heads<KEY_BITS>(sources, 0);
      }
      commit_copies();
      weigh_scores(staged, scores, softmax);
      await_copies<1>();
      BARRIER();
      add_values(staged, softmax);
      if (IS_PIPELINED) continue;
      BARRIER();
      if (has_next) stage_heads<KEY_BITS>(staged.cells, sources, 0);
      commit_copies();
    }
    publish(args, staged, split, softmax);
  }
}

// Shared: a Staged.
EAGER_KERNEL(attention, THREADS, RESIDENT_GROUPS) {
  const int end_row = END_ROW;
  await_inputs();
  release_next_kernel();
  for (int row = FIRST_QUERY / N_SHARING; row < end_row;) {
    const Run run = find_run(args, row, end_row);
    row = run.end_row;
    if (run.first_split < run.end_split) attend_run(args, run, *SHARED(Staged));
  }
}
