// The vector interface of portable.h on AVX2, FMA and F16C. Each vector is two registers.
// With GG_AVX_VNNI, integer products use that extension.
#pragma once

#include <immintrin.h>

#include "../layout.h"
#include "tile_shape.h"

#define GG_INLINE inline __attribute__((always_inline))

namespace gg {
namespace {

// Of 16 registers, a tile needs two for each sum, two for each panel's weights, and a few to unpack them.
#ifdef GG_AVX_VNNI
constexpr TileShape kIntTile{2, 5, 5};
#else
constexpr TileShape kIntTile{2, 4, 4};
#endif
constexpr TileShape kFloatTile{2, 6, 6};
constexpr int kMinRowsToUnpack = 24;

struct F32x16 {
  __m256 lo, hi;
};

GG_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
GG_INLINE __m128i load_64(const void* p) { return _mm_loadl_epi64(static_cast<const __m128i*>(p)); }
GG_INLINE __m256i as_int(__m256 x) { return _mm256_castps_si256(x); }
GG_INLINE __m256 as_float(__m256i x) { return _mm256_castsi256_ps(x); }

GG_INLINE F32x16 splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
GG_INLINE F32x16 load(const float* p) { return {_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)}; }
GG_INLINE F32x16 load(const Half* p) { return {_mm256_cvtph_ps(load_128(p)), _mm256_cvtph_ps(load_128(p + 8))}; }

GG_INLINE F32x16 load(const BFloat* p) {
  const auto half = [](const BFloat* q) { return as_float(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(q)), 16)); };
  return {half(p), half(p + 8)};
}

GG_INLINE F32x16 load(const int8_t* p) {
  const auto half = [](const int8_t* q) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_64(q))); };
  return {half(p), half(p + 8)};
}

GG_INLINE F32x16 load_nibbles(const uint8_t* p, bool high) {
  const auto half = [&](const uint8_t* q) {
    const __m256i bytes = _mm256_cvtepu8_epi32(load_64(q));
    const __m256i codes = high ? _mm256_srli_epi32(bytes, 4) : _mm256_and_si256(bytes, _mm256_set1_epi32(15));
    return _mm256_cvtepi32_ps(_mm256_sub_epi32(codes, _mm256_set1_epi32(8)));
  };
  return {half(p), half(p + 8)};
}

GG_INLINE __m256i repeat_four(const void* p) {
  int32_t four;
  std::memcpy(&four, p, 4);
  return _mm256_set1_epi32(four);
}

GG_INLINE F32x16 load_levels(const uint8_t* p, uint64_t levels) {
  const __m256 table = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_set1_epi64x(levels)));
  const __m256i shifts = _mm256_setr_epi32(0, 3, 6, 9, 12, 15, 18, 21);
  return {_mm256_permutevar8x32_ps(table, _mm256_srlv_epi32(repeat_four(p), shifts)),
          _mm256_permutevar8x32_ps(table, _mm256_srlv_epi32(repeat_four(p + 3), shifts))};
}

GG_INLINE void store(float* p, F32x16 x) {
  _mm256_storeu_ps(p, x.lo);
  _mm256_storeu_ps(p + 8, x.hi);
}

GG_INLINE void store(Half* p, F32x16 x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(x.lo, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p + 8), _mm256_cvtps_ph(x.hi, _MM_FROUND_TO_NEAREST_INT));
}

GG_INLINE void store_rounded(int8_t* p, F32x16 x) {
  // Packing works within 128-bit halves, which leaves the groups of four in the order 0, 2, 1, 3.
  const __m256i words = _mm256_packs_epi32(_mm256_cvtps_epi32(x.lo), _mm256_cvtps_epi32(x.hi));
  const __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm_shuffle_epi32(bytes, 0xd8));
}

GG_INLINE F32x16 operator+(F32x16 a, F32x16 b) { return {_mm256_add_ps(a.lo, b.lo), _mm256_add_ps(a.hi, b.hi)}; }
GG_INLINE F32x16 operator-(F32x16 a, F32x16 b) { return {_mm256_sub_ps(a.lo, b.lo), _mm256_sub_ps(a.hi, b.hi)}; }
GG_INLINE F32x16 operator*(F32x16 a, F32x16 b) { return {_mm256_mul_ps(a.lo, b.lo), _mm256_mul_ps(a.hi, b.hi)}; }
GG_INLINE F32x16 operator/(F32x16 a, F32x16 b) { return {_mm256_div_ps(a.lo, b.lo), _mm256_div_ps(a.hi, b.hi)}; }
GG_INLINE F32x16 max(F32x16 a, F32x16 b) { return {_mm256_max_ps(a.lo, b.lo), _mm256_max_ps(a.hi, b.hi)}; }
GG_INLINE F32x16 min(F32x16 a, F32x16 b) { return {_mm256_min_ps(a.lo, b.lo), _mm256_min_ps(a.hi, b.hi)}; }

GG_INLINE F32x16 fma(F32x16 a, F32x16 b, F32x16 c) {
  return {_mm256_fmadd_ps(a.lo, b.lo, c.lo), _mm256_fmadd_ps(a.hi, b.hi, c.hi)};
}

GG_INLINE F32x16 max_magnitude(F32x16 peak, F32x16 x) {
  const auto half = [](__m256 a, __m256 b) {
    return as_float(_mm256_max_epi32(as_int(a), _mm256_and_si256(as_int(b), _mm256_set1_epi32(0x7fffffff))));
  };
  return {half(peak.lo, x.lo), half(peak.hi, x.hi)};
}

GG_INLINE F32x16 shift_into_exponent(F32x16 x) {
  return {as_float(_mm256_slli_epi32(as_int(x.lo), 23)), as_float(_mm256_slli_epi32(as_int(x.hi), 23))};
}

template <int Stride>
GG_INLINE F32x16 swap_lanes(F32x16 x) {
  if constexpr (Stride == 8) return {x.hi, x.lo};
  if constexpr (Stride == 4) return {_mm256_permute2f128_ps(x.lo, x.lo, 1), _mm256_permute2f128_ps(x.hi, x.hi, 1)};
  constexpr int kOrder = Stride == 2 ? 0x4e : 0xb1;
  return {_mm256_permute_ps(x.lo, kOrder), _mm256_permute_ps(x.hi, kOrder)};
}

GG_INLINE float first_lane(F32x16 x) { return _mm256_cvtss_f32(x.lo); }

struct U8x64 {
  __m256i lo, hi;
};

GG_INLINE U8x64 load_bytes(const uint8_t* p) {
  const auto* halves = reinterpret_cast<const __m256i*>(p);
  return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
}

GG_INLINE void store(uint8_t* p, U8x64 x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), x.lo);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p) + 1, x.hi);
}

template <int Shift, int Mask>
GG_INLINE U8x64 bit_field(U8x64 x) {
  // Shifts are of 16-bit words; the mask drops whatever crosses between bytes.
  if constexpr (Shift > 0) x = {_mm256_srli_epi16(x.lo, Shift), _mm256_srli_epi16(x.hi, Shift)};
  if constexpr (Shift < 0) x = {_mm256_slli_epi16(x.lo, -Shift), _mm256_slli_epi16(x.hi, -Shift)};
  const __m256i mask = _mm256_set1_epi8(Mask);
  return {_mm256_and_si256(x.lo, mask), _mm256_and_si256(x.hi, mask)};
}

GG_INLINE U8x64 operator|(U8x64 a, U8x64 b) { return {_mm256_or_si256(a.lo, b.lo), _mm256_or_si256(a.hi, b.hi)}; }

GG_INLINE U8x64 look_up(uint64_t table, U8x64 codes) {
  const __m256i bytes = _mm256_set1_epi64x(table);
  return {_mm256_shuffle_epi8(bytes, codes.lo), _mm256_shuffle_epi8(bytes, codes.hi)};
}

// Factor is 0 or a power of two.
template <unsigned Factor>
GG_INLINE __m256i repeat_times(int32_t x) {
  return Factor ? _mm256_slli_epi32(_mm256_set1_epi32(x), std::countr_zero(Factor)) : _mm256_setzero_si256();
}

#ifdef GG_AVX_VNNI
// AVX-512 has the same instruction in another encoding, which tests can ask for in its place.
#ifndef GG_VNNI_ENCODING
#define GG_VNNI_ENCODING "vex"
#endif

template <int MaxCode, int Zero, int Steps>
struct Dot {
  __m256i lo, hi;

  // The instruction wants one side unsigned, so signed codes are raised by 128.
  GG_INLINE void begin(int32_t negated_sum) { lo = hi = repeat_times<(MaxCode == 255 ? 128 : Zero)>(negated_sum); }

  static GG_INLINE void step(__m256i& sum, __m256i codes, __m256i x) {
    if constexpr (MaxCode == 255) codes = _mm256_xor_si256(codes, _mm256_set1_epi8(-128));
    asm("%{" GG_VNNI_ENCODING "%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(x));
  }

  GG_INLINE void add(U8x64 codes, const int8_t* x) {
    step(lo, codes.lo, repeat_four(x));
    step(hi, codes.hi, repeat_four(x));
  }

  GG_INLINE F32x16 total(int32_t) const { return {_mm256_cvtepi32_ps(lo), _mm256_cvtepi32_ps(hi)}; }
};
#else
template <int MaxCode, int Zero, int Steps>
struct Dot {
  // Small codes are summed in 16 bits and widened once, which saves a third of the instructions.
  static constexpr bool kFits16Bits = 2 * MaxCode * 127 * Steps <= 32767;
  __m256i lo, hi;

  GG_INLINE void begin(int32_t) { lo = hi = _mm256_setzero_si256(); }

  static GG_INLINE __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

  static GG_INLINE __m256i plus(__m256i a, __m256i b) {
    __m256i sum = kFits16Bits ? _mm256_add_epi16(a, b) : _mm256_add_epi32(a, b);
    // Keeps the compiler from reassociating a tile's sums, which spills them.
    asm("" : "+x"(sum));
    return sum;
  }

  static GG_INLINE __m256i step(__m256i codes, __m256i x) {
    // The instruction wants one side unsigned, so signed codes hand their signs to the activations.
    const __m256i pairs = MaxCode == 255 ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes))
                                         : _mm256_maddubs_epi16(codes, x);
    return kFits16Bits ? pairs : widen(pairs);
  }

  GG_INLINE void add(U8x64 codes, const int8_t* x) {
    lo = plus(lo, step(codes.lo, repeat_four(x)));
    hi = plus(hi, step(codes.hi, repeat_four(x)));
  }

  GG_INLINE F32x16 total(int32_t negated_sum) const {
    const auto half = [&](__m256i sum) {
      return _mm256_cvtepi32_ps(_mm256_add_epi32(kFits16Bits ? widen(sum) : sum, repeat_times<Zero>(negated_sum)));
    };
    return {half(lo), half(hi)};
  }
};
#endif

using I16x32 = U8x64;

GG_INLINE I16x32 load_pairs(const int16_t* p) { return load_bytes(reinterpret_cast<const uint8_t*>(p)); }

GG_INLINE void store_pairs(int16_t* p, F32x16 first, F32x16 second) {
  const auto half = [](__m256 a, __m256 b) {
    return _mm256_blend_epi16(_mm256_cvtps_epi32(a), _mm256_slli_epi32(_mm256_cvtps_epi32(b), 16), 0xaa);
  };
  store(reinterpret_cast<uint8_t*>(p), {half(first.lo, second.lo), half(first.hi, second.hi)});
}

struct PairDot {
  __m256i lo, hi;

  static GG_INLINE void step(__m256i& sum, __m256i pairs, __m256i x) {
#ifdef GG_AVX_VNNI
    asm("%{" GG_VNNI_ENCODING "%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(pairs), "x"(x));
#else
    // A tile leaves one register for the products. Given intrinsics, GCC wants more, and spills the sums.
    __m256i products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(pairs), "x"(x));
#endif
  }

  GG_INLINE void begin() { lo = hi = _mm256_setzero_si256(); }

  GG_INLINE void add(I16x32 pairs, const int16_t* x) {
    step(lo, pairs.lo, repeat_four(x));
    step(hi, pairs.hi, repeat_four(x));
  }

  GG_INLINE F32x16 total() const { return {_mm256_cvtepi32_ps(lo), _mm256_cvtepi32_ps(hi)}; }
};

}  // namespace
}  // namespace gg
