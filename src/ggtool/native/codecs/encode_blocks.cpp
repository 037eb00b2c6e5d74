#include "encode_blocks.h"

#include <algorithm>
#include <cmath>

#include "fit_groups.h"
#include "gguf_blocks.h"

namespace gg {
namespace {

using namespace fit;

// Twice the trials lower the squared error by about 1%, or by 5% when some columns are costly. Costs
// that also grow with a weight's size, as llama.cpp's do, measured a greater KL divergence.
constexpr Trials kFewScales{-0.75f, 0.5f, 5}, kManyScales{-1.2f, 0.4f, 11}, kScalesAndMins{-2, 0.3f, 12};

// The rows that are being encoded, as one run of weights.
struct Run {
  const float *weights, *importance;
  size_t n_weights, n_columns;
  uint8_t* out;
  size_t n_bytes;
};

// Four groups from weight `first` on. Lanes past the end of the run repeat its last group.
template <int Size, int Low, int High>
void load(const Run& run, size_t first, Groups<Size, Low, High>& groups) {
  size_t at[kGroups];
  for (int lane = 0; lane < kGroups; ++lane) at[lane] = std::min(first + lane * Size, run.n_weights - Size);
  const auto gather = [&](const float* values, Lanes* lanes) {
    for (int i = 0; i < Size; ++i) {
      lanes[i] = Lanes{values[at[0] + i], values[at[1] + i], values[at[2] + i], values[at[3] + i]};
    }
  };
  gather(run.weights, groups.x);
  if (run.importance) {
    for (size_t& start : at) start %= run.n_columns;
    gather(run.importance, groups.cost);
  } else {
    std::fill_n(groups.cost, Size, all(1));
  }
}

// Moves the codes of the first `n_lanes` groups to `target(lane)`, and counts what they lose on `grid`.
template <int Size, int Low, int High, class Target>
void store(const Groups<Size, Low, High>& groups, Grid grid, int n_lanes, Loss& loss, const Target& target) {
  Lanes error{}, energy{};
  IntLanes words[Size / 4] = {};  // four codes each
  for (int i = 0; i < Size; ++i) {
    const Lanes miss = groups.codes[i] * grid.scale + grid.min - groups.x[i];
    error += miss * miss;
    energy += groups.x[i] * groups.x[i];
    const IntLanes code = __builtin_convertvector(groups.codes[i], IntLanes);
    words[i / 4] |= (High == 127 ? code & 255 : code - Low) << i % 4 * 8;  // Q8_0 is signed
  }
  for (int lane = 0; lane < n_lanes; ++lane) {
    uint8_t* codes = target(lane);
    for (int word = 0; word < Size / 4; ++word) {
      const int bytes = words[word][lane];
      std::memcpy(codes + 4 * word, &bytes, 4);
    }
    loss.error += error[lane];
    loss.energy += energy[lane];
  }
}

Lanes as_halves(Lanes x) {
  for (int lane = 0; lane < kGroups; ++lane) x[lane] = to_float(to_half(x[lane]));
  return x;
}

Lanes truncated(Lanes x) { return __builtin_convertvector(__builtin_convertvector(x, IntLanes), Lanes); }

// Q8_0 and Q4_0 as ggml rounds them, so that both tools write the same bytes.
template <int Low, int High>
Grid round_as_ggml(Groups<32, Low, High>& groups) {
  const Lanes scale = High == 127 ? magnitude(groups.extreme()) / 127 : groups.extreme() / float(Low);
  const Lanes inverse = ratio(all(1), scale), almost_half = all(0x1.fffffep-2f);
  for (int i = 0; i < 32; ++i) {
    const Lanes y = groups.x[i] * inverse;
    groups.codes[i] = High == 127 ? truncated(clamp(y + (y < 0 ? -almost_half : almost_half), Low, High))
                                  : truncated(clamp(y + (0.5f - Low), 0, High - Low)) + float(Low);
  }
  return {as_halves(scale)};
}

// Blocks of 32 weights, each with its own terms.
template <int Low, int High>
Loss encode_small_blocks(Type type, const Run& run) {
  const size_t n_blocks = run.n_weights / 32, block_bytes = run.n_bytes / n_blocks;
  Loss loss;
  Groups<32, Low, High> groups;
  Decoded blocks[kGroups];
  for (size_t first = 0; first < n_blocks; first += kGroups) {
    load(run, first * 32, groups);
    Grid grid;
    if (type == Type::Q8_0 || (type == Type::Q4_0 && !run.importance)) {
      if constexpr (Low < 0) grid = round_as_ggml(groups);
    } else {
      grid = Low < 0 ? groups.search_scale(run.importance ? kManyScales : kFewScales)
                     : groups.search_scale_and_min(kScalesAndMins, false);
      groups.round_to(grid = {as_halves(grid.scale), as_halves(grid.min)});
    }
    const int n_lanes = int(std::min<size_t>(kGroups, n_blocks - first));
    store(groups, grid, n_lanes, loss, [&](int lane) { return blocks[lane].codes; });
    for (int lane = 0; lane < n_lanes; ++lane) {
      blocks[lane].terms[0] = to_half(grid.scale[lane]);
      blocks[lane].terms[1] = to_half(grid.min[lane]);
      encode(type, blocks[lane], run.out + (first + lane) * block_bytes);
    }
  }
  return loss;
}

// Blocks of 256 weights, whose groups' terms are small multiples of the block's.
template <int Size, int Low, int High>
Loss encode_k_blocks(Type type, const Run& run) {
  constexpr int kParts = 256 / Size / kGroups;
  constexpr float kLeast = Low < 0 ? -128 : 0, kMost = Low < 0 ? 127 : 63, kWidest = Low < 0 ? kLeast : kMost;
  const size_t n_blocks = run.n_weights / 256, block_bytes = run.n_bytes / n_blocks;
  Loss loss;
  Groups<Size, Low, High> parts[kParts];
  Decoded block;
  for (size_t index = 0; index < n_blocks; ++index) {
    Grid ideals[kParts];
    float widest_scale = 0, lowest_min = 0;
    for (int part = 0; part < kParts; ++part) {
      load(run, index * 256 + part * kGroups * Size, parts[part]);
      const Grid& ideal = ideals[part] =
          Low < 0 ? parts[part].search_scale(kManyScales) : parts[part].search_scale_and_min(kScalesAndMins, true);
      for (int lane = 0; lane < kGroups; ++lane) {
        if (std::fabs(ideal.scale[lane]) > std::fabs(widest_scale)) widest_scale = ideal.scale[lane];
        lowest_min = std::min(lowest_min, float(ideal.min[lane]));
      }
    }
    block.terms[0] = to_half(widest_scale / kWidest);
    block.terms[1] = to_half(lowest_min / kWidest);
    const Grid units{all(to_float(block.terms[0])), all(to_float(block.terms[1]))};
    for (int part = 0; part < kParts; ++part) {
      const Grid factors = parts[part].search_factors(ideals[part], units, kLeast, kMost);
      const Grid grid{factors.scale * units.scale, factors.min * units.min};
      parts[part].round_to(grid);
      store(parts[part], grid, kGroups, loss, [&](int lane) { return block.codes + (part * kGroups + lane) * Size; });
      for (int lane = 0; lane < kGroups; ++lane) {
        block.factors[0][part * kGroups + lane] = int8_t(factors.scale[lane]);
        block.factors[1][part * kGroups + lane] = int8_t(factors.min[lane]);
      }
    }
    encode(type, block, run.out + index * block_bytes);
  }
  return loss;
}

// Rounds to nearest, ties to even.
BFloat to_bfloat(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return {static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

template <class Narrow>
Loss encode_floats(const Run& run, const Narrow& narrow) {
  Loss loss;
  for (size_t i = 0; i < run.n_weights; ++i) {
    const auto element = narrow(run.weights[i]);
    std::memcpy(run.out + i * sizeof element, &element, sizeof element);
    const double weight = run.weights[i], miss = to_float(element) - weight;
    loss.error += miss * miss;
    loss.energy += weight * weight;
  }
  return loss;
}

}  // namespace

Loss encode_rows(Type type, const float* rows, size_t n_rows, size_t n_columns, const float* importance, uint8_t* out,
                 size_t row_bytes) {
  const Run run{rows, importance, n_rows * n_columns, n_columns, out, n_rows * row_bytes};
  switch (type) {
    case Type::F32: return encode_floats(run, [](float x) { return x; });
    case Type::F16: return encode_floats(run, [](float x) { return to_half(x); });
    case Type::BF16: return encode_floats(run, [](float x) { return to_bfloat(x); });
    case Type::Q4_0: return encode_small_blocks<-8, 7>(type, run);
    case Type::Q5_0: return encode_small_blocks<-16, 15>(type, run);
    case Type::Q5_1: return encode_small_blocks<0, 31>(type, run);
    case Type::Q8_0: return encode_small_blocks<-127, 127>(type, run);
    case Type::Q4_K: return encode_k_blocks<32, 0, 15>(type, run);
    case Type::Q5_K: return encode_k_blocks<32, 0, 31>(type, run);
    case Type::Q6_K: return encode_k_blocks<16, -32, 31>(type, run);
    default: throw std::invalid_argument("not a dense type");
  }
}

}  // namespace gg
