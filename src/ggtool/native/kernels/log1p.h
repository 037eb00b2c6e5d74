// ln(1 + x) with the same bits on every system. C libraries differ in log1pf's last bit, which a DeltaNet's state
// keeps.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>

namespace gg {
namespace {

// Within one unit in the last place, for x from 0 to 2^30, and NaN for NaN. The method and its constants are fdlibm's.
// The order of the sums gives the roundings of glibc up to 2.40, which saved slots hold.
inline float log_one_plus(float x) {
  // 1 + x = 2^n (1 + f), with 1 + f within a factor of sqrt(2) of 1. `lost` is the share that rounding took from 1 + x.
  float n = 0, f = x, lost = 0;
  if (x >= 0x1.a827aep-2f) {
    const float sum = 1 + x;
    const int32_t bits = std::bit_cast<int32_t>(sum), exponent = (bits - std::bit_cast<int32_t>(0x1.6a09eep-1f)) >> 23;
    n = float(exponent);
    f = std::bit_cast<float>(bits - (exponent << 23)) - 1;
    if (exponent) lost = (sum < 2 ? x - (sum - 1) : 1 - (sum - x)) / sum;
  }
  // ln(1 + f) = 2 atanh(s) = 2s + s * series.
  const float s = f / (2 + f), half_square = 0.5f * f * f;
  float series = 0;
  for (float term : {0.14798199f, 0.15313838f, 0.18183573f, 0.22222199f, 0.2857143f, 0.4f, 0.6666667f}) {
    series = (series + term) * (s * s);
  }
  constexpr float kLn2High = 0x1.62e3p-1f, kLn2Low = 0x1.2fefa2p-17f;
  return n * kLn2High - ((half_square - (s * (half_square + series) + (n * kLn2Low + lost))) - f);
}

}  // namespace
}  // namespace gg
