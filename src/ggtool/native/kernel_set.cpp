// The build sets GG_SIMD_HEADER, GG_KERNEL_SET and the matching compiler flags. Everything that is
// included here has internal linkage, so code for one instruction set cannot stand in for another's.
#include "kernel_set.h"

#include GG_SIMD_HEADER

#include "kernels/attention.h"
#include "kernels/delta_net.h"
#include "kernels/embed.h"
#include "kernels/full_attention.h"
#include "kernels/map_rows.h"
#include "kernels/mat_mul.h"
#include "kernels/prepare.h"
#include "kernels/roofs.h"
#include "kernels/store_kv.h"

namespace gg {

const KernelSet GG_KERNEL_SET = {
    embed,    norm,      layer_norm,     gelu,      prepare,     mat_mul,      swi_glu,
    store_kv, attention, full_attention, delta_net, log_sum_exp, read_streams, multiply_in_cache};

}  // namespace gg
