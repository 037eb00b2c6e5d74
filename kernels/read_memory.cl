// Reads memory and does nothing else, to measure the roof that the other kernels are judged by.

#define THREADS 256
#define THREAD_QUADS 8

// A group takes THREADS * THREAD_QUADS * 16 bytes. It stores only if it finds what zeros cannot give.
KERNEL(THREADS) read_memory(GLOBAL const u32* words, GLOBAL u32* found SHARED_PARAMETER) {
  u32 any = 0;
  UNROLL for (int i = 0; i < THREAD_QUADS; ++i) {
    u32 quad[4];
    load_quad(words + (((u64)GROUP_X * THREAD_QUADS + i) * THREADS + THREAD) * 4, quad);
    any |= quad[0] | quad[1] | quad[2] | quad[3];
  }
  if (any) *found = any;
}
