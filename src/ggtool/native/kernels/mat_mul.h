// Matrix products. A thread takes whole panels, in one of three shapes:
//   one tile     each panel streams from memory once, and is unpacked in registers
//   up to 8 rows the same, in slices of columns that stay in the L1 cache for the second tile
//   prefill      each slice is unpacked to bytes once, and then read by every tile
#pragma once

#include "../ops.h"
#include "../thread_pool.h"
#include "tile.h"

namespace gg {
namespace {

constexpr int kMaxNarrowRows = 8;
constexpr int kSliceBytes = 17 << 10;  // half of the L1 cache: 1,024 columns of bytes and their scales
// A patch is what a thread sums at once. A slice of its activations (130 kB) stays in the L2 cache.
constexpr int kPatchRows = 128, kPatchPanels = 8;
constexpr int kPatchFloats = kPatchRows * kPatchPanels * kLanes;

struct Patch {
  int first_panel, n_panels, first_row, n_rows;
  int n_batch_rows;
};

struct PatchMemory {
  alignas(64) float sums[2][kPatchFloats];  // [product][panel][row][lane]
  alignas(64) uint8_t slice[kSliceBytes];
};

template <class Format>
void multiply_patch(const Product& product, const Patch& patch, float* sums, uint8_t* slice) {
  constexpr int kBlockGroups = Format::kBlockColumns / Format::Group::kSize;
  const int n_blocks = ceil_div(product.matrix.n_columns, Format::kBlockColumns);
  int slice_blocks = kSliceBytes / Format::kBlockBytes;
  if constexpr (is_packed<Format>()) slice_blocks = kSliceBytes / Format::Unpacked::kBlockBytes;

  const auto multiply_slice = [&](int panel, int first_block, int n) {
    const uint8_t* blocks =
        product.matrix.panels + (size_t(patch.first_panel + panel) * n_blocks + first_block) * Format::kBlockBytes;
    const auto* x = reinterpret_cast<const typename Format::Group*>(product.x.groups) +
                    size_t(first_block) * kBlockGroups * patch.n_batch_rows + patch.first_row;
    float* out = sums + panel * patch.n_rows * kLanes;
    if constexpr (is_packed<Format>()) {
      if (patch.n_rows > kMaxNarrowRows) {
        unpack<Format>(blocks, n, slice);
        return tiles<typename Format::Unpacked, false>(slice, n, x, patch.n_batch_rows, patch.n_rows, out);
      }
    }
    tiles<Format>(blocks, n, x, patch.n_batch_rows, patch.n_rows, out);
  };

  std::memset(sums, 0, sizeof(float) * patch.n_panels * patch.n_rows * kLanes);
  if (patch.n_rows <= tile_rows<Format>()) slice_blocks = n_blocks;
  const int panels_per_slice = patch.n_rows <= kMaxNarrowRows ? 1 : patch.n_panels;
  for (int first = 0; first < patch.n_panels; first += panels_per_slice) {
    for (int block = 0; block < n_blocks; block += slice_blocks) {
      for (int panel = first; panel < first + panels_per_slice; ++panel) {
        multiply_slice(panel, block, smaller(slice_blocks, n_blocks - block));
      }
    }
  }
}

inline void multiply_patch(const Product& product, const Patch& patch, float* sums, uint8_t* slice) {
  with_format(product.matrix.type, [&]<class Format>(Format) { multiply_patch<Format>(product, patch, sums, slice); });
}

template <class Body>
void for_patches(int begin_panel, int end_panel, int n_rows, const Body& body) {
  const int patch_rows = ceil_div(n_rows, ceil_div(n_rows, kPatchRows));
  for (int row = 0; row < n_rows; row += patch_rows) {
    for (int panel = begin_panel; panel < end_panel; panel += kPatchPanels) {
      body(Patch{panel, smaller(kPatchPanels, end_panel - panel), row, smaller(patch_rows, n_rows - row), n_rows});
    }
  }
}

// Calls body(index into the patch's sums, first output column, live lanes, output) for each vector of a patch.
template <class Body>
GG_INLINE void for_outputs(const Patch& patch, float* out, int n_outputs, const Body& body) {
  for (int row = 0; row < patch.n_rows; ++row) {
    for (int panel = 0; panel < patch.n_panels; ++panel) {
      const int column = (patch.first_panel + panel) * kLanes;
      body((panel * patch.n_rows + row) * kLanes, column, n_outputs - column,
           out + size_t(patch.first_row + row) * n_outputs + column);
    }
  }
}

GG_INLINE F32x16 with_bias(const Product& product, const float* sums, int column, int n_lanes) {
  return product.bias ? load(sums) + load(product.bias + column, n_lanes) : load(sums);
}

void mat_mul(const MatMul& op, ThreadPool& pool) {
  if (*op.n_rows == 0) return;
  int first_panels[kMaxProducts + 1] = {};
  for (int i = 0; i < op.n_products; ++i) {
    first_panels[i + 1] = first_panels[i] + ceil_div(op.products[i].matrix.n_rows, kLanes);
  }
  pool.for_ranges(first_panels[op.n_products], [&](int begin, int end, Scratch& scratch) {
    PatchMemory& memory = *scratch.take<PatchMemory>(1);
    for (int i = 0; i < op.n_products; ++i) {
      const Product& product = op.products[i];
      const int first = first_panels[i];
      for_patches(
          larger(begin, first) - first, smaller(end, first_panels[i + 1]) - first, *op.n_rows, [&](const Patch& patch) {
            multiply_patch(product, patch, memory.sums[0], memory.slice);
            for_outputs(patch, op.outs[i], product.matrix.n_rows, [&](int index, int column, int n_lanes, float* out) {
              const F32x16 value = with_bias(product, memory.sums[0] + index, column, n_lanes);
              store(out, n_lanes, op.accumulate ? load(out, n_lanes) + value : value);
            });
          });
    }
  });
}

void swi_glu(const SwiGlu& op, ThreadPool& pool) {
  if (*op.n_rows == 0) return;
  const int n_outputs = op.gate.matrix.n_rows;
  pool.for_ranges(ceil_div(n_outputs, kLanes), [&](int begin, int end, Scratch& scratch) {
    PatchMemory& memory = *scratch.take<PatchMemory>(1);
    for_patches(begin, end, *op.n_rows, [&](const Patch& patch) {
      multiply_patch(op.gate, patch, memory.sums[0], memory.slice);
      multiply_patch(op.up, patch, memory.sums[1], memory.slice);
      for_outputs(patch, op.out, n_outputs, [&](int index, int column, int n_lanes, float* out) {
        const F32x16 gate = with_bias(op.gate, memory.sums[0] + index, column, n_lanes);
        store(out, n_lanes, silu(gate) * with_bias(op.up, memory.sums[1] + index, column, n_lanes));
      });
    });
  });
}

}  // namespace
}  // namespace gg
