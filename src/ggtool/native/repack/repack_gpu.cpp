#include <array>
#include <vector>

#include "../codecs/gguf_blocks.h"
#include "repack.h"

namespace gg {
namespace {

constexpr int kPlaneWords = 32, kUnitColumns = 512, kBlockColumns = 128;

// A five-digit number in base 3, as the fraction of 256 that multiplying by 3 reads back.
constexpr auto kBase3Fractions = [] {
  std::array<uint8_t, 243> fractions{};
  for (int value = 0; value < 243; ++value) fractions[value] = static_cast<uint8_t>((value * 256 + 242) / 243);
  return fractions;
}();

int block_planes(const GpuLayout& layout) { return layout.base3 ? 3 : 2 * layout.bits; }

// The 16 bytes of one plane that belong to rows g and g + 8.
uint8_t* quad_of(uint8_t* unit, int plane, int g) { return unit + (plane * kPlaneWords + 4 * g) * 4; }

template <class Element>
void repack_float_row(const uint8_t* row, int n_columns, int panel_row, uint8_t* panel) {
  const int g = panel_row % 8, half = panel_row / 8;
  for (int column = 0; column < n_columns; ++column) {
    uint8_t* word = quad_of(panel, sizeof(Element) == 4 ? column / 4 * 2 + half : column / 4, g) + column % 4 * 4;
    std::memcpy(word + (sizeof(Element) == 4 ? 0 : 2 * half), row + column * sizeof(Element), sizeof(Element));
  }
}

// `halves` point at the 128 codes of rows g and g + 8. The four words t of a code word are 16 columns.
template <int Bits>
void pack_block(const uint8_t* const* halves, bool base3, uint8_t* unit, int block, int g) {
  const auto codes = [&](int word) { return halves[word % 2] + word / 2 * 16; };
  const auto add_field = [&](int plane, int word, int from, int width, int to) {
    uint8_t bytes[16];  // a copy, so that the compiler can see that nothing aliases
    std::memcpy(bytes, quad_of(unit, plane, g), 16);
    for (int j = 0; j < 16; ++j) bytes[j] |= static_cast<uint8_t>((codes(word)[j] >> from & ((1 << width) - 1)) << to);
    std::memcpy(quad_of(unit, plane, g), bytes, 16);
  };
  if (base3) {
    for (int plane = 0; plane < 3; ++plane) {
      uint8_t values[16] = {};
      for (int digit = 0; digit < 5; ++digit) {
        for (int j = 0; j < 16; ++j) values[j] = static_cast<uint8_t>(3 * values[j] + codes(5 * plane + digit)[j]);
      }
      for (int j = 0; j < 16; ++j) quad_of(unit, 3 * block + plane, g)[j] = kBase3Fractions[values[j]];
    }
    return add_field(12, 15, 0, 2, 2 * block);
  }
  constexpr int kLow = Bits == 5 || Bits == 6 ? 4 : Bits, kHigh = Bits - kLow;
  for (int word = 0; word < 16; ++word) {
    add_field(2 * Bits * block + word * kLow / 8, word, 0, kLow, word * kLow % 8);
    if constexpr (kHigh > 0) add_field(2 * Bits * block + 8 + word * kHigh / 8, word, kLow, kHigh, word * kHigh % 8);
  }
}

// Writes a row's terms into the panel, and its codes to `codes`.
template <class Format>
void split_row(Type type, const uint8_t* row, size_t row_bytes, int n_columns, int panel_row, uint8_t* panel,
               uint8_t* codes) {
  const GpuLayout layout = gpu_layout(type);
  const int stored_columns = stored_block_columns<Format>(type),
            terms_start = (4 * block_planes(layout) + layout.base3) * kPlaneWords;
  const size_t stored_bytes = row_bytes / (n_columns / stored_columns);
  Decoded decoded;
  for (int first = 0; first < n_columns; first += stored_columns, row += stored_bytes) {
    decode(type, row, decoded);
    std::memcpy(codes + first, decoded.codes, stored_columns);
    uint8_t* terms = panel + (size_t(first / kUnitColumns) * layout.unit_words + terms_start) * 4;
    for (int group = 0; group < stored_columns / Format::Group::kSize; ++group) {
      for (int term = 0; term < Format::kTerms; ++term) {
        const int in_unit = first % kUnitColumns / Format::Group::kSize + group;
        const int index = ((in_unit * Format::kTerms + term) * 8 + panel_row % 8) * 2 + panel_row / 8;
        if constexpr (Format::kIsKQuant) {
          const float product = to_float(decoded.terms[term]) * decoded.factors[term][group];  // exact
          std::memcpy(terms + index * sizeof product, &product, sizeof product);
        } else {
          std::memcpy(terms + index * sizeof(Half), &decoded.terms[term], sizeof(Half));
        }
      }
    }
  }
}

}  // namespace

GpuLayout gpu_layout(Type type) {
  return with_format(type, [&]<class Format>(Format) {
    GpuLayout layout{};
    if constexpr (Format::kIsFloat) {
      layout.float_bits = 8 * sizeof(typename Format::Element);
      layout.is_bfloat = type == Type::BF16;
      layout.unit_columns = kBlockColumns;
      layout.unit_words = kBlockColumns * layout.float_bits / 2;
    } else {
      layout.base3 = type == Type::PTQ1_0 || type == Type::TQ1_0;
      layout.bits = Format::kBits;
      layout.group_size = Format::Group::kSize;
      layout.zero = Format::kZero;
      layout.n_terms = Format::kTerms;
      layout.float_terms = Format::kIsKQuant;
      layout.unit_columns = kUnitColumns;
      layout.unit_words = (4 * block_planes(layout) + layout.base3) * kPlaneWords +
                          kUnitColumns / layout.group_size * layout.n_terms * 8 * (1 + layout.float_terms);
    }
    return layout;
  });
}

void repack_for_gpu(Type type, const uint8_t* rows, size_t row_bytes, int n_rows, int n_columns, uint8_t* panel) {
  with_format(type, [&]<class Format>(Format) {
    if constexpr (Format::kIsFloat) {
      for (int row = 0; row < n_rows; ++row)
        repack_float_row<typename Format::Element>(rows + row * row_bytes, n_columns, row, panel);
    } else {
      const GpuLayout layout = gpu_layout(type);
      const size_t n_padded = round_up(n_columns, kUnitColumns);
      std::vector<uint8_t> codes(kLanes * n_padded);
      for (int row = 0; row < n_rows; ++row) {
        split_row<Format>(type, rows + row * row_bytes, row_bytes, n_columns, row, panel, &codes[row * n_padded]);
      }
      for (size_t column = 0; column < n_padded; column += kBlockColumns) {
        for (int g = 0; g < 8; ++g) {
          const uint8_t* halves[] = {&codes[g * n_padded + column], &codes[(g + 8) * n_padded + column]};
          pack_block<Format::kBits>(halves, layout.base3, panel + column / kUnitColumns * layout.unit_words * 4,
                                    column % kUnitColumns / kBlockColumns, g);
        }
      }
    }
  });
}

}  // namespace gg
