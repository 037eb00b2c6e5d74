#include "profile.h"

#include <algorithm>
#include <chrono>

namespace gg {
namespace {

struct Counter {
  Profile& profile;
  double seconds;

  Cost& time(const char* name) const {
    profile[name].seconds += seconds;
    return profile[name];
  }

  static void count(Cost& cost, const Matrix& matrix, int n_rows) {
    if (n_rows > 0)
      cost.n_bytes += double(ceil_div(matrix.n_rows, kLanes) * panel_bytes(matrix.type, matrix.n_columns));
    cost.n_multiply_adds += double(n_rows) * matrix.n_rows * matrix.n_columns;
  }

  void operator()(const Embed&) const { time("Embed"); }
  void operator()(const Norm&) const { time("Norm"); }
  void operator()(const LayerNorm&) const { time("LayerNorm"); }
  void operator()(const Gelu&) const { time("Gelu"); }
  void operator()(const PickColumns&) const { time("PickColumns"); }
  void operator()(const CopyRows&) const { time("CopyRows"); }
  void operator()(const Prepare&) const { time("Prepare"); }
  void operator()(const StoreKv&) const { time("StoreKv"); }
  void operator()(const BlockConv&) const { time("BlockConv"); }
  void operator()(const Choose&) const { time("Choose"); }
  void operator()(const Walk&) const { time("Walk"); }

  void operator()(const MatMul& op) const {
    Cost& cost = time("MatMul");
    for (int i = 0; i < op.n_products; ++i) count(cost, op.products[i].matrix, *op.n_rows);
  }

  void operator()(const SwiGlu& op) const {
    Cost& cost = time("SwiGlu");
    count(cost, op.gate.matrix, *op.n_rows);
    count(cost, op.up.matrix, *op.n_rows);
  }

  // A sequence's cache counts once, at its last row.
  void operator()(const Attention& op) const {
    Cost& cost = time("Attention");
    const KvCache& cache = op.cache;
    const auto cell_bytes = [](const KvCache& c) {
      return c.n_heads * double(panel_bytes(c.key_type, c.head_size) + panel_bytes(c.value_type, c.head_size)) / kLanes;
    };
    for (int row = 0; row < *op.n_rows; ++row) {
      const int first = cache.window ? std::max(0, op.positions[row] + 1 - cache.window) : 0;
      const double n_positions = op.lasts[row] + 1 - first;
      cost.n_multiply_adds += 2 * n_positions * op.n_heads * cache.head_size;
      if (row + 1 == *op.n_rows || op.slots[row + 1] != op.slots[row]) {
        const double n_older = op.recent ? recent_start(op.positions[row]) : n_positions;
        cost.n_bytes += n_older * cell_bytes(cache) + (op.recent ? (n_positions - n_older) * cell_bytes(op.recent) : 0);
      }
    }
  }

  void operator()(const FullAttention& op) const {
    time("FullAttention").n_multiply_adds +=
        2.0 * *op.n_rows * (op.positions[0] + 1) * op.cache.n_heads * op.cache.head_size;
  }

  // The state is read and written once. A token takes three multiply-adds for each cell.
  void operator()(const DeltaNet& op) const {
    Cost& cost = time("DeltaNet");
    const double n_cells = double(op.n_value_heads) * op.head_size * op.head_size;
    for (int i = 0; i < *op.n_spans; ++i) {
      cost.n_bytes += 2 * n_cells * sizeof(float);
      cost.n_multiply_adds += 3 * n_cells * (op.spans[i].n_logged + op.spans[i].n_rows);
    }
  }
};

template <class Job>
double best_seconds(const Job& job) {
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int run = 0; run < 8; ++run) {
    const auto start = std::chrono::steady_clock::now();
    job();
    best = std::min<std::chrono::duration<double>>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

}  // namespace

void add_to_profile(Profile& profile, const Op& op, double seconds) { std::visit(Counter{profile, seconds}, op); }

Roofs measure_roofs(const KernelSet& kernels, ThreadPool& pool) {
  // Far more than any cache holds. A stream is an odd number of lines, so the four use different cache sets.
  constexpr size_t kStreamBytes = (1 << 20) + 17 * kVectorBytes, kPartBytes = 4 * kStreamBytes, kParts = 256;
  const Memory memory(kParts * kPartBytes);
  auto* bytes = static_cast<uint8_t*>(memory.data());
  // Pages that were never written are all one page. The first stays zero, so that no sum overflows.
  pool.for_each(kParts, [&](int part, Scratch&) { std::memset(bytes + part * kPartBytes, part, kPartBytes); });
  const double read_seconds = best_seconds([&] {
    pool.for_each(kParts, [&](int part, Scratch& scratch) {
      kernels.read_streams(bytes + part * kPartBytes, kStreamBytes, scratch.take<uint8_t>(kVectorBytes));
    });
  });

  const int n_items = 64 * pool.n_threads();
  std::atomic<double> item_multiply_adds;
  const double multiply_seconds = best_seconds([&] {
    pool.for_each(n_items, [&](int, Scratch& scratch) {
      item_multiply_adds = kernels.multiply_in_cache(bytes, 1024, scratch.take<float>(kLanes));
    });
  });
  return {double(memory.size()) / read_seconds, n_items * item_multiply_adds / multiply_seconds};
}

}  // namespace gg
