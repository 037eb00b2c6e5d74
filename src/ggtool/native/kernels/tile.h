// The inner product: a sheaf of four panels, 64 weight rows in all, against a few activation rows.
//
// A group's integer sum is exact, and stays in a register. Groups then fold into the float sums in
// memory, in column order and each by the same operations, so every tile shape gives the same bits.
#pragma once

#include "unpack.h"

namespace gg {
namespace {

constexpr int kSheafPanels = 4, kSheafLanes = kSheafPanels * kLanes;
constexpr int kPrefetchBytes = 1024;  // how far ahead of its reads a stream of weights is fetched

// The same block of four panels. They may lie anywhere, and a panel may stand in for a missing one.
struct Sheaf {
  const uint8_t* panels[kSheafPanels];
};

// What a tile fetches for the tiles after it: in each panel, from `offset` on, `block_bytes` for
// each block that it reads itself. The addresses need not be valid.
struct Lookahead {
  ptrdiff_t offset, block_bytes;
};

template <int Panels>
GG_INLINE void prefetch(const uint8_t* const* panels, ptrdiff_t offset) {
  GG_UNROLL for (int i = 0; i < Panels; ++i) __builtin_prefetch(panels[i] + offset);
}

// Spreads the prefetches of one block evenly over its arithmetic.
template <class Format>
struct Prefetcher {
  static constexpr int kLines = ceil_div(Format::kBlockBytes, kVectorBytes);
  ptrdiff_t offset, pace;

  template <int Panels>
  GG_INLINE void next(const uint8_t* const* panels) {
    prefetch<Panels>(panels, offset);
    offset += pace;
  }
};

template <class Format, bool Fetches, int Step = 0, class Sum, int Rows, int Panels>
GG_INLINE void add_run(Sum (&dots)[Rows][Panels], const uint8_t* const* panels, size_t run,
                       const typename Format::Group* x, int column, Prefetcher<Format>& ahead) {
  if constexpr (Fetches && Step * Format::kBits % 8 < Format::kBits) ahead.template next<Panels>(panels);
  U8x64 codes[Panels];
  GG_UNROLL for (int i = 0; i < Panels; ++i) codes[i] = step_codes<Format, Step>(panels[i] + run);
  GG_UNROLL for (int row = 0; row < Rows; ++row) {
    GG_UNROLL for (int i = 0; i < Panels; ++i) dots[row][i].add(codes[i], x[row].codes + column + 4 * Step);
  }
  if constexpr (Step + 1 < Format::kRunSteps) add_run<Format, Fetches, Step + 1>(dots, panels, run, x, column, ahead);
}

template <class Format, int Rows, int Panels, bool Fetches>
GG_INLINE void add_int_block(const uint8_t* const* panels, size_t block, const typename Format::Group* x,
                             size_t x_stride, Prefetcher<Format> ahead, float* out) {
  using Sum = Dot<Format::kMaxCode, Format::kZero, Format::Group::kSize / 4>;
  size_t run = block;
  GG_ROLLED for (int group = 0; group < Format::kGroups; ++group, x += x_stride) {
    Sum dots[Rows][Panels];
    GG_UNROLL for (int i = 0; i < Rows * Panels; ++i) dots[i / Panels][i % Panels].begin(x[i / Panels].negated_sum);
    GG_ROLLED for (int column = 0; column < Format::Group::kSize; column += Format::kRunColumns) {
      add_run<Format, Fetches>(dots, panels, run, x, column, ahead);
      run += Format::kRunBytes;
    }
    GG_UNROLL for (int i = 0; i < Panels; ++i) {
      const F32x16 scale = group_term<Format>(panels[i] + block, 0, group);
      [[maybe_unused]] const F32x16 min = Format::kHasMin ? group_term<Format>(panels[i] + block, 1, group) : scale;
      GG_UNROLL for (int row = 0; row < Rows; ++row) {
        float* at = out + row * kSheafLanes + i * kLanes;
        F32x16 sum = fma(dots[row][i].total(x[row].negated_sum), scale * splat(x[row].scale), load(at));
        if constexpr (Format::kHasMin) sum = fma(min, splat(x[row].scale * float(-x[row].negated_sum)), sum);
        store(at, sum);
      }
    }
  }
  GG_UNROLL for (int line = Format::term_offset(0) / kVectorBytes; Fetches && line < ahead.kLines; ++line) {
    ahead.template next<Panels>(panels);
  }
}

template <class Format, int Rows, int Panels>
GG_INLINE void add_float_block(const uint8_t* const* panels, size_t block, const FloatGroup* x,
                               Prefetcher<Format> ahead, float* out) {
  using Element = typename Format::Element;
  constexpr int kLineColumns = kVectorBytes / (kLanes * sizeof(Element));
  F32x16 parts[Rows][Panels];
  GG_UNROLL for (int i = 0; i < Rows * Panels; ++i) parts[i / Panels][i % Panels] = splat(0);
  GG_ROLLED for (int first = 0; first < FloatGroup::kSize; first += kLineColumns) {
    ahead.template next<Panels>(panels);
    GG_UNROLL for (int column = first; column < first + kLineColumns; ++column) {
      F32x16 weights[Panels];
      GG_UNROLL for (int i = 0; i < Panels; ++i) {
        weights[i] = load(reinterpret_cast<const Element*>(panels[i] + block) + column * kLanes);
      }
      GG_UNROLL for (int row = 0; row < Rows; ++row) {
        const F32x16 value = splat(x[row].values[column]);
        GG_UNROLL for (int i = 0; i < Panels; ++i) parts[row][i] = fma(weights[i], value, parts[row][i]);
      }
    }
  }
  GG_UNROLL for (int i = 0; i < Rows * Panels; ++i) {
    float* at = out + i / Panels * kSheafLanes + i % Panels * kLanes;
    store(at, load(at) + parts[i / Panels][i % Panels]);
  }
}

template <class Format>
constexpr TileShape kTileShape = Format::kIsFloat ? kFloatTile : kIntTile;

template <class Format>
constexpr int kTileRows = kTileShape<Format>.max_rows;

// out[row][panel][lane] += the product over `n_blocks` blocks. Successive groups of x lie `x_stride` apart.
template <class Format, int Rows, bool Fetches>
__attribute__((noinline)) void tile(const Sheaf& source, int n_blocks, const typename Format::Group* x, size_t x_stride,
                                    Lookahead lookahead, float* out) {
  constexpr int kPanels = kTileShape<Format>.panels_at_once(Rows);
  const Sheaf sheaf = source;
  Prefetcher<Format> ahead{lookahead.offset, ceil_div(int(lookahead.block_bytes), Prefetcher<Format>::kLines)};
  for (size_t block = 0; block < n_blocks * Format::kBlockBytes; block += Format::kBlockBytes) {
    GG_ROLLED for (int first = 0; first < kSheafPanels; first += kPanels) {
      const uint8_t* const* panels = sheaf.panels + first;
      if constexpr (Format::kIsFloat) {
        add_float_block<Format, Rows, kPanels>(panels, block, x, ahead, out + first * kLanes);
      } else {
        add_int_block<Format, Rows, kPanels, Fetches>(panels, block, x, x_stride, ahead, out + first * kLanes);
      }
    }
    x += Format::kBlockColumns / Format::Group::kSize * x_stride;
    ahead.offset += lookahead.block_bytes;
  }
}

// `tile`, for any number of activation rows. Between them the tiles fetch as many blocks as they
// read, starting `distance` bytes on, so memory and arithmetic overlap at every width.
template <class Format, bool Fetches = true>
void tiles(const Sheaf& sheaf, int n_blocks, const typename Format::Group* x, size_t x_stride, int n_rows,
           ptrdiff_t distance, float* out) {
  Lookahead ahead{distance, ceil_div(Format::kBlockBytes, ceil_div(n_rows, kTileRows<Format>))};
  for_pieces<kTileRows<Format>>(n_rows, [&](int row, auto rows) {
    tile<Format, rows, Fetches>(sheaf, n_blocks, x + row, x_stride, ahead, out + row * kSheafLanes);
    ahead.offset += n_blocks * ahead.block_bytes;
  });
}

}  // namespace
}  // namespace gg
