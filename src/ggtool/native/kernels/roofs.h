// The loops that measure what the hardware can do at best, for `ggtool bench --profile`.
#pragma once

#include "tile.h"

namespace gg {
namespace {

// Reads four streams of `stream_bytes` that lie end to end, as a product does.
void read_streams(const uint8_t* bytes, size_t stream_bytes, uint8_t* digest) {
  const uint8_t* streams[kSheafPanels];
  for (int i = 0; i < kSheafPanels; ++i) streams[i] = bytes + i * stream_bytes;
  U8x64 all = load_bytes(bytes);
  for (size_t at = 0; at < stream_bytes; at += kVectorBytes) {
    prefetch<kSheafPanels>(streams, at + kPrefetchBytes);
    GG_UNROLL for (const uint8_t* stream : streams) all = all | load_bytes(stream + at);
  }
  store(digest, all);
}

// The inner loop of a ternary product, with nothing to unpack and everything in the L1 cache.
// `bytes` holds 4 kB. Returns the number of multiply-adds.
double multiply_in_cache(const uint8_t* bytes, int n_repeats, float* digest) {
  constexpr int kSteps = 32, kRows = kIntTile.max_rows, kPanels = kIntTile.panels_at_once(kRows);
  Dot<3, 0, kSteps> dots[kRows * kPanels];
  GG_UNROLL for (auto& dot : dots) dot.begin(0);
  for (int repeat = 0; repeat < n_repeats; ++repeat) {
    _Pragma("GCC unroll 4") for (int step = 0; step < kSteps; ++step) {
      GG_UNROLL for (int i = 0; i < kRows * kPanels; ++i) {
        dots[i].add(load_bytes(bytes + (step + i % kPanels) * kVectorBytes),
                    reinterpret_cast<const int8_t*>(bytes) + 4 * (i / kPanels * kSteps + step));
      }
    }
  }
  F32x16 sum = splat(0);
  GG_UNROLL for (const auto& dot : dots) sum = sum + dot.total(0);
  store(digest, sum);
  return double(n_repeats) * kSteps * kRows * kPanels * kVectorBytes;
}

}  // namespace
}  // namespace gg
