#include "executor.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "choose.h"

namespace gg {
namespace {

struct NamedKernels {
  const char* name;
  const KernelSet* kernels;
};

std::vector<NamedKernels> usable_kernels() {
  std::vector<NamedKernels> sets;
#ifdef GG_X86
#ifdef GG_AVX512_EMULATION
  if (cpu_has_avx2()) sets.push_back({"avx512", &avx512_kernels});
#else
  if (cpu_has_avx512_vnni()) sets.push_back({"avx512", &avx512_kernels});
#endif
#ifdef GG_VNNI_ENCODING
  if (cpu_has_avx512_vnni()) sets.push_back({"avx_vnni", &avx_vnni_kernels});
#elif !defined(GG_NO_AVX_VNNI)
  if (cpu_has_avx_vnni()) sets.push_back({"avx_vnni", &avx_vnni_kernels});
#endif
  if (cpu_has_avx2()) sets.push_back({"avx2", &avx2_kernels});
#endif
#ifdef GG_ARM
  if (cpu_has_neon_dot_product()) sets.push_back({"neon", &neon_kernels});
#endif
  sets.push_back({"portable", &portable_kernels});
  return sets;
}

const KernelSet& kernels_named(const std::string& name) {
  for (const NamedKernels& set : usable_kernels()) {
    if (name == set.name) return *set.kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + name + " kernels");
}

void copy_rows(const CopyRows& op) {
  for (int row = 0; row < *op.n_rows; ++row) {
    const ptrdiff_t from = op.source_rows ? op.source_rows[row] : row;
    float* target = op.target + ptrdiff_t{op.target_rows ? op.target_rows[row] : row} * op.target_stride;
    if (from < 0) {
      std::fill_n(target, op.n_columns, 0.0f);
    } else {
      std::copy_n(op.source + from * op.n_columns, op.n_columns, target);
    }
  }
}

void pick_columns(const PickColumns& op, ThreadPool& pool) {
  pool.for_each(*op.n_rows, [&](size_t row, Scratch&) {
    const float* x = op.x + row * op.x_stride;
    float* out = op.out + row * op.n_columns;
    for (int i = 0; i < op.n_columns; ++i) out[i] = op.columns[i] < 0 ? 0.0f : op.scale * x[op.columns[i]];
  });
}

void block_conv(const BlockConv& op, ThreadPool& pool) {
  const int group_size = op.n_columns / op.n_groups;
  pool.for_each(*op.n_rows, [&](size_t row, Scratch&) {
    float* out = op.out + row * op.n_columns;
    if (!op.accumulate) std::fill_n(out, op.n_columns, 0.0f);
    for (size_t tap = 0; tap < size_t(op.n_taps) && tap <= row && op.slots[row - tap] == op.slots[row]; ++tap) {
      const float* base = op.base + (op.side * op.n_taps + tap) * op.n_columns;
      const float* extra = op.extra + ((2 * row + op.side) * op.n_taps + tap) * op.n_groups;
      const float* x = op.x + (row - tap) * op.n_columns;
      for (int group = 0, i = 0; group < op.n_groups; ++group) {
        for (; i < (group + 1) * group_size; ++i) out[i] += (base[i] + extra[group]) * x[i];
      }
    }
  });
}

struct Dispatch {
  const KernelSet& kernels;
  ThreadPool& pool;

  void operator()(const Embed& op) const { kernels.embed(op, pool); }
  void operator()(const Norm& op) const { kernels.norm(op, pool); }
  void operator()(const LayerNorm& op) const { kernels.layer_norm(op, pool); }
  void operator()(const Gelu& op) const { kernels.gelu(op, pool); }
  void operator()(const PickColumns& op) const { pick_columns(op, pool); }
  void operator()(const CopyRows& op) const { copy_rows(op); }
  void operator()(const Prepare& op) const { kernels.prepare(op, pool); }
  void operator()(const MatMul& op) const { kernels.mat_mul(op, pool); }
  void operator()(const SwiGlu& op) const { kernels.swi_glu(op, pool); }
  void operator()(const StoreKv& op) const { kernels.store_kv(op, pool); }
  void operator()(const Attention& op) const { kernels.attention(op, pool); }
  void operator()(const FullAttention& op) const { kernels.full_attention(op, pool); }
  void operator()(const BlockConv& op) const { block_conv(op, pool); }
  void operator()(const DeltaNet& op) const { kernels.delta_net(op, pool); }
  void operator()(const Choose& op) const { choose(op, kernels, pool); }
  void operator()(const Walk& op) const { walk(op, kernels, pool); }
};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const NamedKernels& set : usable_kernels()) names.emplace_back(set.name);
  return names;
}

Executor::Executor(int n_threads, const std::string& instruction_set)
    : kernels_(kernels_named(instruction_set)), pool_(std::max(1, n_threads)) {}

void Executor::run(const Program& program) {
  using Clock = std::chrono::steady_clock;
  for (const Op& op : program.ops) {
    const Clock::time_point start = profile_ ? Clock::now() : Clock::time_point{};
    std::visit(Dispatch{kernels_, pool_}, op);
    if (profile_) add_to_profile(*profile_, op, std::chrono::duration<double>(Clock::now() - start).count());
  }
}

Profile Executor::stop_profile() { return std::exchange(profile_, std::nullopt).value_or(Profile{}); }

void Executor::repack(Repack* fill, Type type, const uint8_t* rows, size_t row_bytes, int n_rows, int n_columns,
                      uint8_t* panels, size_t panel_bytes) {
  pool_.for_each(ceil_div(n_rows, kLanes), [&](int panel, Scratch&) {
    const int first = panel * kLanes;
    fill(type, rows + first * row_bytes, row_bytes, std::min(kLanes, n_rows - first), n_columns,
         panels + panel * panel_bytes);
  });
}

}  // namespace gg
