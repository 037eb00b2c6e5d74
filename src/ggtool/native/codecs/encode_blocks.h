// Floats to the dense types of GGUF. The bytes depend on neither the processor nor how rows are cut up.
#pragma once

#include "../layout.h"

namespace gg {

// Sums of squares. `error` is not finite if a weight is not, or if a value or scale overflows its type.
struct Loss {
  double error = 0, energy = 0;
};

// `importance` is null, or says for each column how much an error there costs.
Loss encode_rows(Type type, const float* rows, size_t n_rows, size_t n_columns, const float* importance, uint8_t* out,
                 size_t row_bytes);

}  // namespace gg
