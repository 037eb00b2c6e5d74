// One layer's cache. Each tier is [slot][cell][KV head][key, value]. A position's cell is its
// remainder by n_cells; the first vram_cells cells are in the fast tier and the others in the slow one.
//
// A head is PADDED_SIZE elements of KEY_BITS or VALUE_BITS each, lowest first. 32 and 16 are floats.
// 8 and 4 are codes, of the head after a Hadamard transform, and a half-float scale for each 32
// follows them. Each head is padded to 16 bytes.

#define PADDED_SIZE ((HEAD_SIZE + 31) / 32 * 32)
#define HEAD_WORDS(bits) ((PADDED_SIZE * (bits) / 8 + ((bits) <= 8 ? PADDED_SIZE / 16 : 0) + 15) / 16 * 4)
#define ROTATION_SIZE(bits) ((bits) <= 8 ? HEAD_SIZE & -HEAD_SIZE : 0)

// The value is HEAD_WORDS(KEY_BITS) further on.
DEVICE GLOBAL u32* key_in_cell(Cache cache, int slot, int cell, int kv_head) {
  const bool is_fast = cell < cache.vram_cells;
  const int row =
      is_fast ? slot * cache.vram_cells + cell : slot * (cache.n_cells - cache.vram_cells) + (cell - cache.vram_cells);
  return (is_fast ? cache.fast : cache.slow) +
         (u64)(u32)(row * cache.n_heads + kv_head) * (HEAD_WORDS(KEY_BITS) + HEAD_WORDS(VALUE_BITS));
}

DEVICE GLOBAL u32* key_of(Cache cache, int slot, int position, int kv_head) {
  return key_in_cell(cache, slot, position < cache.n_cells ? position : position % cache.n_cells, kv_head);
}

DEVICE float read_scale(int bits, GLOBAL const u32* head, int column) {
  return bits <= 8 ? half_to_float(((GLOBAL const u16*)(head + PADDED_SIZE * bits / 32))[column / 32]) : 1.0f;
}

// Element `index` of a word.
DEVICE float decode_element(int bits, u32 word, int index, float scale) {
  if (bits == 32) return as_float(word);
  if (bits == 16) return half_to_float(word >> 16 * index);
  return (float)(bits == 8 ? signed_byte(word, index) : (int)(word >> 4 * index & 15) - 8) * scale;
}

// Eight elements, from a column that is a multiple of 8.
DEVICE void read_eight(int bits, GLOBAL const u32* head, int column, float* out) {
  u32 words[8];
  GLOBAL const u32* first = head + column / 8 * bits / 4;
  UNROLL for (int i = 0; i < bits / 4; ++i) {
    if (bits <= 8) words[i] = first[i];
    if (bits > 8 && i % 4 == 0) load_quad(first + i, words + i);
  }
  const float scale = read_scale(bits, head, column);
  UNROLL for (int i = 0; i < 8; ++i) out[i] = decode_element(bits, words[i * bits / 32], i % (32 / bits), scale);
}

// Two elements, from an even column.
DEVICE void read_two(int bits, GLOBAL const u32* head, int column, float* out) {
  const float scale = read_scale(bits, head, column);
  UNROLL for (int i = 0; i < 2; ++i) {
    out[i] = decode_element(bits, head[(column + i) * bits / 32], (column + i) % (32 / bits), scale);
  }
}
