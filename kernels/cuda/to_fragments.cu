// Reorders a matrix in place, from planes to fragments, once it is loaded. weights.h has both orders.

// A warp takes one unit. Shared: UNIT_WORDS words.
KERNEL(to_fragments, 32) {
  u32 *unit = args.weights + (u64)GROUP_X * UNIT_WORDS, *planes = SHARED(u32);
  for (int i = THREAD; i < UNIT_WORDS; i += 32) planes[i] = unit[i];
  BARRIER();
  for (int block = 0; block < 4; ++block) {
    for (int plane = 0; plane < LOADED_PLANES; ++plane) {
      unit[code_index(block, plane, THREAD)] = planes[plane_start(block, plane) + THREAD];
    }
  }
  for (int group = THREAD / 8; group < 4 * BLOCK_GROUPS; group += 4) {
    unit[term_index(group, 0, THREAD % 8)] = planes[term_start(group, 0, THREAD % 8)];
  }
}
