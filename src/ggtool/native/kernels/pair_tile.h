// Products of 16-bit integers. x86 multiplies twice as many of those as floats, and their sums are exact.
//
// A word holds two neighbouring terms of a sum. A step multiplies a vector of words, one for each lane, by one word.
#pragma once

#include "vector_math.h"

namespace gg {
namespace {

constexpr int kPairRows = kFloatTile.max_rows, kPairPanels = kFloatTile.panels_at_once(kPairRows);
constexpr int kPairElements = 2 * kLanes;  // in a vector of words

// Vectors of words, as [panel][step], and single words, as [step][row]. Strides count 16-bit elements.
struct PairOperands {
  const int16_t* panels;
  ptrdiff_t panel_stride;
  const int16_t* words;
  ptrdiff_t step_stride;
  const float* row_scales;
};

// out[panel][row] = the row's scale times its product with the panel, for kPairPanels and whole tiles of rows.
// A tile takes every register of AVX2, so it is kept apart from its callers.
__attribute__((noinline)) void scaled_products(const PairOperands in, int n_steps, int n_rows, float* out,
                                               ptrdiff_t out_stride) {
  for (int first = 0; first < n_rows; first += kPairRows) {
    PairDot dots[kPairRows][kPairPanels];
    GG_UNROLL for (int i = 0; i < kPairRows * kPairPanels; ++i) dots[i / kPairPanels][i % kPairPanels].begin();
    ptrdiff_t step = 0;
    GG_ROLLED do {
      I16x32 pairs[kPairPanels];
      GG_UNROLL for (int i = 0; i < kPairPanels; ++i) {
        pairs[i] = load_pairs(in.panels + i * in.panel_stride + step * kPairElements);
      }
      GG_UNROLL for (int row = 0; row < kPairRows; ++row) {
        const int16_t* word = in.words + step * in.step_stride + 2 * (first + row);
        GG_UNROLL for (int i = 0; i < kPairPanels; ++i) dots[row][i].add(pairs[i], word);
      }
    }
    while (++step < n_steps)
      ;
    GG_UNROLL for (int row = 0; row < kPairRows; ++row) {
      const F32x16 scale = splat(in.row_scales[first + row]);
      GG_UNROLL for (int i = 0; i < kPairPanels; ++i) {
        store(out + i * out_stride + (first + row) * kLanes, dots[row][i].total() * scale);
      }
    }
  }
}

}  // namespace
}  // namespace gg
