// Choose the grid, weight = scale * code + min, on which a group of weights loses least.
//
// Four groups are fitted at once, one in each lane of a vector that every 64-bit processor has. No sum
// crosses lanes. A search rounds the group at several trial spacings, solves for the best scale and
// min given each trial's codes, and keeps the trial with the least weighted squared error.
#pragma once

#include <initializer_list>

namespace gg::fit {

constexpr int kGroups = 4;
using Lanes = float __attribute__((vector_size(4 * kGroups)));
using IntLanes = int __attribute__((vector_size(4 * kGroups)));

inline Lanes all(float x) { return Lanes{} + x; }
#ifdef __SSE__  // the same values; GCC would spend four instructions on each
inline Lanes larger(Lanes a, Lanes b) { return __builtin_ia32_maxps(a, b); }
inline Lanes smaller(Lanes a, Lanes b) { return __builtin_ia32_minps(a, b); }
#else
inline Lanes larger(Lanes a, Lanes b) { return a > b ? a : b; }
inline Lanes smaller(Lanes a, Lanes b) { return a < b ? a : b; }
#endif
inline Lanes magnitude(Lanes x) { return Lanes(IntLanes(x) & 0x7fffffff); }
inline Lanes clamp(Lanes x, float low, float high) { return smaller(larger(x, all(low)), all(high)); }  // NaN is `low`
inline Lanes ratio(Lanes a, Lanes b) { return magnitude(b) > 1e-30f ? a / b : Lanes{}; }

// Floats near this have no bits left for a fraction, so adding it rounds.
constexpr float kRounder = 0x1.8p23f;
inline Lanes nearest(Lanes x, float low, float high) { return clamp(x, low, high) + kRounder - kRounder; }

struct Grid {
  Lanes scale{}, min{};
};

// How far from the grid's end, in codes, each trial puts the group's last weight.
struct Trials {
  float first, step;
  int count;
  float offset(int trial) const { return first + step * float(trial); }
};

// Codes run from Low to High. Only grids that start at 0 have a min.
template <int Size, int Low, int High>
struct Groups {
  static constexpr bool kHasMin = Low == 0;
  Lanes x[Size], cost[Size], codes[Size];  // `cost` multiplies a weight's squared error

  // The first of the weights that are furthest from zero.
  Lanes extreme() const {
    Lanes found{};
    for (Lanes value : x) found = magnitude(value) > magnitude(found) ? value : found;
    return found;
  }

  void round_to(Grid grid) {
    const Lanes inverse = ratio(all(1), grid.scale);
    for (int i = 0; i < Size; ++i) codes[i] = nearest((x[i] - grid.min) * inverse, Low, High);
  }

  // What rounding to `grid` would cost.
  Lanes cost_of(Grid grid) const {
    const Lanes inverse = ratio(all(1), grid.scale);
    Lanes total{};
    for (int i = 0; i < Size; ++i) {
      const Lanes above = kHasMin ? x[i] - grid.min : x[i];
      const Lanes miss = above - nearest(above * inverse, Low, High) * grid.scale;
      total += cost[i] * miss * miss;
    }
    return total;
  }

  // Each trial puts the extreme weight near code Low, which is the longer side of the grid.
  Grid search_scale(Trials trials) const {
    const Lanes peak = extreme(), inverse_peak = ratio(all(1), peak);
    Lanes best_scale = peak / float(Low), best_gain{};
    for (int trial = 0; trial < trials.count; ++trial) {
      const Lanes inverse = inverse_peak * (Low + trials.offset(trial));
      Lanes code_x{}, code_code{};
      for (int i = 0; i < Size; ++i) {
        const Lanes code = nearest(x[i] * inverse, Low, High), weighted = cost[i] * code;
        code_x += weighted * x[i];
        code_code += weighted * code;
      }
      const Lanes scale = ratio(code_x, code_code), gain = scale * code_x;  // the error is a constant less `gain`
      best_scale = gain > best_gain ? scale : best_scale;
      best_gain = larger(gain, best_gain);
    }
    return {best_scale};
  }

  // Each trial spreads the group's range over about High steps. With `reaches_zero`, min is never positive.
  Grid search_scale_and_min(Trials trials, bool reaches_zero) const {
    Lanes low = reaches_zero ? Lanes{} : x[0], high = x[0], total_cost{}, mean{};
    for (int i = 0; i < Size; ++i) {
      low = smaller(low, x[i]);
      high = larger(high, x[i]);
      total_cost += cost[i];
      mean += cost[i] * x[i];
    }
    mean = ratio(mean, total_cost);
    Grid best{(high - low) / float(High), low};
    Lanes best_gain{};
    for (int trial = 0; trial < trials.count; ++trial) {
      const Lanes inverse = ratio(all(High + trials.offset(trial)), high - low);
      // Sums are taken about the mean and its code, or one costly column would cancel all their precision.
      const Lanes middle = nearest((mean - low) * inverse, Low, High), rounder = middle + kRounder;
      Lanes code_sum{}, code_x{}, code_code{};
      for (int i = 0; i < Size; ++i) {
        const Lanes code = smaller((x[i] - low) * inverse, all(High)) + kRounder - rounder, weighted = cost[i] * code;
        code_sum += weighted;
        code_x += weighted * (x[i] - mean);
        code_code += weighted * code;
      }
      const Lanes mean_code = ratio(code_sum, total_cost), scale = ratio(code_x, code_code - code_sum * mean_code);
      const Lanes min = mean - scale * (middle + mean_code), gain = scale * code_x;
      const IntLanes is_better = (gain > best_gain) & (scale > 0) & (reaches_zero ? min <= 0 : ~IntLanes{});
      best = {is_better ? scale : best.scale, is_better ? min : best.min};
      best_gain = is_better ? gain : best_gain;
    }
    return best;
  }

  // A K-quant's terms are integer multiples of its block's `units`. Of the multiples around `ideal`, the best.
  Grid search_factors(Grid ideal, Grid units, float least, float most) const {
    const Grid centre{nearest(ratio(ideal.scale, units.scale), least, most),
                      nearest(ratio(ideal.min, units.min), least, most)};
    Grid best = centre;
    Lanes best_cost = all(__builtin_inff());
    for (float scale_step : {0, -1, 1}) {
      for (float min_step : {0, -1, 1}) {
        const Grid trial{clamp(centre.scale + scale_step, least, most), clamp(centre.min + min_step, least, most)};
        const Lanes trial_cost = cost_of({trial.scale * units.scale, trial.min * units.min});
        const IntLanes is_better = trial_cost < best_cost;
        best = {is_better ? trial.scale : best.scale, is_better ? trial.min : best.min};
        best_cost = smaller(trial_cost, best_cost);
        if (!kHasMin) break;
      }
    }
    return best;
  }
};

}  // namespace gg::fit
