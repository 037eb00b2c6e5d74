// The vector interface of portable.h on AArch64 with the dot-product extension. Each vector is four registers.
#pragma once

#include <arm_neon.h>

#include "../layout.h"
#include "tile_shape.h"

#define GG_INLINE inline __attribute__((always_inline))
// The vector whose register i is the expression.
#define GG_QUARTERS(...)                                                               \
  [&]() __attribute__((always_inline)) {                                               \
    const auto at = [&](int i) __attribute__((always_inline)) { return __VA_ARGS__; }; \
    return Quarters<decltype(at(0))>{{at(0), at(1), at(2), at(3)}};                    \
  }                                                                                    \
  ()

namespace gg {
namespace {

// Of 32 registers, a tile needs four for each sum, four for a panel's weights, and a few to unpack them.
constexpr TileShape kIntTile{2, 4, 4}, kFloatTile{2, 6, 6};
constexpr int kMinRowsToUnpack = 24;

template <class Register>
struct Quarters {
  Register part[4];
};

using F32x16 = Quarters<float32x4_t>;
using U8x64 = Quarters<uint8x16_t>;

GG_INLINE uint32x4_t as_int(float32x4_t x) { return vreinterpretq_u32_f32(x); }
GG_INLINE float32x4_t as_float(uint32x4_t x) { return vreinterpretq_f32_u32(x); }

GG_INLINE F32x16 to_floats(int8x16_t x) {
  const int16x8_t words[2] = {vmovl_s8(vget_low_s8(x)), vmovl_high_s8(x)};
  return GG_QUARTERS(vcvtq_f32_s32(i % 2 ? vmovl_high_s16(words[i / 2]) : vmovl_s16(vget_low_s16(words[i / 2]))));
}

GG_INLINE F32x16 splat(float x) {
  const float32x4_t all = vdupq_n_f32(x);
  return {{all, all, all, all}};
}
GG_INLINE F32x16 load(const float* p) { return GG_QUARTERS(vld1q_f32(p + 4 * i)); }
GG_INLINE F32x16 load(const Half* p) {
  return GG_QUARTERS(vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&p[4 * i].bits))));
}
GG_INLINE F32x16 load(const BFloat* p) { return GG_QUARTERS(as_float(vshll_n_u16(vld1_u16(&p[4 * i].bits), 16))); }
GG_INLINE F32x16 load(const int8_t* p) { return to_floats(vld1q_s8(p)); }

GG_INLINE F32x16 load_nibbles(const uint8_t* p, bool high) {
  const uint8x16_t codes = high ? vshrq_n_u8(vld1q_u8(p), 4) : vandq_u8(vld1q_u8(p), vdupq_n_u8(15));
  return to_floats(vsubq_s8(vreinterpretq_s8_u8(codes), vdupq_n_s8(8)));
}

GG_INLINE uint8x16_t look_up(uint64_t table, uint8x16_t codes) {
  return vqtbl1q_u8(vreinterpretq_u8_u64(vdupq_n_u64(table)), codes);
}

GG_INLINE F32x16 load_levels(const uint8_t* p, uint64_t levels) {
  uint64_t bytes = 0;
  std::memcpy(&bytes, p, 6);
  // Each code lies within two bytes, which go to a 16-bit lane.
  const uint8x16_t pairs = {0, 1, 0, 1, 0, 1, 1, 2, 1, 2, 1, 2, 2, 3, 2, 3};
  const int16x8_t shifts = {0, -3, -6, -1, -4, -7, -2, -5};
  const auto eight = [&](uint8x16_t at) {
    return vmovn_u16(vshlq_u16(vreinterpretq_u16_u8(look_up(bytes, at)), shifts));
  };
  const uint8x16_t codes = vcombine_u8(eight(pairs), eight(vaddq_u8(pairs, vdupq_n_u8(3))));
  return to_floats(vreinterpretq_s8_u8(look_up(levels, vandq_u8(codes, vdupq_n_u8(7)))));
}

GG_INLINE void store(float* p, F32x16 x) {
  vst1q_f32(p, x.part[0]);
  vst1q_f32(p + 4, x.part[1]);
  vst1q_f32(p + 8, x.part[2]);
  vst1q_f32(p + 12, x.part[3]);
}

GG_INLINE void store(Half* p, F32x16 x) {
  for (int i = 0; i < 4; ++i) vst1_u16(&p[4 * i].bits, vreinterpret_u16_f16(vcvt_f16_f32(x.part[i])));
}

GG_INLINE void store_rounded(int8_t* p, F32x16 x) {
  const auto words = [&](int i) { return vqmovn_s32(vcvtnq_s32_f32(x.part[i])); };
  const auto bytes = [&](int i) { return vqmovn_s16(vcombine_s16(words(i), words(i + 1))); };
  vst1q_s8(p, vcombine_s8(bytes(0), bytes(2)));
}

GG_INLINE F32x16 operator+(F32x16 a, F32x16 b) { return GG_QUARTERS(vaddq_f32(a.part[i], b.part[i])); }
GG_INLINE F32x16 operator-(F32x16 a, F32x16 b) { return GG_QUARTERS(vsubq_f32(a.part[i], b.part[i])); }
GG_INLINE F32x16 operator*(F32x16 a, F32x16 b) { return GG_QUARTERS(vmulq_f32(a.part[i], b.part[i])); }
GG_INLINE F32x16 operator/(F32x16 a, F32x16 b) { return GG_QUARTERS(vdivq_f32(a.part[i], b.part[i])); }
GG_INLINE F32x16 fma(F32x16 a, F32x16 b, F32x16 c) { return GG_QUARTERS(vfmaq_f32(c.part[i], a.part[i], b.part[i])); }

// Not vmaxq and vminq, which treat NaN and the two zeros differently from the other instruction sets.
GG_INLINE F32x16 max(F32x16 a, F32x16 b) {
  return GG_QUARTERS(vbslq_f32(vcgtq_f32(a.part[i], b.part[i]), a.part[i], b.part[i]));
}

GG_INLINE F32x16 min(F32x16 a, F32x16 b) {
  return GG_QUARTERS(vbslq_f32(vcltq_f32(a.part[i], b.part[i]), a.part[i], b.part[i]));
}

GG_INLINE F32x16 max_magnitude(F32x16 peak, F32x16 x) {
  return GG_QUARTERS(as_float(vmaxq_u32(as_int(peak.part[i]), as_int(vabsq_f32(x.part[i])))));
}

GG_INLINE F32x16 shift_into_exponent(F32x16 x) { return GG_QUARTERS(as_float(vshlq_n_u32(as_int(x.part[i]), 23))); }

template <int Stride>
GG_INLINE F32x16 swap_lanes(F32x16 x) {
  if constexpr (Stride == 1) return GG_QUARTERS(vrev64q_f32(x.part[i]));
  if constexpr (Stride == 2) return GG_QUARTERS(vextq_f32(x.part[i], x.part[i], 2));
  return GG_QUARTERS(x.part[i ^ Stride / 4]);
}

GG_INLINE float first_lane(F32x16 x) { return vgetq_lane_f32(x.part[0], 0); }

GG_INLINE U8x64 load_bytes(const uint8_t* p) { return GG_QUARTERS(vld1q_u8(p + 16 * i)); }

GG_INLINE void store(uint8_t* p, U8x64 x) {
  vst1q_u8(p, x.part[0]);
  vst1q_u8(p + 16, x.part[1]);
  vst1q_u8(p + 32, x.part[2]);
  vst1q_u8(p + 48, x.part[3]);
}

template <int Shift, int Mask>
GG_INLINE U8x64 bit_field(U8x64 x) {
  if constexpr (Shift > 0) x = GG_QUARTERS(vshrq_n_u8(x.part[i], Shift));
  if constexpr (Shift < 0) x = GG_QUARTERS(vshlq_n_u8(x.part[i], -Shift));
  if constexpr (Mask == 0xff00 >> (8 + Shift)) return x;  // the top field needs no mask
  return GG_QUARTERS(vandq_u8(x.part[i], vdupq_n_u8(Mask)));
}

GG_INLINE U8x64 operator|(U8x64 a, U8x64 b) { return GG_QUARTERS(vorrq_u8(a.part[i], b.part[i])); }

GG_INLINE U8x64 look_up(uint64_t table, U8x64 codes) { return GG_QUARTERS(look_up(table, codes.part[i])); }

template <int MaxCode, int Zero, int Steps>
struct Dot {
  Quarters<int32x4_t> sum;

  GG_INLINE void begin(int32_t negated_sum) {
    const int32x4_t all = vdupq_n_s32(Zero * negated_sum);
    sum = {{all, all, all, all}};
  }

  GG_INLINE void add(U8x64 codes, const int8_t* x) {
    int32_t four;
    std::memcpy(&four, x, 4);
    const int8x16_t repeated = vreinterpretq_s8_s32(vdupq_n_s32(four));
    sum = GG_QUARTERS(vdotq_s32(sum.part[i], vreinterpretq_s8_u8(codes.part[i]), repeated));
  }

  GG_INLINE F32x16 total(int32_t) const { return GG_QUARTERS(vcvtq_f32_s32(sum.part[i])); }
};

// The first terms of lanes 0 to 7, their second terms, and the same for lanes 8 to 15.
using I16x32 = Quarters<int16x8_t>;

GG_INLINE I16x32 load_pairs(const int16_t* p) {
  const int16x8x2_t low = vld2q_s16(p), high = vld2q_s16(p + 16);
  return {{low.val[0], low.val[1], high.val[0], high.val[1]}};
}

GG_INLINE void store_pairs(int16_t* p, F32x16 first, F32x16 second) {
  for (int i = 0; i < 4; ++i) {
    const int32x4_t words = vsliq_n_s32(vcvtnq_s32_f32(first.part[i]), vcvtnq_s32_f32(second.part[i]), 16);
    vst1q_s16(p + 8 * i, vreinterpretq_s16_s32(words));
  }
}

struct PairDot {
  Quarters<int32x4_t> sum;

  GG_INLINE void begin() {
    for (int32x4_t& part : sum.part) part = vdupq_n_s32(0);
  }

  GG_INLINE void add(I16x32 pairs, const int16_t* x) {
    int32_t both;
    std::memcpy(&both, x, 4);
    const int16x4_t word = vreinterpret_s16_s32(vdup_n_s32(both));
    const auto add_half = [&](int i) __attribute__((always_inline)) {
      const int16x8_t first = pairs.part[i], second = pairs.part[i + 1];
      int32x4_t &low = sum.part[i], &high = sum.part[i + 1];
      low = vmlal_lane_s16(vmlal_lane_s16(low, vget_low_s16(first), word, 0), vget_low_s16(second), word, 1);
      high = vmlal_high_lane_s16(vmlal_high_lane_s16(high, first, word, 0), second, word, 1);
    };
    add_half(0);
    add_half(2);
  }

  GG_INLINE F32x16 total() const { return GG_QUARTERS(vcvtq_f32_s32(sum.part[i])); }
};

}  // namespace
}  // namespace gg
