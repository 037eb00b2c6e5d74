// Products for many rows, which are bound by arithmetic.
//
// A warp takes PANELS panels and the group's 64 rows, so it decodes a weight once for 8 instructions.
// The group copies activations into a ring of STAGES blocks, all but one ahead, with one barrier a block. A piece
// of weights is asked into L2 a piece ahead, and loads into the registers of the last as that one ends.
// Under SWIGLU the second half of the warps take the second matrix.

#define THREADS 128
// Three groups of the medium kernel fit a multiprocessor's registers, and with three stages its shared memory too.
#define RESIDENT_GROUPS (PANELS == 1 && GROUP_SIZE == 128 ? 3 : 2)
#define STAGES (RESIDENT_GROUPS == 3 ? 3 : 4)
#define TILES 8
#define ROWS (8 * TILES)
#define GROUP_PANELS (THREADS / 32 * PANELS)
#define TOTALS_STRIDE (16 * GROUP_PANELS + 4)  // the padding spreads a fragment over the banks

// One stage, or with `exists` false an empty batch of copies. Both pointers are to this thread's first quad.
DEVICE void stage_block(uint4* to, const uint4* from, bool exists) {
  UNROLL for (int i = 0; i < STAGE_QUADS; i += THREADS) {
    if (exists && (i + THREADS <= STAGE_QUADS || THREAD < STAGE_QUADS - i)) copy_async(to + i, from + i);
  }
  commit_copies();
}

// Through shared memory, so that whole rows go out together and a gate meets its partner.
DEVICE void store_totals(const Arguments& args, Share share, int n_outputs, int first_row, int n_live,
                         const float (&totals)[TILES][PANELS][4]) {
  float* gathered = SHARED(float);
  BARRIER();
  UNROLL for (int tile = 0; tile < TILES; ++tile) {
    UNROLL for (int i = 0; i < 4 * PANELS; ++i) {
      gathered[row_of(tile, i % 4) * TOTALS_STRIDE + 16 * (SUBGROUP * PANELS + i / 4) + panel_row_of(i % 4)] =
          totals[tile][i / 4][i % 4];
    }
  }
  BARRIER();
  const int output = 16 * share.first_panel + THREAD % n_outputs, step = THREADS / n_outputs;
  if (output >= share.matrix.n_outputs) return;
  float* out = share.matrix.out + (u64)first_row * share.matrix.n_outputs + output;
  for (int first = THREAD / n_outputs; first < n_live; first += 4 * step) {
    float others[4] = {};  // so that the loads go out together
    UNROLL for (int i = 0, row = first; i < 4; ++i, row += step) {
      if (row < n_live && reads_output(args)) others[i] = out[(u64)row * share.matrix.n_outputs];
    }
    UNROLL for (int i = 0, row = first; i < 4; ++i, row += step) {
      if (row >= n_live) break;
      const float* own = gathered + row * TOTALS_STRIDE + THREAD % n_outputs;
      out[(u64)row * share.matrix.n_outputs] =
          finish_output(args, share.matrix, output, own[0], args.epilogue == SWIGLU ? own[n_outputs] : others[i]);
    }
  }
}

// Shared: STAGES * STAGE_QUADS quads, which also hold the ROWS * TOTALS_STRIDE floats of the result.
#if PANELS == 2
EAGER_KERNEL(mat_mul_wide, THREADS, RESIDENT_GROUPS)
#else
EAGER_KERNEL(mat_mul_medium, THREADS, RESIDENT_GROUPS)
#endif
{
  const int n_panels = args.epilogue == SWIGLU ? GROUP_PANELS / 2 : GROUP_PANELS, n_blocks = 4 * args.n_units;
  const Share share = find_share(args, GROUP_Y, n_panels);
  const u32* weights[PANELS];
  Piece pieces[PANELS];
  UNROLL for (int i = 0; i < PANELS; ++i) {
    const int place = SUBGROUP * PANELS + i;
    weights[i] =
        units_of(place < n_panels ? share.matrix : args.second, share.first_panel + place % n_panels, args.n_units);
    pieces[i] = load_piece(weights[i]);
  }
  const int first_row = GROUP_X * ROWS, n_live = min(ROWS, *args.n_rows - first_row);
  await_inputs();
  if (n_live <= 0) return;

  const uint4* x = (const uint4*)args.x + (u64)GROUP_X * n_blocks * STAGE_QUADS + THREAD;
  uint4* ring = SHARED(uint4);
  UNROLL for (int block = 0; block < STAGES - 1; ++block, x += STAGE_QUADS) {
    stage_block(ring + block * STAGE_QUADS + THREAD, x, true);
  }

  float totals[TILES][PANELS][4] = {};
  u32 next_stage = 0;
  NO_UNROLL for (int n_left = n_blocks - 1; n_left > 0;) {  // blocks after this one
    float sums[TILES][PANELS][4] = {};
    // Unrolled, this loop spills: the compiler decodes the later blocks early.
    NO_UNROLL for (u32 index = 0; index < 4; ++index, --n_left, x += STAGE_QUADS) {
      Block blocks[PANELS];
      UNROLL for (int i = 0; i < PANELS; ++i) blocks[i] = take_block(pieces[i], index % PIECE_BLOCKS);
      if ((index + 1) % PIECE_BLOCKS == 0 && n_left > 0) {
        UNROLL for (int i = 0; i < PANELS; ++i) {
          pieces[i] = load_piece(weights[i] += PIECE_WORDS);
          if (n_left > PIECE_BLOCKS) prefetch_l2(weights[i] + PIECE_WORDS + PIECE_WORDS / 32 * LANE);
        }
      }
      const u32 stage = STAGES == 4 ? index : next_stage;  // a ring of one unit needs no register of its own
      next_stage = stage == STAGES - 1 ? 0 : stage + 1;
      await_copies<STAGES - 2>();
      BARRIER();
      stage_block(ring + (stage + STAGES - 1) % STAGES * STAGE_QUADS + THREAD, x, n_left >= STAGES - 1);
      const uint4 *codes = ring + stage * STAGE_QUADS + LANE, *terms = ring + stage * STAGE_QUADS + 64 + LANE % 4;
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        // This also keeps the assembler from loading for every tile at once, which spills.
        if (tile > 0 && tile % 2 == 0 && 8 * tile >= n_live) break;
        multiply_block(sums[tile], blocks, codes + tile * TILE_QUADS, terms + tile * TILE_QUADS);
      }
    }
    UNROLL for (int i = 0; i < TILES * PANELS * 4; ++i) {
      totals[i / 4 / PANELS][i / 4 % PANELS][i % 4] += sums[i / 4 / PANELS][i / 4 % PANELS][i % 4];
    }
  }
  release_next_kernel();
  store_totals(args, share, 16 * n_panels, first_row, n_live, totals);
}
