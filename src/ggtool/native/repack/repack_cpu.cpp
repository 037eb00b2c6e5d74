#include "repack.h"

#include "../codecs/gguf_blocks.h"

namespace gg {
namespace {

template <class Format>
void repack_row(Type type, const uint8_t* row, size_t row_bytes, int n_columns, uint8_t* panel, int lane) {
  if constexpr (Format::kIsFloat) {
    constexpr size_t kSize = sizeof(typename Format::Element);
    for (size_t column = 0; column < size_t(n_columns); ++column) {
      std::memcpy(panel + (column * kLanes + lane) * kSize, row + column * kSize, kSize);
    }
  } else {
    const int n_parts = stored_block_columns<Format>(type) / Format::kBlockColumns;
    const int n_blocks = n_columns / (n_parts * Format::kBlockColumns);
    const size_t block_bytes = row_bytes / n_blocks;
    Decoded decoded;
    for (int block = 0; block < n_blocks; ++block) {
      decode(type, row + block * block_bytes, decoded);
      for (int part = 0; part < n_parts; ++part, panel += Format::kBlockBytes) {
        put_codes<Format>(panel, lane, decoded.codes + part * Format::kBlockColumns);
        for (int term = 0; term < Format::kTerms; ++term) {
          put_term<Format>(panel, lane, term, decoded.terms[term]);
          for (int group = 0; Format::kIsKQuant && group < Format::kGroups; ++group) {
            panel[Format::factor_offset(term, group) + lane] = static_cast<uint8_t>(decoded.factors[term][group]);
          }
        }
      }
    }
  }
}

}  // namespace

void repack_for_cpu(Type type, const uint8_t* rows, size_t row_bytes, int n_rows, int n_columns, uint8_t* panel) {
  with_format(type, [&]<class Format>(Format) {
    for (int row = 0; row < n_rows; ++row)
      repack_row<Format>(type, rows + row * row_bytes, row_bytes, n_columns, panel, row);
  });
}

}  // namespace gg
