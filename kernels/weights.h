// How a matrix is stored. native/repack/repack_gpu.cpp writes this, and backends/gpu/layouts.py sets the macros.
//
// A panel of 16 rows is a run of units along the columns, padded with zeros. A unit is also the
// segment of the arithmetic contract: its groups fold in order from zero, then units add in order.
// Rows g and g + 8 are stored together, as the halves 0 and 1.
//
// A plane is 32 words, [g][t]. A dot-product thread reads the four words of one g at once.

#define PLANE 32

#ifdef FLOAT_BITS
// Word t of plane c is column 4c + t, as two 16-bit halves. F32 has a plane for each half.
#define UNIT_COLUMNS 128
#define UNIT_WORDS (UNIT_COLUMNS * FLOAT_BITS / 2)

// weights[half][t], for columns 4c + t.
DEVICE void read_floats(GLOBAL const u32* unit, int c, int g, float weights[2][4]) {
  u32 words[2][4];
  UNROLL for (int plane = 0; plane < FLOAT_BITS / 16; ++plane) {
    load_quad(unit + (c * FLOAT_BITS / 16 + plane) * PLANE + 4 * g, words[plane]);
  }
  UNROLL for (int t = 0; t < 4; ++t) {
    UNROLL for (int h = 0; h < 2; ++h) {
#if FLOAT_BITS == 32
      weights[h][t] = as_float(words[h][t]);
#elif IS_BFLOAT
      weights[h][t] = as_float(h ? words[0][t] & 0xffff0000u : words[0][t] << 16);
#else
      weights[h][t] = half_to_float(words[0][t] >> 16 * h);
#endif
    }
  }
}

#else
// weight = scale * (code - ZERO) + min, with terms for each GROUP_SIZE columns.
//
// A unit is four blocks of 128 columns. In a block, code word i of (g, t) holds columns
// 16 (i / 2) + 4t to + 3 of half i % 2, a byte each. The 16 code words are packed, bytewise, as:
//   base 3   word i is digit i % 5 of plane i / 5, in a fraction of 256 as in PTQ1_0. Word 15 is two
//            bits of a plane that follows the four blocks
//   2 bits   four to a plane
//   4 to 6   eight planes of low nibbles, then the high bits
//   8 bits   one to a plane
// Terms come last, as [group][scale, min][g][half], in half floats or with FLOAT_TERMS in floats.
#define UNIT_COLUMNS 512
#define BLOCK_PLANES (BASE3 ? 3 : 2 * BITS)
#define LOADED_PLANES (BLOCK_PLANES + BASE3)
#define BLOCK_GROUPS (128 / GROUP_SIZE)
#define TERMS_START ((4 * BLOCK_PLANES + BASE3) * PLANE)
#define UNIT_WORDS (TERMS_START + 4 * BLOCK_GROUPS * N_TERMS * 8 * (1 + FLOAT_TERMS))

DEVICE int plane_start(int block, int plane) {
  return (plane < BLOCK_PLANES ? block * BLOCK_PLANES + plane : 4 * BLOCK_PLANES) * PLANE;
}

DEVICE int term_start(int group, int term, int g) {
  return TERMS_START + ((group * N_TERMS + term) * 8 + g) * (1 + FLOAT_TERMS);
}

#if IN_FRAGMENTS
// For matrix instructions, cuda/to_fragments.cu reorders each unit so that lane 4g + t loads its own
// words 16 bytes at a time. A unit becomes pieces, each as much as a lane holds at once: its planes
// four by four as [quad][lane][4], and then a tail of [lane][TAIL_WORDS]. That has base 3's last
// plane, and the scales of the piece's groups, dealt out in order to the four t.
#define PIECE_BLOCKS (8 / BITS)
#define PIECE_PLANES (PIECE_BLOCKS * BLOCK_PLANES)
#define LANE_TERMS (PIECE_BLOCKS * BLOCK_GROUPS / 4)
#define TAIL_WORDS (BASE3 + LANE_TERMS)
#define PIECE_WORDS ((PIECE_PLANES + TAIL_WORDS) * PLANE)

DEVICE int code_index(int block, int plane, int lane) {
  const int own = block % PIECE_BLOCKS * BLOCK_PLANES + plane;
  return block / PIECE_BLOCKS * PIECE_WORDS +
         (plane < BLOCK_PLANES ? own / 4 * 4 * PLANE + 4 * lane + own % 4 : PIECE_PLANES * PLANE + lane * TAIL_WORDS);
}

DEVICE int term_index(int group, int term, int g) {
  const int lane = 4 * g + group / LANE_TERMS % 4;
  return group / (4 * LANE_TERMS) * PIECE_WORDS + PIECE_PLANES * PLANE + lane * TAIL_WORDS + BASE3 + group % LANE_TERMS;
}
#else
DEVICE int code_index(int block, int plane, int lane) { return plane_start(block, plane) + lane; }
#define term_index term_start
#endif

// From one word of each of a block's planes to its 16 code words.
DEVICE void decode_block(const u32* words, int block, u32* codes) {
#if BASE3
  UNROLL for (int plane = 0; plane < 3; ++plane) {
    // Two bytes at a time, in 16-bit lanes: multiplying by 3 carries the next digit into the high byte.
    u32 even = words[plane], odd = words[plane] >> 8;
    UNROLL for (int digit = 0; digit < 5; ++digit) {
      even = (even & 0x00ff00ffu) * 3;
      odd = (odd & 0x00ff00ffu) * 3;
      codes[5 * plane + digit] = interleave_high_bytes(even, odd);
    }
  }
  codes[15] = words[3] >> 2 * block & 0x03030303u;
#else
  UNROLL for (int i = 0; i < 16; ++i) {
#if BITS == 8
    codes[i] = words[i];
#elif BITS == 2
    codes[i] = words[i / 4] >> i % 4 * 2 & 0x03030303u;
#else
    codes[i] = words[i / 2] >> i % 2 * 4 & 0x0f0f0f0fu;
#if BITS > 4
    const int bit = i * (BITS - 4);
    codes[i] |= (words[8 + bit / 8] >> bit % 8 & (BITS == 5 ? 0x01010101u : 0x03030303u)) << 4;
#endif
#endif
  }
#endif
}

DEVICE void read_lane_codes(GLOBAL const u32* unit, int block, int lane, u32* codes) {
  u32 words[LOADED_PLANES];
  UNROLL for (int plane = 0; plane < LOADED_PLANES; ++plane) words[plane] = unit[code_index(block, plane, lane)];
  decode_block(words, block, codes);
}

// terms[half][scale, min], for a group counted from the start of the unit.
DEVICE void read_terms(GLOBAL const u32* unit, int group, int g, float terms[2][2]) {
  UNROLL for (int term = 0; term < 2; ++term) {
    GLOBAL const u32* pair = unit + term_index(group, term % N_TERMS, g);
    UNROLL for (int h = 0; h < 2; ++h) {
      terms[h][term] = term >= N_TERMS ? 0.0f : FLOAT_TERMS ? as_float(pair[h]) : half_to_float(pair[0] >> 16 * h);
    }
  }
}
#endif

// One weight, for the kernels that look up rows.
DEVICE float read_weight(GLOBAL const u32* matrix, int n_columns, int row, int column) {
  GLOBAL const u32* panel = matrix + (u64)(row / 16) * ceil_div(n_columns, UNIT_COLUMNS) * UNIT_WORDS;
  GLOBAL const u32* unit = panel + column / UNIT_COLUMNS * UNIT_WORDS;
  const int g = row % 8, h = row % 16 / 8, in_unit = column % UNIT_COLUMNS;
#ifdef FLOAT_BITS
  float weights[2][4];
  read_floats(unit, in_unit / 4, g, weights);
  return weights[h][column % 4];
#else
  u32 codes[16];
  float terms[2][2];
  read_lane_codes(unit, in_unit / 128, 4 * g + column % 16 / 4, codes);
  read_terms(unit, in_unit / GROUP_SIZE, g, terms);
  return terms[h][0] * (float)(signed_byte(codes[column % 128 / 16 * 2 + h], column % 4) - ZERO) + terms[h][1];
#endif
}
