// The vector interface, in plain C++. It defines the bits that the other instruction sets must give.
#pragma once

#include <cmath>

#include "../layout.h"
#include "exact_fma.h"
#include "tile_shape.h"

#define GG_INLINE inline
#define GG_FOR_LANES for (int i = 0; i < kLanes; ++i)

namespace gg {
namespace {

constexpr TileShape kIntTile{1, 2, 2}, kFloatTile{1, 2, 2};
constexpr int kMinRowsToUnpack = 0;  // from this many rows, codes are unpacked once for all tiles; 0 is never

struct F32x16 {
  float lane[kLanes];
};

template <class Lane>
GG_INLINE F32x16 make_lanes(const Lane& lane) {
  F32x16 out;
  GG_FOR_LANES
  out.lane[i] = lane(i);
  return out;
}

GG_INLINE F32x16 splat(float x) {
  return make_lanes([&](int) { return x; });
}
GG_INLINE F32x16 load(const float* p) {
  return make_lanes([&](int i) { return p[i]; });
}
GG_INLINE F32x16 load(const Half* p) {
  return make_lanes([&](int i) { return to_float(p[i]); });
}
GG_INLINE F32x16 load(const BFloat* p) {
  return make_lanes([&](int i) { return to_float(p[i]); });
}
GG_INLINE F32x16 load(const int8_t* p) {
  return make_lanes([&](int i) { return float(p[i]); });
}
GG_INLINE void store(float* p, F32x16 x) {
  GG_FOR_LANES
  p[i] = x.lane[i];
}

GG_INLINE void store(Half* p, F32x16 x) {
  GG_FOR_LANES
  p[i] = to_half(x.lane[i]);
}

// Each nibble less 8.
GG_INLINE F32x16 load_nibbles(const uint8_t* p, bool high) {
  return make_lanes([&](int i) { return float((high ? p[i] >> 4 : p[i] & 15) - 8); });
}

// Three bits for each lane, lowest first, pick a signed byte of `levels`. May read a seventh byte.
GG_INLINE F32x16 load_levels(const uint8_t* p, uint64_t levels) {
  uint64_t codes = 0;
  std::memcpy(&codes, p, 6);
  return make_lanes([&](int i) { return float(static_cast<int8_t>(levels >> 8 * (codes >> 3 * i & 7))); });
}

// Rounds ties to even. Lanes lie within [-127, 127], or are NaN, which stores any value.
GG_INLINE void store_rounded(int8_t* p, F32x16 x) {
  GG_FOR_LANES
  p[i] = x.lane[i] == x.lane[i] ? static_cast<int8_t>(std::nearbyint(x.lane[i])) : 0;
}

GG_INLINE F32x16 operator+(F32x16 a, F32x16 b) {
  return make_lanes([&](int i) { return a.lane[i] + b.lane[i]; });
}
GG_INLINE F32x16 operator-(F32x16 a, F32x16 b) {
  return make_lanes([&](int i) { return a.lane[i] - b.lane[i]; });
}
GG_INLINE F32x16 operator*(F32x16 a, F32x16 b) {
  return make_lanes([&](int i) { return a.lane[i] * b.lane[i]; });
}
GG_INLINE F32x16 operator/(F32x16 a, F32x16 b) {
  return make_lanes([&](int i) { return a.lane[i] / b.lane[i]; });
}

// Inlined into every unrolled tile, it would be most of the code.
__attribute__((noinline)) F32x16 fma(const F32x16& a, const F32x16& b, const F32x16& c) {
  return make_lanes([&](int i) { return exact_fma(a.lane[i], b.lane[i], c.lane[i]); });
}

// If either is NaN, these two give b.
GG_INLINE F32x16 max(F32x16 a, F32x16 b) {
  return make_lanes([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}

GG_INLINE F32x16 min(F32x16 a, F32x16 b) {
  return make_lanes([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}

// max(peak, |x|), compared as integers so that NaN beats everything.
GG_INLINE F32x16 max_magnitude(F32x16 peak, F32x16 x) {
  return make_lanes([&](int i) {
    const uint32_t a = std::bit_cast<uint32_t>(peak.lane[i]), b = std::bit_cast<uint32_t>(x.lane[i]) & 0x7fffffffu;
    return std::bit_cast<float>(a > b ? a : b);
  });
}

// Moves the low bits of each lane into the exponent field.
GG_INLINE F32x16 shift_into_exponent(F32x16 x) {
  return make_lanes([&](int i) { return std::bit_cast<float>(std::bit_cast<uint32_t>(x.lane[i]) << 23); });
}

// Lane i takes lane i ^ Stride.
template <int Stride>
GG_INLINE F32x16 swap_lanes(F32x16 x) {
  return make_lanes([&](int i) { return x.lane[i ^ Stride]; });
}

GG_INLINE float first_lane(F32x16 x) { return x.lane[0]; }

struct U8x64 {
  uint8_t byte[kVectorBytes];
};

GG_INLINE U8x64 load_bytes(const uint8_t* p) {
  U8x64 out;
  std::memcpy(out.byte, p, kVectorBytes);
  return out;
}

GG_INLINE void store(uint8_t* p, U8x64 x) { std::memcpy(p, x.byte, kVectorBytes); }

// (byte >> Shift) & Mask, where a negative shift goes left.
template <int Shift, int Mask>
GG_INLINE U8x64 bit_field(U8x64 x) {
  for (uint8_t& byte : x.byte) byte = static_cast<uint8_t>(byte << 8 >> (8 + Shift) & Mask);
  return x;
}

GG_INLINE U8x64 operator|(U8x64 a, U8x64 b) {
  for (int i = 0; i < kVectorBytes; ++i) a.byte[i] |= b.byte[i];
  return a;
}

// Each code, which is below 8, picks a byte of `table`.
GG_INLINE U8x64 look_up(uint64_t table, U8x64 codes) {
  for (uint8_t& byte : codes.byte) byte = static_cast<uint8_t>(table >> 8 * byte);
  return codes;
}

// The exact sum over at most `Steps` steps of (code - Zero) * activation, for each lane. Zero's share
// comes from the negated sum of the activations, which an instruction set may take in first or last.
template <int MaxCode, int Zero, int Steps>
struct Dot {
  int32_t sum[kLanes];

  GG_INLINE void begin(int32_t negated_sum) {
    for (int32_t& lane : sum) lane = Zero * negated_sum;
  }
  GG_INLINE void add(const U8x64& codes, const int8_t* x) {
    for (int i = 0; i < kLanes; ++i) {
      for (int j = 0; j < 4; ++j) sum[i] += static_cast<int8_t>(codes.byte[4 * i + j]) * x[j];
    }
  }
  GG_INLINE F32x16 total(int32_t /*negated_sum*/) const {
    return make_lanes([&](int i) { return float(sum[i]); });
  }
};

// Two 16-bit terms for each lane.
struct I16x32 {
  int16_t term[kLanes][2];
};

GG_INLINE I16x32 load_pairs(const int16_t* p) {
  I16x32 pairs;
  std::memcpy(&pairs, p, sizeof pairs);
  return pairs;
}

// Rounds ties to even. Lanes lie within [-32767, 32767], or are NaN, which stores any value.
GG_INLINE void store_pairs(int16_t* p, F32x16 first, F32x16 second) {
  const auto rounded = [](float x) { return static_cast<int16_t>(x == x ? std::nearbyint(x) : 0); };
  for (int i = 0; i < kLanes; ++i) {
    p[2 * i] = rounded(first.lane[i]);
    p[2 * i + 1] = rounded(second.lane[i]);
  }
}

// The exact sum of each lane's two terms times the two at x, over some steps. The caller keeps it below 2^31.
struct PairDot {
  int32_t sum[kLanes];

  GG_INLINE void begin() { std::memset(sum, 0, sizeof sum); }
  GG_INLINE void add(const I16x32& pairs, const int16_t* x) {
    for (int i = 0; i < kLanes; ++i) sum[i] += pairs.term[i][0] * x[0] + pairs.term[i][1] * x[1];
  }
  GG_INLINE F32x16 total() const {
    return make_lanes([&](int i) { return float(sum[i]); });
  }
};

}  // namespace
}  // namespace gg
