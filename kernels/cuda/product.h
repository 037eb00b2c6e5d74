// What the products on int8 matrix instructions share. A panel lies on the 16-wide side, and a tile of 8
// activation rows on the other. Both are in fragment order: see weights.h and prepare.h.
//
// Every kernel and every shape of tile folds the same integer sums by `multiply_block`, from zero in each
// unit, and then adds the units in order. So all give the same bits.

#define UNIT_PIECES (4 / PIECE_BLOCKS)
// One block of activations, in 16 bytes: of 8 rows, and of 64.
#define TILE_QUADS (64 + 8 * BLOCK_GROUPS)
#define STAGE_QUADS (8 * TILE_QUADS)

struct Piece {
  u32 words[PIECE_PLANES], tail[TAIL_WORDS];
};

DEVICE Piece load_piece(const u32* words) {
  Piece piece;
  const u32 *quads = words + 4 * LANE, *tail = words + TAIL_WORDS * LANE;
  UNROLL for (int i = 0; i < PIECE_PLANES; i += 4) stream_words<4>(quads + i * PLANE, piece.words + i);
  stream_words<TAIL_WORDS>(tail + PIECE_PLANES * PLANE, piece.tail);
  return piece;
}

// 128 columns of rows g and g + 8, ready for the instruction.
struct Block {
  u32 codes[16];
  float2 scales[BLOCK_GROUPS];
};

// Takes the block in front, which is the piece's `index`-th, and moves the others up: a loop over them
// then needs no unrolling to keep them in registers.
DEVICE Block take_block(Piece& piece, int index) {
  Block block;
#if BASE3
  // The high byte of q * 3^k is the first k digits as a number. That is four instructions for each code word.
  UNROLL for (int plane = 0; plane < 3; ++plane) {
    const u32 even = piece.words[plane] & 0x00ff00ffu, odd = __byte_perm(piece.words[plane], 0, 0x4341);
    u32 before = 0, power = 3;
    UNROLL for (int digit = 0; digit < 5; ++digit, power *= 3) {
      const u32 prefix = interleave_high_bytes(even * power, odd * power);
      block.codes[5 * plane + digit] = prefix - 3 * before;
      before = prefix;
    }
  }
  block.codes[15] = piece.tail[0] >> 2 * index & 0x03030303u;
#else
  decode_block(piece.words, index, block.codes);
#endif
  UNROLL for (int i = BLOCK_PLANES; i < PIECE_PLANES; ++i) piece.words[i - BLOCK_PLANES] = piece.words[i];
  UNROLL for (int group = 0; group < BLOCK_GROUPS; ++group) {
    const int t = (index * BLOCK_GROUPS + group) / LANE_TERMS;
    const u32 pair = __shfl_sync(~0u, piece.tail[BASE3 + group % LANE_TERMS], t, 4);
    block.scales[group] = {half_to_float(pair), half_to_float(pair >> 16)};
  }
  return block;
}

// sums[panel] += blocks[panel] * one block of one tile. `codes` and `terms` are this lane's first quads of each.
template <int Panels>
DEVICE void multiply_block(float (&sums)[Panels][4], const Block* blocks, const uint4* codes, const uint4* terms) {
  const uint4 low = codes[0], high = codes[32];
  const u32 x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  UNROLL for (int group = 0; group < BLOCK_GROUPS; ++group) {
    const float4 scales = ((const float4*)terms)[8 * group];
    const uint4 origins = terms[8 * group + 4];
    UNROLL for (int panel = 0; panel < Panels; ++panel) {
      int dots[4] = {(int)origins.x, (int)origins.y, (int)origins.z, (int)origins.w};
      UNROLL for (int k = group * GROUP_SIZE / 32; k < (group + 1) * GROUP_SIZE / 32; ++k) {
        multiply_int8(dots, blocks[panel].codes + 4 * k, x + 2 * k);
      }
      const float2 own = blocks[panel].scales[group];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float scaled = fma(as_float((u32)dots[i]), i % 2 ? scales.z : scales.x, i % 2 ? scales.w : scales.y);
        sums[panel][i] = fma(scaled, i / 2 ? own.y : own.x, sums[panel][i]);
      }
    }
  }
}

// Where sums[i] of a tile belongs.
DEVICE int row_of(int tile, int i) { return 8 * tile + LANE % 4 * 2 + i % 2; }
DEVICE int panel_row_of(int i) { return LANE / 4 + i / 2 * 8; }

// The outputs that one group takes. Under SWIGLU they are of the first matrix, and of the second as well.
struct Share {
  const Projection& matrix;
  int first_panel;
};

// Groups are numbered through the three matrices in turn.
DEVICE Share find_share(const Arguments& args, int group, int n_panels) {
  const int n_first = ceil_div(args.first.n_outputs, 16 * n_panels);
  const int n_second = ceil_div(args.second.n_outputs, 16 * n_panels);
  if (group < n_first) return {args.first, group * n_panels};
  if (group < n_first + n_second) return {args.second, (group - n_first) * n_panels};
  return {args.third, (group - n_first - n_second) * n_panels};
}

// A panel past the matrix's end reads the last, and is never stored.
DEVICE const u32* units_of(const Projection& matrix, int panel, int n_units) {
  return matrix.weights + (u64)min(panel, (matrix.n_outputs - 1) / 16) * n_units * UNIT_WORDS;
}

DEVICE bool reads_output(const Arguments& args) { return args.epilogue == ADD || args.epilogue == GATE; }

// `other` is what the output held, or under SWIGLU the product with the second matrix.
DEVICE float finish_output(const Arguments& args, const Projection& matrix, int output, float value, float other) {
  if (matrix.bias) value += matrix.bias[output];
  if (args.epilogue == STORE || args.epilogue == ADD) return args.epilogue == ADD ? other + value : value;
  if (args.epilogue == SWIGLU && args.second.bias) other += args.second.bias[output];
  return silu(args.epilogue == GATE ? other : value) * (args.epilogue == GATE ? value : other);
}
