// Reads memory and does nothing else, to measure the roof that the other kernels are judged by.

#define THREADS 256
#define THREAD_QUADS 8

// A group takes THREADS * THREAD_QUADS * 16 bytes. It stores only if it finds what zeros cannot give.
KERNEL(read_memory, THREADS) {
  u32 any = 0;
  UNROLL for (int i = 0; i < THREAD_QUADS; ++i) {
    u32 quad[4];
    load_quad(args.words + (((u64)GROUP_X * THREAD_QUADS + i) * THREADS + THREAD) * 4, quad);
    any |= quad[0] | quad[1] | quad[2] | quad[3];
  }
  if (any) *args.found = any;
}
