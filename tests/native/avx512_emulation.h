// Stands in for <immintrin.h>, so that the AVX-512 kernels can be tested on an AVX2 processor.
// SIMDe supplies the intrinsics. The conversions that its version 0.7 lacks are two AVX2 halves.
#pragma once

#include <immintrin.h>

#include <cstring>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define GG_INLINE inline

// GCC has declared the real 512-bit types, which are the same vectors as SIMDe's.
template <class Whole, class Part, class Input, class Convert>
static Whole by_halves(const Input& input, const Convert& convert) {
  Whole whole;
  for (size_t half = 0; half < 2; ++half) {
    Part part{};
    std::memcpy(&part, reinterpret_cast<const char*>(&input) + half * sizeof input / 2, sizeof input / 2);
    const auto result = convert(part);
    std::memcpy(reinterpret_cast<char*>(&whole) + half * sizeof result, &result, sizeof result);
  }
  return whole;
}

#define GG_BY_HALVES(Whole, Part, name, input) \
  (by_halves<Whole, Part>(input, [](Part part) { return _mm256_##name(part); }))

#undef _mm512_cvtph_ps
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) \
  (by_halves<__m256i, __m256>(x, [](__m256 part) { return _mm256_cvtps_ph(part, rounding); }))
#define _mm512_cvtph_ps(x) GG_BY_HALVES(__m512, __m128i, cvtph_ps, x)
#define _mm512_cvtepi8_epi32(x) GG_BY_HALVES(__m512i, __m128i, cvtepi8_epi32, x)
#define _mm512_cvtepu8_epi32(x) GG_BY_HALVES(__m512i, __m128i, cvtepu8_epi32, x)
#define _mm512_cvtepu16_epi32(x) GG_BY_HALVES(__m512i, __m128i, cvtepu16_epi32, x)
#define _mm512_cvtepi32_ps(x) GG_BY_HALVES(__m512, __m256i, cvtepi32_ps, x)
#define _mm512_cvtps_epi32(x) GG_BY_HALVES(__m512i, __m256, cvtps_epi32, x)

// SIMDe 0.7 declares this name with four arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16(a, b) simde_mm512_madd_epi16(a, b)
