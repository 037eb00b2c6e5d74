// The inner product: one panel of 16 weight rows against a few activation rows.
//
// A group's integer sum is exact. Groups then fold into the float sum in column order, each by
// the same operations, so the result is the same for every tile shape.
#pragma once

#include "vector_math.h"

namespace gg {
namespace {

// How far ahead to fetch weights that stream from memory.
constexpr int kPrefetchBytes = 4096;

GG_INLINE void prefetch(const uint8_t* p, int n_bytes) {
  for (int i = 0; i < n_bytes; i += kVectorBytes) __builtin_prefetch(p + kPrefetchBytes + i);
}

template <class Format, int Step>
GG_INLINE U8x64 step_codes(const uint8_t* run) {
  constexpr int kHighBits = Format::kBits - 4;
  const auto vector = [&](int index) { return load_bytes(run + index * kVectorBytes); };
  if constexpr (Format::kBits == 8) {
    return vector(Step);
  } else if constexpr (Format::kBits == 2) {
    return bit_field<2 * Step, 3>(vector(0));
  } else if constexpr (kHighBits == 0) {
    return bit_field<Step % 2 * 4, 15>(vector(Step / 2));
  } else {
    return bit_field<Step % 2 * 4, 15>(vector(Step / 2)) |
           bit_field<kHighBits * Step - 4, ((1 << kHighBits) - 1) << 4>(vector(Format::kRunSteps / 2));
  }
}

// The scale (term 0) or min (term 1) of one group, for each row.
template <class Format>
GG_INLINE F32x16 group_term(const uint8_t* block, int term, int group) {
  const F32x16 value = load(reinterpret_cast<const Half*>(block + Format::term_offset(term)));
  if constexpr (!Format::kIsKQuant) return value;
  return value * load(reinterpret_cast<const int8_t*>(block + Format::factor_offset(term, group)));
}

template <class Format, int Step = 0>
GG_INLINE void unpack_run(const uint8_t* run, uint8_t* out) {
  store(out + Step * kVectorBytes, step_codes<Format, Step>(run));
  if constexpr (Step + 1 < Format::kRunSteps) unpack_run<Format, Step + 1>(run, out);
}

// Rewrites blocks in Format::Unpacked.
template <class Format>
void unpack(const uint8_t* block, int n_blocks, uint8_t* out) {
  using Unpacked = typename Format::Unpacked;
  for (; n_blocks > 0; --n_blocks, block += Format::kBlockBytes, out += Unpacked::kBlockBytes) {
    for (int run = 0; run < Format::kGroups * Format::kGroupRuns; ++run) {
      unpack_run<Format>(block + run * Format::kRunBytes, out + run * Format::kRunSteps * kVectorBytes);
    }
    std::memcpy(out + Unpacked::term_offset(0), block + Format::term_offset(0),
                Format::kBlockBytes - Format::term_offset(0));
  }
}

template <class Format, int Step = 0, class Sum, int Rows, int Chains>
GG_INLINE void add_run(Sum (&dots)[Rows][Chains], const uint8_t* run, const typename Format::Group* x, int column) {
  const U8x64 codes = step_codes<Format, Step>(run);
  GG_UNROLL for (int row = 0; row < Rows; ++row) dots[row][Step % Chains].add(codes, x[row].codes + column + 4 * Step);
  if constexpr (Step + 1 < Format::kRunSteps) add_run<Format, Step + 1>(dots, run, x, column);
}

template <class Format, int Rows, bool Streaming>
GG_INLINE void add_group(const uint8_t* block, int group, const typename Format::Group* x, F32x16 (&sums)[Rows]) {
  using Sum = Dot<Format::kMaxCode, Format::Group::kSize / 4>;
  constexpr int kChains = larger(1, Sum::kChains / Rows);
  Sum dots[Rows][kChains];
  const uint8_t* run = block + group * Format::kGroupBytes;
  _Pragma("GCC unroll 2") for (int column = 0; column < Format::Group::kSize; column += Format::kRunColumns) {
    if constexpr (Streaming) prefetch(run, Format::kRunBytes);
    add_run<Format>(dots, run, x, column);
    run += Format::kRunBytes;
  }
  const F32x16 scale = group_term<Format>(block, 0, group);
  GG_UNROLL for (int row = 0; row < Rows; ++row) {
    GG_UNROLL for (int chain = 1; chain < kChains; ++chain) dots[row][0].merge(dots[row][chain]);
    F32x16 dot = dots[row][0].total();
    // Exact: every term is an integer below 2^24.
    if constexpr (Format::kZero + Sum::kBias != 0)
      dot = fma(splat(x[row].sum), splat(-Format::kZero - Sum::kBias), dot);
    sums[row] = fma(dot, scale * splat(x[row].scale), sums[row]);
    if constexpr (Format::kHasMin) {
      sums[row] = fma(group_term<Format>(block, 1, group), splat(x[row].scale * x[row].sum), sums[row]);
    }
  }
}

template <class Format, int Rows, bool Streaming>
GG_INLINE void add_float_block(const uint8_t* block, const FloatGroup* x, F32x16 (&sums)[Rows]) {
  if constexpr (Streaming) prefetch(block, Format::kBlockBytes);
  F32x16 parts[Rows];
  GG_UNROLL for (int row = 0; row < Rows; ++row) parts[row] = splat(0);
  _Pragma("GCC unroll 4") for (int column = 0; column < FloatGroup::kSize; ++column) {
    const F32x16 weights = load(reinterpret_cast<const typename Format::Element*>(block) + column * kLanes);
    GG_UNROLL for (int row = 0; row < Rows; ++row) parts[row] = fma(weights, splat(x[row].values[column]), parts[row]);
  }
  GG_UNROLL for (int row = 0; row < Rows; ++row) sums[row] = sums[row] + parts[row];
}

// out[row][lane] += the product over `n_blocks` blocks. Successive groups of x lie `x_stride` apart.
template <class Format, int Rows, bool Streaming>
__attribute__((noinline)) void tile(const uint8_t* block, int n_blocks, const typename Format::Group* x,
                                    size_t x_stride, float* out) {
  F32x16 sums[Rows];
  GG_UNROLL for (int row = 0; row < Rows; ++row) sums[row] = load(out + row * kLanes);
  for (; n_blocks > 0; --n_blocks, block += Format::kBlockBytes) {
    if constexpr (Format::kIsFloat) {
      add_float_block<Format, Rows, Streaming>(block, x, sums);
      x += x_stride;
    } else {
      _Pragma("GCC unroll 1") for (int group = 0; group < Format::kGroups; ++group, x += x_stride) {
        add_group<Format, Rows, Streaming>(block, group, x, sums);
      }
    }
  }
  GG_UNROLL for (int row = 0; row < Rows; ++row) store(out + row * kLanes, sums[row]);
}

template <class Format>
constexpr bool is_packed() {
  if constexpr (Format::kIsFloat) {
    return false;
  } else {
    return Format::kBits < 8;
  }
}

template <class Format>
constexpr int tile_rows() {
  return Format::kIsFloat ? kFloatTileRows : kIntTileRows;
}

// `tile`, for any number of activation rows.
template <class Format, bool Streaming = true>
void tiles(const uint8_t* block, int n_blocks, const typename Format::Group* x, size_t x_stride, int n_rows,
           float* out) {
  for_pieces<tile_rows<Format>()>(n_rows, [&](int row, auto rows) {
    tile<Format, rows, Streaming>(block, n_blocks, x + row, x_stride, out + row * kLanes);
  });
}

}  // namespace
}  // namespace gg
