// Runs every vector kernel on random data with each instruction set that the processor has, and fails
// unless all give the portable set's bits. It needs no Python, so it can be cross-compiled.
// The Python tests hold the portable set to the NumPy reference.
#include <cmath>
#include <cstdio>
#include <deque>
#include <functional>
#include <random>

#include "executor.h"

namespace gg {
namespace {

// The buffers and ops of one case. Every instruction set gets the same inputs.
class Case {
 public:
  template <class T>
  T* zeros(size_t n) {
    return static_cast<T*>(buffers_.emplace_back(n * sizeof(T)).data());
  }

  float* floats(size_t n, float low = -1, float high = 1) {
    float* values = zeros<float>(n);
    for (size_t i = 0; i < n; ++i) values[i] = std::uniform_real_distribution(low, high)(random_);
    return values;
  }

  int32_t* counting(int first, int n = 1) {
    int32_t* values = zeros<int32_t>(n);
    for (int i = 0; i < n; ++i) values[i] = first + i;
    return values;
  }

  float* output(size_t n) { return outputs_.emplace_back(zeros<float>(n), n).first; }

  // Any bytes are valid codes. Floats and scales must be finite, so they lose the top bit of their exponents.
  Matrix matrix(Type type, int n_rows, int n_columns) {
    const size_t n_bytes = ceil_div(n_rows, kLanes) * panel_bytes(type, n_columns);
    uint8_t* panels = zeros<uint8_t>(n_bytes);
    with_format(type, [&]<class Format>(Format) {
      for (size_t i = 0; i < n_bytes; ++i) {
        bool holds_exponent = i % 2;
        if constexpr (!Format::kIsFloat) holds_exponent &= int(i % Format::kBlockBytes) >= Format::term_offset(0);
        panels[i] = static_cast<uint8_t>(random_() & (holds_exponent ? 0xbf : 0xff));
      }
    });
    return {type, n_rows, n_columns, panels};
  }

  std::vector<float> run(const std::string& instruction_set, int n_threads) {
    Executor(n_threads, instruction_set).run(program);
    std::vector<float> results;
    for (const auto& [values, n] : outputs_) results.insert(results.end(), values, values + n);
    return results;
  }

  Program program;

 private:
  std::mt19937 random_;
  std::deque<Memory> buffers_;
  std::vector<std::pair<float*, size_t>> outputs_;
};

void add_products(Case& c, Type type) {
  constexpr int kOutputs = 85, kColumns = 768;
  const Matrix first = c.matrix(type, kOutputs, kColumns), second = c.matrix(type, kOutputs, kColumns);
  const Rotation rotation{type == Type::Q8_0 ? 8 : type == Type::Q4_0 ? 128 : 256, c.floats(kColumns), nullptr};
  c.program.ops.push_back(Embed{c.counting(3), c.counting(14, 3), first, rotation, c.output(3 * kColumns), nullptr});
  const int group_size =
      with_format(type, []<class Format>(Format) { return Format::kIsFloat ? 0 : Format::Group::kSize; });
  for (int n : {1, 2, 3, 4, 5, 6, 11, 25}) {
    const Count n_rows = c.counting(n);
    const Activations x{group_size, kColumns, c.zeros<uint8_t>(n * kColumns * sizeof(float))};
    const Product gate{x, first, c.floats(kOutputs)}, up{x, second, nullptr};
    c.program.ops.push_back(Prepare{n_rows, c.floats(n * kColumns), c.floats(kColumns), 1e-6f, rotation, x});
    c.program.ops.push_back(MatMul{n_rows, 1, {gate}, {c.output(n * kOutputs)}, false});
    c.program.ops.push_back(SwiGlu{n_rows, gate, up, c.output(n * kOutputs)});
  }
}

void add_attention(Case& c, Type type) {
  constexpr int kHeads = 7, kSize = 64, kWidth = kHeads * kSize, kTiles = 19, kPairs = 8;
  uint8_t* cells = c.zeros<uint8_t>(kTiles * 2 * panel_bytes(type, kSize));
  const KvCache cache{type, type, 1, kSize, 0, kTiles, kTiles, cells, nullptr};
  KvCache recent{};
  if (type == Type::Q4_0) {
    uint8_t* ring = c.zeros<uint8_t>(kTiles * 2 * panel_bytes(Type::Q8_0, kSize));
    recent = {Type::Q8_0, Type::Q8_0, 1, kSize, 0, kTiles, kTiles, ring, nullptr};
  }
  uint64_t* turns = c.zeros<uint64_t>(kPairs);
  for (int i = 0; i < kPairs; ++i) turns[i] = uint64_t{1} << (60 - i);
  int position = 0;
  for (int n : {290, 1, 9}) {
    const Count n_rows = c.counting(n);
    const int32_t *positions = c.counting(position, n), *slots = c.zeros<int32_t>(n);
    float *gated = c.floats(2 * n * kWidth), *queries = c.output(n * kWidth);
    c.program.ops.push_back(StoreKv{n_rows, positions, slots, gated, c.floats(n * kSize), c.floats(n * kSize),
                                    c.floats(kSize), c.floats(kSize), 1e-6f, turns, kPairs, false, true, kHeads, cache,
                                    queries, nullptr, nullptr, recent});
    if (position > 0) {
      c.program.ops.push_back(
          Attention{n_rows, positions, slots, queries, gated, kHeads, cache, c.output(n * kWidth), positions, recent});
    }
    position += n;
  }
}

void add_full_attention(Case& c) {
  constexpr int kSize = 72, kTiles = 7, kPositions = 101, kRows = 19;
  const Matrix cells = c.matrix(Type::F16, 2 * kTiles * kLanes, kSize);
  const KvCache cache{Type::F16, Type::F16, 1, kSize, 0, kTiles, kTiles, const_cast<uint8_t*>(cells.panels), nullptr};
  c.program.ops.push_back(FullAttention{c.counting(kRows), c.counting(kPositions - 1), c.counting(0),
                                        c.floats(kRows * kSize), cache, c.output(kRows * kSize)});
}

void add_delta_net(Case& c) {
  constexpr int kRows = 5, kHeads = 2, kSize = 32, kTaps = 4, kLogged = 4, kChannels = (2 + kHeads) * kSize;
  Span* span = c.zeros<Span>(1);
  *span = {0, 0, kRows, 0, 2};
  c.program.ops.push_back(DeltaNet{c.counting(1),
                                   span,
                                   c.counting(0, kRows),
                                   1,
                                   kHeads,
                                   kSize,
                                   kTaps,
                                   kLogged,
                                   c.floats(kRows * kChannels),
                                   c.floats(kRows * kHeads * kSize),
                                   c.floats(kRows * kHeads),
                                   c.floats(kRows * kHeads),
                                   c.floats(kTaps * kChannels),
                                   c.floats(kHeads, -1, 0),
                                   c.floats(kHeads),
                                   c.floats(kSize),
                                   1e-6f,
                                   c.output(kHeads * kSize * kSize),
                                   c.zeros<float>((kTaps - 1 + kLogged) * kChannels),
                                   c.zeros<float>(kHeads * kLogged * 2),
                                   c.output(kRows * kHeads * kSize)});
}

bool sets_agree(const std::function<void(Case&)>& build) {
  const auto results_of = [&](const std::string& instruction_set, int n_threads) {
    Case c;
    build(c);
    return c.run(instruction_set, n_threads);
  };
  const std::vector<float> expected = results_of("portable", 1);
  size_t n_zeros = 0;
  for (float value : expected) {
    if (!std::isfinite(value)) return false;
    n_zeros += value == 0;
  }
  for (const std::string& name : instruction_sets()) {
    if (name != "portable" &&
        std::memcmp(results_of(name, 3).data(), expected.data(), expected.size() * sizeof(float))) {
      return false;
    }
  }
  return n_zeros < expected.size() / 2;
}

}  // namespace
}  // namespace gg

int main() {
  using namespace gg;
  using enum Type;
  int n_passed = 0, n_failed = 0;
  const auto check = [&](bool holds, const char* what, Type type = F32) {
    ++(holds ? n_passed : n_failed);
    if (!holds) std::printf("failed: %s, type %d\n", what, int(type));
  };
  check(instruction_sets().size() > 1, "finding a vector instruction set");
  for (Type type : {F32, F16, BF16, PTQ1_0, PQ2_0, Q2_0, Q4_0, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K}) {
    check(sets_agree([&](Case& c) { add_products(c, type); }), "products", type);
  }
  for (Type type : {F32, F16, Q8_0, Q4_0, Q3_0})
    check(sets_agree([&](Case& c) { add_attention(c, type); }), "attention", type);
  check(sets_agree(add_full_attention), "full attention");
  check(sets_agree(add_delta_net), "DeltaNet");
  std::printf("%s: %d passed, %d failed\n", instruction_sets()[0].c_str(), n_passed, n_failed);
  return n_failed > 0;
}
