// The dialect that the shared kernels are written in, as CUDA C++. prelude_opencl.h is its twin.
// Follows ptx.h.

// The 1 lets the assembler take the registers it needs. Left to itself it spills a few to raise occupancy.
#define KERNEL(name, threads)                     \
  DEVICE void name##_body(const Arguments& args); \
  EAGER_KERNEL(name, threads, 1) {                \
    await_inputs();                               \
    release_next_kernel();                        \
    name##_body(args);                            \
  }                                               \
  DEVICE void name##_body(const Arguments& args)
#define GLOBAL
#define LOCAL
#define SHARED(type) ((type*)shared_memory)

#define THREAD ((int)threadIdx.x)
#define GROUP_X ((int)blockIdx.x)
#define GROUP_Y ((int)blockIdx.y)
#define GROUP_Z ((int)blockIdx.z)
#define BARRIER() __syncthreads()
#define INCREMENT(counter) atomicAdd(counter, 1)
#define ATOMIC_ADD atomicAdd

#define as_float __uint_as_float
#define as_uint __float_as_uint

// Bytes 1 and 3 of each word, as even.1, odd.1, even.3, odd.3.
DEVICE u32 interleave_high_bytes(u32 even, u32 odd) { return __byte_perm(even, odd, 0x7351); }

#define LOG2_E 1.44269504f
DEVICE float quick_silu(float x) { return x * quick_reciprocal(1.0f + quick_exp2(x * -LOG2_E)); }

#if __CUDA_ARCH__ < 800
template <class Piece>
DEVICE void copy_async(Piece* to, const Piece* from) {
  *to = *from;
}
DEVICE void commit_copies() {}
template <int Pending>
DEVICE void await_copies() {}
#endif

#define LANE ((int)(threadIdx.x % 32))
#define SUBGROUPS
#define SUBGROUP ((int)(threadIdx.x / 32))
#define N_SUBGROUPS ((int)blockDim.x / 32)
#define LEADS_SUBGROUP (LANE == 0)

DEVICE float subgroup_sum(float x) {
  UNROLL for (int stride = 16; stride > 0; stride /= 2) x += __shfl_xor_sync(~0u, x, stride);
  return x;
}

// One level of a Hadamard transform, between lanes that are `stride` apart.
DEVICE float butterfly(float x, int stride) {
  return fma(x, LANE & stride ? -1.0f : 1.0f, __shfl_xor_sync(~0u, x, stride));
}

// In the fragments of a matrix instruction, a lane is g = lane / 4 and t = lane % 4. Its four sums
// are columns 2t and 2t + 1 of row g, then of row g + 8. Turing has only the smaller shapes.

// sums (16 x 8) += a (16 x 32) * b (32 x 8), in int8. A register is k = 4t to 4t + 3:
// a[0] of row g and a[1] of row g + 8, b[0] of column g; the others are 16 further along k.
DEVICE void multiply_int8(int* sums, const u32* a, const u32* b) {
#if __CUDA_ARCH__ >= 800
  mma_m16n8k32_s8(sums, a, b);
#else
  UNROLL for (int i = 0; i < 4; ++i) mma_m8n8k16_s8(sums + i % 2 * 2, a[i], b[i / 2]);
#endif
}

// sums (16 x 8) += a (16 x 16) * b (16 x 8), in half floats: as above, with k = 2t and 2t + 1, then 8 further.
DEVICE void multiply_half(float* sums, const u32* a, const u32* b) {
#if __CUDA_ARCH__ >= 800
  mma_m16n8k16_f16(sums, a, b);
#else
  UNROLL for (int i = 0; i < 2; ++i) mma_m16n8k8_f16(sums, a + 2 * i, b[i]);
#endif
}
