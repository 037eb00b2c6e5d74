// Stands in for CUDA's built-ins and for kernels/ptx.h, so that the kernels compile as host C++.
// The matrix instructions follow the fragment tables of the PTX manual, where a lane has a
// groupID of lane / 4 and a threadID_in_group of lane % 4.
#include <bit>
#include <cstdint>
#include <utility>

#include "fibers.h"

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// Aligned as on a GPU, so that UndefinedBehaviorSanitizer sees a misaligned access.
struct alignas(16) uint4 {
  u32 x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};

#define __global__
#define __launch_bounds__(...)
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

DEVICE float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
DEVICE u32 __float_as_uint(float x) { return std::bit_cast<u32>(x); }
DEVICE float half_to_float(u32 bits) { return std::bit_cast<_Float16>(u16(bits)); }
DEVICE u32 float_to_half(float x) { return std::bit_cast<u16>(_Float16(x)); }
DEVICE int atomicAdd(int* counter, int n) { return (*counter += n) - n; }

DEVICE u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 out = 0;
  for (int i = 0; i < 4; ++i) out |= u32((u64(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return out;
}

DEVICE int dot4(u32 a, u32 b, int sum) {
  return sum + int8_t(a) * int8_t(b) + int8_t(a >> 8) * int8_t(b >> 8) + int8_t(a >> 16) * int8_t(b >> 16) +
         int8_t(a >> 24) * int8_t(b >> 24);
}

DEVICE void __syncwarp() { exchange_in_warp("", 0); }

DEVICE float __shfl_xor_sync(u32, float x, int mask) {
  return __uint_as_float(exchange_in_warp(&x, 4)[(threadIdx.x % 32) ^ mask][0]);
}

DEVICE void load_matrices(u32* out, const u16* row, bool transposed = false) {
  if (u64(row) % 16) __builtin_trap();
  const LaneWords* lanes = exchange_in_warp(&row, sizeof row);
  const u32 group = threadIdx.x % 32 / 4, in_group = threadIdx.x % 4;
  for (u32 matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](u32 r, u32 c) -> u32 {
      const u32* address = lanes[8 * matrix + (transposed ? c : r)];
      return ((const u16*)(u64(address[1]) << 32 | address[0]))[transposed ? r : c];
    };
    out[matrix] = at(group, 2 * in_group) | at(group, 2 * in_group + 1) << 16;
  }
}

DEVICE void load_matrices_transposed(u32* out, const u16* row) { load_matrices(out, row, true); }

// c += a * b, for M rows and 8 columns. Along k come the registers of `a` (two to a step if M is 16,
// for rows below 8 and from 8), within them the four lanes of a group, and within those the elements.
template <int M, int Steps, class Sum, class Dot>
DEVICE void multiply_fragments(Sum* c, const u32* a, const u32* b, const Dot& dot) {
  u32 own[8];
  for (int i = 0; i < Steps * M / 8; ++i) own[i] = a[i];
  for (int i = 0; i < Steps; ++i) own[4 + i] = b[i];
  const LaneWords* lanes = exchange_in_warp(own, sizeof own);
  for (int i = 0; i < M / 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int step = 0; step < Steps; ++step) {
      for (int lane = 0; lane < 4; ++lane) {
        c[i] = dot(lanes[row % 8 * 4 + lane][step * M / 8 + row / 8], lanes[column * 4 + lane][4 + step], c[i]);
      }
    }
  }
}

DEVICE float dot2(u32 a, u32 b, float sum) {
  return sum + half_to_float(a) * half_to_float(b) + half_to_float(a >> 16) * half_to_float(b >> 16);
}

#if __CUDA_ARCH__ >= 800
DEVICE void mma_m16n8k32_s8(int* c, const u32* a, const u32* b) { multiply_fragments<16, 2>(c, a, b, dot4); }
DEVICE void mma_m16n8k16_f16(float* c, const u32* a, const u32* b) { multiply_fragments<16, 2>(c, a, b, dot2); }
#else
DEVICE void mma_m8n8k16_s8(int* c, u32 a, u32 b) { multiply_fragments<8, 1>(c, &a, &b, dot4); }
DEVICE void mma_m16n8k8_f16(float* c, const u32* a, u32 b) { multiply_fragments<16, 1>(c, a, &b, dot2); }
#endif

template <auto Kernel, class Signature = decltype(Kernel)>
struct Exported;

template <auto Kernel, class... Arguments>
struct Exported<Kernel, void (*)(Arguments...)> {
  static constexpr int kCount = sizeof...(Arguments), kBytes[] = {sizeof(Arguments)...};

  template <std::size_t... I>
  static void call(const u64* words, std::index_sequence<I...>) {
    Kernel(*reinterpret_cast<const Arguments*>(words + I)...);
  }

  static const char* run(const u64* words, FakeGrid grid) {
    return run_grid(
        grid, [](const u64* own) { call(own, std::index_sequence_for<Arguments...>{}); }, words);
  }
};

#define EXPORT(name)                                \
  extern "C" __attribute__((visibility("default"))) \
  const FakeKernel fake_##name = {THREADS, Exported<name>::kCount, Exported<name>::kBytes, Exported<name>::run};
