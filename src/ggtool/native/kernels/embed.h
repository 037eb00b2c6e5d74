// Token look-up, straight from the panels, so that a tied output matrix is held only once.
#pragma once

#include "../ops.h"
#include "../thread_pool.h"
#include "unpack.h"

namespace gg {
namespace {

template <class Format>
void decode_row(const Matrix& table, int row, float* out) {
  const uint8_t* block = table.panels + row / kLanes * panel_bytes<Format>(table.n_columns);
  const int lane = row % kLanes;
  if constexpr (Format::kIsFloat) {
    const auto* values = reinterpret_cast<const typename Format::Element*>(block);
    for (int column = 0; column < table.n_columns; ++column) out[column] = to_float(values[column * kLanes + lane]);
  } else {
    alignas(64) uint8_t codes[Format::Unpacked::kBlockBytes];
    for (int first = 0; first < table.n_columns; first += Format::kBlockColumns, block += Format::kBlockBytes) {
      unpack<Format>(block, 1, codes);
      for (int group = 0; group < Format::kGroups; ++group) {
        float terms[2][kLanes] = {};
        for (int term = 0; term < Format::kTerms; ++term) store(terms[term], group_term<Format>(block, term, group));
        for (int column = group * Format::Group::kSize; column < (group + 1) * Format::Group::kSize; ++column) {
          const int code = static_cast<int8_t>(codes[column / 4 * kVectorBytes + lane * 4 + column % 4]);
          out[first + column] = terms[0][lane] * float(code - Format::kZero) + terms[1][lane];
        }
      }
    }
  }
}

void embed(const Embed& op, ThreadPool& pool) {
  const int n = op.table.n_columns;
  pool.for_each(*op.n_rows, [&](int row, Scratch&) {
    float* out = op.out + size_t(row) * n;
    const int given = op.tokens[row], token = given < 0 ? std::max(0, op.choices[~given].token) : given;
    with_format(op.table.type, [&]<class Format>(Format) { decode_row<Format>(op.table, token, out); });
    if (op.rotation.block_size) {
      hadamard(out, n, op.rotation.block_size);
      multiply(out, op.rotation.signs, n, out);
    }
  });
}

}  // namespace
}  // namespace gg
