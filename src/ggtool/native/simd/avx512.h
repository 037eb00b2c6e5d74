// The vector interface of portable.h on AVX-512 with VNNI. Each vector is one register.
#pragma once

#ifdef GG_AVX512_EMULATION
#include GG_AVX512_EMULATION
#else
#include <immintrin.h>
#define GG_INLINE inline __attribute__((always_inline))
#endif

#include "../layout.h"
#include "tile_shape.h"

namespace gg {
namespace {

// Of 32 registers, a tile of four panels by six rows leaves eight for its operands.
constexpr TileShape kIntTile{4, 6, 24}, kFloatTile{4, 6, 24};
constexpr int kMinRowsToUnpack = 0;  // on Zen 4, unpacking runs on pipes that the products leave idle

struct F32x16 {
  __m512 all;
};

GG_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
GG_INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
GG_INLINE __m512i as_int(F32x16 x) { return _mm512_castps_si512(x.all); }
GG_INLINE F32x16 as_float(__m512i x) { return {_mm512_castsi512_ps(x)}; }

GG_INLINE F32x16 splat(float x) { return {_mm512_set1_ps(x)}; }
GG_INLINE F32x16 load(const float* p) { return {_mm512_loadu_ps(p)}; }
GG_INLINE F32x16 load(const Half* p) { return {_mm512_cvtph_ps(load_256(p))}; }
GG_INLINE F32x16 load(const BFloat* p) { return as_float(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(p)), 16)); }
GG_INLINE F32x16 load(const int8_t* p) { return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_128(p)))}; }

GG_INLINE F32x16 load_nibbles(const uint8_t* p, bool high) {
  const __m512i bytes = _mm512_cvtepu8_epi32(load_128(p));
  const __m512 values = _mm512_setr_ps(-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7);
  return {_mm512_permutexvar_ps(high ? _mm512_srli_epi32(bytes, 4) : bytes, values)};
}

GG_INLINE __m512i repeat_four(const void* p) {
  int32_t four;
  std::memcpy(&four, p, 4);
  return _mm512_set1_epi32(four);
}

GG_INLINE F32x16 load_levels(const uint8_t* p, uint64_t levels) {
  // The permutation reads a fourth bit, so the table holds the levels twice.
  const __m512 table = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_set1_epi64x(levels)));
  const __m512i words = _mm512_mask_blend_epi32(0xff00, repeat_four(p), repeat_four(p + 3));
  const __m512i shifts = _mm512_setr_epi32(0, 3, 6, 9, 12, 15, 18, 21, 0, 3, 6, 9, 12, 15, 18, 21);
  return {_mm512_permutexvar_ps(_mm512_srlv_epi32(words, shifts), table)};
}

GG_INLINE void store(float* p, F32x16 x) { _mm512_storeu_ps(p, x.all); }

GG_INLINE void store(Half* p, F32x16 x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(x.all, _MM_FROUND_TO_NEAREST_INT));
}

GG_INLINE void store_rounded(int8_t* p, F32x16 x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x.all)));
}

GG_INLINE F32x16 operator+(F32x16 a, F32x16 b) { return {_mm512_add_ps(a.all, b.all)}; }
GG_INLINE F32x16 operator-(F32x16 a, F32x16 b) { return {_mm512_sub_ps(a.all, b.all)}; }
GG_INLINE F32x16 operator*(F32x16 a, F32x16 b) { return {_mm512_mul_ps(a.all, b.all)}; }
GG_INLINE F32x16 operator/(F32x16 a, F32x16 b) { return {_mm512_div_ps(a.all, b.all)}; }
GG_INLINE F32x16 max(F32x16 a, F32x16 b) { return {_mm512_max_ps(a.all, b.all)}; }
GG_INLINE F32x16 min(F32x16 a, F32x16 b) { return {_mm512_min_ps(a.all, b.all)}; }
GG_INLINE F32x16 fma(F32x16 a, F32x16 b, F32x16 c) { return {_mm512_fmadd_ps(a.all, b.all, c.all)}; }

GG_INLINE F32x16 max_magnitude(F32x16 peak, F32x16 x) {
  return as_float(_mm512_max_epi32(as_int(peak), _mm512_and_si512(as_int(x), _mm512_set1_epi32(0x7fffffff))));
}

GG_INLINE F32x16 shift_into_exponent(F32x16 x) { return as_float(_mm512_slli_epi32(as_int(x), 23)); }

template <int Stride>
GG_INLINE F32x16 swap_lanes(F32x16 x) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  return {_mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(Stride)), x.all)};
}

GG_INLINE float first_lane(F32x16 x) { return _mm_cvtss_f32(_mm512_castps512_ps128(x.all)); }

struct U8x64 {
  __m512i all;
};

GG_INLINE U8x64 load_bytes(const uint8_t* p) { return {_mm512_loadu_si512(p)}; }
GG_INLINE void store(uint8_t* p, U8x64 x) { _mm512_storeu_si512(p, x.all); }

template <int Shift, int Mask>
GG_INLINE U8x64 bit_field(U8x64 x) {
  // Shifts are of 32-bit words; the mask drops whatever crosses between bytes.
  if constexpr (Shift > 0) x.all = _mm512_srli_epi32(x.all, Shift);
  if constexpr (Shift < 0) x.all = _mm512_slli_epi32(x.all, -Shift);
  return {_mm512_and_si512(x.all, _mm512_set1_epi8(Mask))};
}

GG_INLINE U8x64 operator|(U8x64 a, U8x64 b) { return {_mm512_or_si512(a.all, b.all)}; }

GG_INLINE U8x64 look_up(uint64_t table, U8x64 codes) {
  return {_mm512_shuffle_epi8(_mm512_set1_epi64(table), codes.all)};
}

template <int MaxCode, int Zero, int Steps>
struct Dot {
  // The instruction wants one side unsigned, so signed codes are raised by 128.
  static constexpr int kOffset = MaxCode == 255 ? 128 : Zero;
  __m512i sum;

  GG_INLINE void begin(int32_t negated_sum) {
    sum = kOffset ? _mm512_slli_epi32(_mm512_set1_epi32(negated_sum), std::countr_zero(unsigned{kOffset}))
                  : _mm512_setzero_si512();
  }

  GG_INLINE void add(U8x64 codes, const int8_t* x) {
    if constexpr (MaxCode == 255) codes.all = _mm512_xor_si512(codes.all, _mm512_set1_epi8(-128));
#ifdef GG_AVX512_EMULATION
    sum = _mm512_dpbusd_epi32(sum, codes.all, repeat_four(x));
#else
    // Given the intrinsic, GCC copies each sum to another register and back.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes.all), "v"(repeat_four(x)));
#endif
  }

  GG_INLINE F32x16 total(int32_t) const { return {_mm512_cvtepi32_ps(sum)}; }
};

using I16x32 = U8x64;

GG_INLINE I16x32 load_pairs(const int16_t* p) { return {_mm512_loadu_si512(p)}; }

GG_INLINE void store_pairs(int16_t* p, F32x16 first, F32x16 second) {
  const __m512i high = _mm512_slli_epi32(_mm512_cvtps_epi32(second.all), 16);
  _mm512_storeu_si512(p, _mm512_mask_blend_epi16(0xaaaaaaaa, _mm512_cvtps_epi32(first.all), high));
}

struct PairDot {
  __m512i sum;

  GG_INLINE void begin() { sum = _mm512_setzero_si512(); }

  GG_INLINE void add(I16x32 pairs, const int16_t* x) {
#ifdef GG_AVX512_EMULATION
    sum = _mm512_add_epi32(sum, _mm512_madd_epi16(pairs.all, repeat_four(x)));
#else
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(pairs.all), "v"(repeat_four(x)));
#endif
  }

  GG_INLINE F32x16 total() const { return {_mm512_cvtepi32_ps(sum)}; }
};

}  // namespace
}  // namespace gg
