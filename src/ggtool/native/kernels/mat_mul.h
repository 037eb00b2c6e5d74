// Matrix products. A thread takes one patch at a time: a sheaf of panels, for up to 96 rows.
//
// A sheaf has one panel from each quarter of the matrix. So a run of sheaves reads four unbroken
// streams, and the prefetches at the end of one sheaf are the start of the next.
//
// With more rows than one tile takes, a sheaf is cut into slices of columns that stay in the L1
// cache for every tile. With many more, each slice is first unpacked to a byte for each code.
#pragma once

#include "../ops.h"
#include "../thread_pool.h"
#include "tile.h"

namespace gg {
namespace {

constexpr int kPatchRows = 96;        // their sums take 24 kB of the L1 cache
constexpr int kPatchRowStep = 12;     // whole tiles of four or six rows
constexpr int kSliceBytes = 2304;     // of each panel: 128 columns of bytes and their scales
constexpr int kPatchesPerThread = 4;  // so that the last patch is short beside the whole job

struct Patch {
  int sheaf, first_row, n_rows;
  int n_batch_rows;
};

struct PatchMemory {
  alignas(64) float sums[2][kPatchRows * kSheafLanes];  // [product][row][panel][lane]
  alignas(64) uint8_t slice[kSheafPanels][2 * kSliceBytes + 512];
};

inline int count_sheaves(const Matrix& matrix) { return ceil_div(matrix.n_rows, kSheafLanes); }

// Up to three of a matrix's last panels do not exist.
inline int panel_of(const Matrix& matrix, int sheaf, int index) { return sheaf + index * count_sheaves(matrix); }

template <class Format>
void multiply_patch(const Product& product, const Patch& patch, float* sums, PatchMemory& memory) {
  constexpr int kBlockGroups = Format::kBlockColumns / Format::Group::kSize;
  const Matrix& matrix = product.matrix;
  const int n_blocks = ceil_div(matrix.n_columns, Format::kBlockColumns);
  Sheaf sheaf;
  for (int i = 0; i < kSheafPanels; ++i) {
    const int panel = panel_of(matrix, patch.sheaf, i);
    sheaf.panels[i] =
        matrix.panels + (panel * kLanes < matrix.n_rows ? panel : patch.sheaf) * panel_bytes<Format>(matrix.n_columns);
  }
  const auto* x = reinterpret_cast<const typename Format::Group*>(product.x.groups) + patch.first_row;
  const size_t x_stride = patch.n_batch_rows;
  const auto for_slices = [&](int slice_blocks, const auto& body) {
    for (int done = 0; done < n_blocks; done += slice_blocks) {
      body(smaller(slice_blocks, n_blocks - done));
      x += slice_blocks * kBlockGroups * x_stride;
      for (const uint8_t*& panel : sheaf.panels) panel += slice_blocks * Format::kBlockBytes;
    }
  };

  std::memset(sums, 0, sizeof(float) * patch.n_rows * kSheafLanes);
  if (patch.n_rows <= kTileRows<Format>)
    return tiles<Format>(sheaf, n_blocks, x, x_stride, patch.n_rows, kPrefetchBytes, sums);
  if constexpr (kMinRowsToUnpack > 0 && is_packed<Format>()) {
    using Unpacked = typename Format::Unpacked;
    static_assert(Unpacked::kBlockBytes <= sizeof memory.slice[0]);
    if (patch.n_rows >= kMinRowsToUnpack) {
      const Sheaf slice{{memory.slice[0], memory.slice[1], memory.slice[2], memory.slice[3]}};
      return for_slices(larger(1, kSliceBytes / Unpacked::kBlockBytes), [&](int n) {
        for (int i = 0; i < kSheafPanels; ++i) {
          for (size_t at = 0; at < n * Format::kBlockBytes; at += kVectorBytes)
            prefetch<1>(sheaf.panels + i, kPrefetchBytes + at);
          unpack<Format>(sheaf.panels[i], n, memory.slice[i]);
        }
        tiles<Unpacked, false>(slice, n, x, x_stride, patch.n_rows, 0, sums);
      });
    }
  }
  constexpr int kSliceBlocks = larger(1, kSliceBytes / Format::kBlockBytes);
  for_slices(kSliceBlocks, [&](int n) {
    tiles<Format>(sheaf, n, x, x_stride, patch.n_rows, n * Format::kBlockBytes + kPrefetchBytes, sums);
  });
}

inline void multiply_patch(const Product& product, const Patch& patch, float* sums, PatchMemory& memory) {
  with_format(product.matrix.type, [&]<class Format>(Format) { multiply_patch<Format>(product, patch, sums, memory); });
}

// Calls body(patch, memory) for every sheaf and row. Rows are cut finer where sheaves are too few for the threads.
template <class Body>
void for_patches(ThreadPool& pool, int n_sheaves, int n_rows, const Body& body) {
  if (n_rows == 0) return;
  const int n_cuts_for_threads =
      smaller(kPatchesPerThread * pool.n_threads() / n_sheaves, n_rows / (2 * kPatchRowStep));
  const int patch_rows =
      round_up(ceil_div(n_rows, larger(ceil_div(n_rows, kPatchRows), n_cuts_for_threads)), kPatchRowStep);
  pool.for_each(ceil_div(n_rows, patch_rows) * n_sheaves, [&](int item, Scratch& scratch) {
    const int row = item / n_sheaves * patch_rows;
    body(Patch{item % n_sheaves, row, smaller(patch_rows, n_rows - row), n_rows}, *scratch.take<PatchMemory>(1));
  });
}

// Calls body(index into the patch's sums, first output column, live lanes, output) for each vector of a patch.
template <class Body>
GG_INLINE void for_outputs(const Matrix& matrix, const Patch& patch, float* out, const Body& body) {
  for (int i = 0; i < kSheafPanels; ++i) {
    const int column = panel_of(matrix, patch.sheaf, i) * kLanes;
    for (int row = 0; row < patch.n_rows && column < matrix.n_rows; ++row) {
      body(row * kSheafLanes + i * kLanes, column, matrix.n_rows - column,
           out + size_t(patch.first_row + row) * matrix.n_rows + column);
    }
  }
}

GG_INLINE F32x16 with_bias(const Product& product, const float* sums, int column, int n_lanes) {
  return product.bias ? load(sums) + load(product.bias + column, n_lanes) : load(sums);
}

void mat_mul(const MatMul& op, ThreadPool& pool) {
  int n_sheaves = 0;
  for (int i = 0; i < op.n_products; ++i) n_sheaves += count_sheaves(op.products[i].matrix);
  for_patches(pool, n_sheaves, *op.n_rows, [&](Patch patch, PatchMemory& memory) {
    int i = 0;
    while (patch.sheaf >= count_sheaves(op.products[i].matrix)) patch.sheaf -= count_sheaves(op.products[i++].matrix);
    const Product& product = op.products[i];
    multiply_patch(product, patch, memory.sums[0], memory);
    for_outputs(product.matrix, patch, op.outs[i], [&](int index, int column, int n_lanes, float* out) {
      const F32x16 value = with_bias(product, memory.sums[0] + index, column, n_lanes);
      store(out, n_lanes, op.accumulate ? load(out, n_lanes) + value : value);
    });
  });
}

void swi_glu(const SwiGlu& op, ThreadPool& pool) {
  for_patches(pool, count_sheaves(op.gate.matrix), *op.n_rows, [&](const Patch& patch, PatchMemory& memory) {
    multiply_patch(op.gate, patch, memory.sums[0], memory);
    multiply_patch(op.up, patch, memory.sums[1], memory);
    for_outputs(op.gate.matrix, patch, op.out, [&](int index, int column, int n_lanes, float* out) {
      const F32x16 gate = with_bias(op.gate, memory.sums[0] + index, column, n_lanes);
      store(out, n_lanes, silu(gate) * with_bias(op.up, memory.sums[1] + index, column, n_lanes));
    });
  });
}

}  // namespace
}  // namespace gg
