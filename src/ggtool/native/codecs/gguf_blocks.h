// The block types of GGUF, to and from codes and terms. Both repackers start from these.
#pragma once

#include "../layout.h"

namespace gg {

// One GGUF block, with its codes in column order.
struct Decoded {
  uint8_t codes[256];
  Half terms[2];          // scale and min
  int8_t factors[2][16];  // K-quants: of each term, for each group
};

void decode(Type type, const uint8_t* block, Decoded& out);
void encode(Type type, const Decoded& in, uint8_t* block);  // for Q4_0 to Q8_0 and the K-quants

// The columns in one GGUF block. A TQ block has one scale for 256, and becomes two blocks of its format.
template <class Format>
static constexpr int stored_block_columns(Type type) {
  return type == Type::TQ1_0 || type == Type::TQ2_0 ? 256 : Format::kBlockColumns;
}

}  // namespace gg
