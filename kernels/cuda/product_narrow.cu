// Products for up to 8 TILES rows, which are bound by the reading of weights.
//
// A group takes one panel, or under SWIGLU two, and deals their units to its warps. A warp has one
// piece loading while it multiplies another, and starts before the activations exist. It leaves each
// unit's sums in shared memory. Each half warp then adds them in order, for up to TILES rows.

#define MAX_THREADS (TILES == 1 ? 320 : 256)  // two groups of these leave 96 and 128 registers for a thread
#define PART_STRIDE 20                        // floats from row to row, which spreads a fragment over the banks
// With two tiles, the unrolled loop over a piece's blocks spills for all but base 3.
#if TILES == 2 && !BASE3
#define UNROLL_BLOCKS NO_UNROLL
#else
#define UNROLL_BLOCKS UNROLL
#endif

// Shared: [item][group_rows][PART_STRIDE] floats, where an item is one unit of one matrix.
EAGER_KERNEL(mat_mul_narrow, MAX_THREADS, 2) {
  const int warp = __shfl_sync(~0u, SUBGROUP, 0);  // so that the compiler sees that no warp diverges
  const Share share = find_share(args, GROUP_X, 1);
  const int n_units = args.n_units, n_items = args.epilogue == SWIGLU ? 2 * n_units : n_units;
  const u32* own_units = units_of(share.matrix, share.first_panel, n_units);
  const u32* second_units = args.epilogue == SWIGLU ? units_of(args.second, share.first_panel, n_units) : own_units;
  const auto weights_of = [&](int item) {
    return item < n_units ? own_units + item * UNIT_WORDS : second_units + (item - n_units) * UNIT_WORDS;
  };
  Piece next = load_piece(weights_of(min(warp, n_items - 1)));
  NO_UNROLL for (int item = warp; item < n_items; item += N_SUBGROUPS) {
    const int first = item == warp ? PIECE_WORDS : 0;
    NO_UNROLL for (int word = first + 16 * LANE; word < UNIT_WORDS; word += 16 * 32) {
      prefetch_l2(weights_of(item) + word);
    }
  }
  const int first_row = GROUP_Y * 8 * TILES, n_live = min(args.group_rows, *args.n_rows - first_row);
  await_inputs();
  if (args.releases_early) release_next_kernel();
  if (n_live <= 0) return;

  const int output = 16 * share.first_panel + THREAD % 16;
  const auto summed_row = [&](int i) { return THREAD / 16 + 2 * N_SUBGROUPS * i; };
  const auto has_output = [&](int i) { return summed_row(i) < n_live && output < share.matrix.n_outputs; };
  const auto out = [&](int i) {
    return share.matrix.out + (u64)(first_row + summed_row(i)) * share.matrix.n_outputs + output;
  };
  float others[TILES];
  UNROLL for (int i = 0; i < TILES; ++i) others[i] = has_output(i) && reads_output(args) ? *out(i) : 0.0f;

  // A lane of a dead row reads row 0, which keeps the others out of L1.
  const uint4* first_tile =
      (const uint4*)args.x + first_row / 64 * 4 * n_units * STAGE_QUADS + first_row / 8 % 8 * TILE_QUADS;
  const uint4 *codes = first_tile + (LANE / 4 < n_live ? LANE : LANE % 4), *terms = first_tile + 64 + LANE % 4;
  float* parts = SHARED(float);
  float sums[TILES][1][4] = {};
  NO_UNROLL for (int item = warp, index = 0; item < n_items;) {
    const int start = (4 * (item < n_units ? item : item - n_units) + index * PIECE_BLOCKS) * STAGE_QUADS;
    float* part = parts + item * args.group_rows * PART_STRIDE;
    index = (index + 1) % UNIT_PIECES;
    item += index ? 0 : N_SUBGROUPS;
    Piece piece = next;
    if (item < n_items) next = load_piece(weights_of(item) + index * PIECE_WORDS);
    UNROLL_BLOCKS for (int i = 0; i < PIECE_BLOCKS; ++i) {
      const Block block = take_block(piece, i);
      UNROLL for (int tile = 0; tile < TILES; ++tile) {
        const int offset = i * STAGE_QUADS + tile * TILE_QUADS;
        multiply_block(sums[tile], &block, codes + start + offset, terms + start + offset);
      }
    }
    if (index) continue;
    UNROLL for (int i = 0; i < 4 * TILES; ++i) {
      const int row = row_of(i / 4, i % 4);
      if (row < n_live) part[row * PART_STRIDE + panel_row_of(i % 4)] = sums[i / 4][0][i % 4];
      sums[i / 4][0][i % 4] = 0.0f;
    }
  }
  release_next_kernel();
  BARRIER();

  UNROLL for (int i = 0; i < TILES; ++i) {
    if (!has_output(i)) return;
    const float* own = parts + summed_row(i) * PART_STRIDE + THREAD % 16;
    float total = 0.0f, other = others[i];
    UNROLL_8 for (int item = 0; item < n_units; ++item) total += own[item * args.group_rows * PART_STRIDE];
    UNROLL_8 for (int item = n_units; item < n_items; ++item) other += own[item * args.group_rows * PART_STRIDE];
    *out(i) = finish_output(args, share.matrix, output, total, other);
  }
}
