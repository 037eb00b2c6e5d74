// From GGUF rows to the panels of layout.h. Codes and scales are moved, never rounded.
#pragma once

#include "layout.h"

namespace gg {

// Fills the panels for `n_rows` consecutive rows. `panels` starts as zeros.
void repack(Type type, const uint8_t* rows, size_t row_bytes, int n_rows, int n_columns, uint8_t* panels);

}  // namespace gg
