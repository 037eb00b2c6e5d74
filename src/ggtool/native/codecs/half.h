// Scalar conversions of the two 16-bit float types. They give the same bits as F16C.
#pragma once

#include <bit>
#include <cstdint>

namespace gg {

struct Half {
  uint16_t bits;
};

struct BFloat {
  uint16_t bits;
};

static inline float to_float(float x) { return x; }

static inline float to_float(BFloat x) { return std::bit_cast<float>(uint32_t{x.bits} << 16); }

static inline float to_float(Half x) {
  const uint32_t sign = uint32_t{x.bits & 0x8000u} << 16;
  const uint32_t shifted = uint32_t{x.bits & 0x7fffu} << 13;
  // Multiplying by 2^(127 - 15) rebiases the exponent and normalises subnormals.
  const uint32_t finite = std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112f);
  return std::bit_cast<float>(sign | (shifted >= 0x0f800000u ? shifted | 0x7f800000u : finite));
}

// Rounds to nearest, ties to even.
static inline Half to_half(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  const uint32_t magnitude = bits & 0x7fffffffu;
  uint32_t half;
  if (magnitude >= 0x47800000u) {  // 65536 and up, or NaN
    half = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  } else if (magnitude < 0x38800000u) {
    // Subnormal. The last place of 0.5f is 2^-24, the unit of these, so the addition rounds.
    half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u;
  } else {
    half = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  }
  return {static_cast<uint16_t>((bits >> 16 & 0x8000u) | half)};
}

}  // namespace gg
