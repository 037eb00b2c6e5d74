// Stands in for CUDA's built-ins and for kernels/cuda/ptx.h, so that the kernels compile as host C++.
#include <stddef.h>

#include "fibers.h"

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// Aligned as on a GPU, so that UndefinedBehaviorSanitizer sees a misaligned access.
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  u32 x, y;
};
struct alignas(8) float2 {
  float x, y;
};

#define EAGER_KERNEL(name, threads, resident)                                                                        \
  static void name(const Arguments& args);                                                                           \
  static const int name##_pointers[] = {POINTER_OFFSETS, -1};                                                        \
  extern "C" __attribute__((visibility("default"))) const FakeKernel fake_##name = {                                 \
      threads, sizeof(Arguments), name##_pointers, [](const void* own) { name(*(const Arguments*)own); }, run_grid}; \
  static void name(const Arguments& args)
#define DEVICE static inline
#define UNROLL
#define UNROLL_8
#define NO_UNROLL
#define shared_memory block_shared_memory

#define fabs __builtin_fabsf
#define fmax __builtin_fmaxf
#define fma __builtin_fmaf
#define sqrt __builtin_sqrtf
#define log __builtin_logf
#define log1p __builtin_log1pf
#define rint __builtin_rintf
#define ceil __builtin_ceilf
#define __popc __builtin_popcount
#define round __builtin_roundf
DEVICE float cospi(float x) { return float(__builtin_cos(x * 3.141592653589793)); }
DEVICE float sinpi(float x) { return float(__builtin_sin(x * 3.141592653589793)); }

template <class T>
DEVICE T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DEVICE T max(T a, T b) {
  return a > b ? a : b;
}

DEVICE float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
DEVICE float half_to_float(u32 bits) { return __builtin_bit_cast(_Float16, u16(bits)); }
DEVICE u32 float_to_half(float x) { return __builtin_bit_cast(u16, _Float16(x)); }
template <class T>
DEVICE T atomicAdd(T* counter, T n) {
  return (*counter += n) - n;
}

DEVICE void __threadfence() {}
DEVICE void prefetch_l2(const void* address) { *(const volatile char*)address; }
DEVICE float quick_exp2(float x) { return x < -126.0f ? 0.0f : __builtin_exp2f(x); }
DEVICE float quick_reciprocal(float x) { return 1.0f / x; }
DEVICE u32 mask_and_set(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }
DEVICE u32 pack_halves(float low, float high) { return float_to_half(low) | float_to_half(high) << 16; }

// A float holds these products exactly.
DEVICE u32 multiply_halves(u32 a, u32 b) {
  return pack_halves(half_to_float(a) * half_to_float(b), half_to_float(a >> 16) * half_to_float(b >> 16));
}

DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  return pack_halves(fma(half_to_float(a), half_to_float(b), half_to_float(c)),
                     fma(half_to_float(a >> 16), half_to_float(b >> 16), half_to_float(c >> 16)));
}

template <int N>
DEVICE void stream_words(const u32* from, u32* out) {
  struct alignas(4 * N) Words {
    u32 each[N];
  };
  const Words words = *(const Words*)from;
  for (int i = 0; i < N; ++i) out[i] = words.each[i];
}

DEVICE u32 __byte_perm(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64(high) << 32 | low;
  const auto pick = [&](int i) { return u32(bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

// On a card, a nibble's top bit asks for a byte's sign in place of the byte.
DEVICE u32 look_up(u32 low, u32 high, u32 codes) { return codes & 0x8888 ? ~0u : __byte_perm(low, high, codes); }

DEVICE int dot4(u32 a, u32 b, int sum) {
  typedef signed char s8;
  return sum + s8(a) * s8(b) + s8(a >> 8) * s8(b >> 8) + s8(a >> 16) * s8(b >> 16) + s8(a >> 24) * s8(b >> 24);
}

DEVICE void __syncwarp() { exchange_in_warp("", 0); }

template <class T>
DEVICE T __shfl_sync(u32, T x, int lane, int width = 32) {
  return __builtin_bit_cast(T, exchange_in_warp(&x, 4)[(threadIdx.x % 32 & -width) + lane % width][0]);
}

template <class T>
DEVICE T __shfl_xor_sync(u32 lanes, T x, int mask) {
  return __shfl_sync(lanes, x, (threadIdx.x % 32) ^ mask);
}

DEVICE bool __any_sync(u32, u32 holds) {
  const auto any = [](LaneWords* lanes) {
    for (int lane = 1; lane < 32; ++lane) lanes[0][0] |= lanes[lane][0];
  };
  return exchange_in_warp(&holds, 4, any)[0][0];
}

template <int NSums, int NLeft, int NRight, class T>
DEVICE void multiply_fragments(T* sums, const u32* left, const u32* right, void (*instruction)(LaneWords*)) {
  u32 own[10];
  __builtin_memcpy(own, sums, 4 * NSums);
  __builtin_memcpy(own + 4, left, 4 * NLeft);
  __builtin_memcpy(own + 8, right, 4 * NRight);
  __builtin_memcpy(sums, exchange_in_warp(own, sizeof own, instruction)[threadIdx.x % 32], 4 * NSums);
}

#if __CUDA_ARCH__ >= 800
DEVICE void mma_m16n8k32_s8(int* c, const u32* a, const u32* b) {
  multiply_fragments<4, 4, 2>(c, a, b, multiply_m16n8k32_s8);
}
DEVICE void mma_m16n8k16_f16(float* c, const u32* a, const u32* b) {
  multiply_fragments<4, 4, 2>(c, a, b, multiply_m16n8k16_f16);
}

// The assignment is for the sanitizers, which check both addresses.
template <class Piece>
DEVICE void copy_async(Piece* to, const Piece* from) {
  *to = *from, start_copy(to, from, sizeof(Piece));
}

template <int Pending>
DEVICE void await_copies() {
  finish_copies(Pending);
}
#else
DEVICE void mma_m8n8k16_s8(int* c, u32 a, u32 b) { multiply_fragments<2, 1, 1>(c, &a, &b, multiply_m8n8k16_s8); }
DEVICE void mma_m16n8k8_f16(float* c, const u32* a, u32 b) {
  multiply_fragments<4, 2, 1>(c, a, &b, multiply_m16n8k8_f16);
}
#define commit_copies commit_no_copies  // the prelude has Turing's own
#endif
