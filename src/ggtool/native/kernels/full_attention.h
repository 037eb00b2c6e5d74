// Attention in which every query sees the same positions, as an image's patches do.
//
// Each query has a lane to itself, so the softmax needs no sum across lanes, and a head is not padded. A thread takes
// one head for a band of queries. It rounds a chunk of keys and values to 16-bit integers, which keeps about as many
// bits as the cache's half floats have, and folds the chunk into each query's running softmax.
#pragma once

#include <numbers>

#include "../thread_pool.h"
#include "kv_cache.h"
#include "pair_tile.h"

namespace gg {
namespace {

class FullAttentionKernel {
 public:
  static void run(const FullAttention& op, ThreadPool& pool) {
    const int n_rows = *op.n_rows, n_heads = op.cache.n_heads;
    if (n_rows == 0) return;
    // Each band rounds the whole cache again, so there are only as many as the threads need.
    const int n_cuts = larger(ceil_div(n_rows, kMaxBandRows), ceil_div(2 * pool.n_threads(), n_heads));
    const int band_rows = round_up(ceil_div(n_rows, n_cuts), kStripRows), n_bands = ceil_div(n_rows, band_rows);
    pool.for_each(n_heads * n_bands, [&](int item, Scratch& scratch) {
      const int first = item % n_bands * band_rows;
      FullAttentionKernel(op, item / n_bands, first, smaller(band_rows, n_rows - first), scratch).attend();
    });
  }

 private:
  static constexpr int kChunk = 96;  // positions: whole tiles of the cache, and whole tiles of kPairRows
  static constexpr int kStripRows = kPairPanels * kLanes, kMaxBandRows = 512;
  // No sum can pass 2^31. Scores are bounded by the two lengths, and a chunk's values by the two peaks.
  static constexpr float kLength = 32000, kPeakWeight = 8191, kPeakValue = 2730;
  static constexpr float kTiny = 1e-15f;  // what a length or a peak of zero is taken to be
  static_assert(kChunk % kPairRows == 0 && kChunk * kPeakWeight * kPeakValue < 0x1p31);

  // The softmaxes of 16 queries. Scores are in powers of two.
  struct Panel {
    float query_scale[kLanes], peak[kLanes], total[kLanes];
    float decay[kLanes], share[kLanes];  // what the earlier sums, and those of this chunk, are multiplied by
    int16_t weights[kChunk / 2][kPairElements];
  };

  FullAttentionKernel(const FullAttention& op, int head, int first_row, int n_rows, Scratch& scratch)
      : op_(op),
        kv_(op.cache, op.slots[0], head),
        size_(op.cache.head_size),
        n_pairs_(ceil_div(size_, 2)),
        n_columns_(round_up(size_ + kPairRows - 1, kLanes)),
        n_products_(larger(kChunk, n_columns_)),
        n_rows_(n_rows),
        n_panels_(round_up(n_rows, kStripRows) / kLanes),
        row_stride_(size_t(op.cache.n_heads) * size_),
        offset_(first_row * row_stride_ + head * size_) {
    const size_t n_query_words = n_panels_ * n_pairs_ * kLanes, n_sums = n_panels_ * n_columns_ * kLanes;
    const size_t n_key_words = n_pairs_ * kChunk, n_value_words = kChunk / 2 * n_columns_;
    const size_t n_floats = n_panels_ * sizeof(Panel) / sizeof(float) + n_query_words + n_sums + n_key_words +
                            n_value_words + n_columns_ + n_products_ * kStripRows;
    float* next = scratch.take<float>(n_floats);
    std::memset(next, 0, n_floats * sizeof(float));
    const auto take = [&]<class T>(T*& part, size_t n_words) {
      part = reinterpret_cast<T*>((next += n_words) - n_words);
    };
    take(panels_, n_panels_ * sizeof(Panel) / sizeof(float));
    take(queries_, n_query_words);
    take(sums_, n_sums);
    take(keys_, n_key_words);
    take(values_, n_value_words);
    take(value_scales_, n_columns_);
    take(products_, n_products_ * kStripRows);
  }

  void attend() {
    for (int panel = 0; panel < n_panels_; ++panel) begin_panel(panel);
    for (int start = 0, end = op_.positions[0] + 1; start < end; start += kChunk) {
      const int n_positions = smaller(kChunk, end - start);
      // The keys stay in the L1 cache for all the panels, and then the values do.
      for (int done = 0; done < n_positions; done += kLanes) round_keys(start, done);
      for (int first = 0; first < n_panels_; first += kPairPanels) {
        score(first, n_positions);
        for (int i = 0; i < kPairPanels; ++i)
          weigh(products_ + i * n_products_ * kLanes, n_positions, panels_[first + i]);
      }
      for (int column = 0; column < size_; column += kLanes) round_values(start, n_positions, column);
      for (int first = 0; first < n_panels_; first += kPairPanels) {
        prefetch_chunk(start + kChunk, end, first);
        add_values(first, n_positions);
      }
    }
    for (int row = 0; row < n_rows_; ++row) {
      const int panel = row / kLanes, lane = row % kLanes;
      const float inverse = 1 / panels_[panel].total[lane];
      float* out = op_.out + offset_ + row * row_stride_;
      for (int i = 0; i < size_; ++i) out[i] = sums_[(panel * n_columns_ + i) * kLanes + lane] * inverse;
    }
  }

  // Rounds 16 vectors, of which read(i) gives column i, to the length kLength. Returns their scales.
  template <class Read>
  GG_INLINE F32x16 round_vectors(const Read& read, int16_t* pairs, int stride) const {
    F32x16 squares = splat(0);
    for (int i = 0; i < size_; ++i) squares = fma(read(i), read(i), squares);
    float lengths[kLanes];
    store(lengths, squares);
    for (float& length : lengths) length = std::sqrt(length);
    const F32x16 length = max(splat(kTiny), load(lengths)), inverse = splat(kLength) / length;
    for (int i = 0; i < size_; i += 2, pairs += stride) {
      store_pairs(pairs, read(i) * inverse, i + 1 < size_ ? read(i + 1) * inverse : splat(0));
    }
    return length * splat(1 / kLength);
  }

  void begin_panel(int panel) {
    float* columns = sums_ + panel * n_columns_ * kLanes;  // which the first chunk multiplies by zero
    for (int lane = 0; lane < smaller(kLanes, n_rows_ - panel * kLanes); ++lane) {
      const float* query = op_.queries + offset_ + (panel * kLanes + lane) * row_stride_;
      for (int i = 0; i < size_; ++i) columns[i * kLanes + lane] = query[i];
    }
    const F32x16 scales = round_vectors([&](int i) { return load(columns + i * kLanes); },
                                        queries_ + panel * n_pairs_ * kPairElements, kPairElements);
    store(panels_[panel].query_scale, scales * splat(std::numbers::log2e_v<float>));
    store(panels_[panel].peak, splat(-kInfinity));
  }

  void round_keys(int start, int done) {
    const Half* tile = reinterpret_cast<const Half*>(kv_.keys(start + done));
    const auto read = [&](int i) { return load(tile + i * kLanes); };
    store(key_scales_ + done, round_vectors(read, keys_ + 2 * done, 2 * kChunk));
  }

  // Rounds 16 columns of the chunk's values, each to the peak kPeakValue.
  void round_values(int start, int n_positions, int column) {
    const Half* tiles[kChunk / kLanes];
    for (int done = 0; done < n_positions; done += kLanes) {
      tiles[done / kLanes] = reinterpret_cast<const Half*>(kv_.values(start + done)) +
                             column / kKvBlockColumns * kKvBlockColumns * kLanes + column % kKvBlockColumns;
    }
    const auto read = [&](unsigned i) { return load(tiles[i / kLanes] + i % kLanes * kKvBlockColumns); };
    F32x16 peak = splat(kTiny);
    for (int i = 0; i < n_positions; ++i) peak = max_magnitude(peak, read(i));
    const F32x16 inverse = splat(kPeakValue) / peak;
    for (int i = 0; i < n_positions; i += 2) {
      store_pairs(values_ + i * n_columns_ + 2 * column, read(i) * inverse,
                  i + 1 < n_positions ? read(i + 1) * inverse : splat(0));
    }
    store(value_scales_ + column, peak * splat(1 / kPeakValue));
  }

  // The last tile may run into stale keys, whose scores nothing reads.
  void score(int first_panel, int n_positions) {
    const PairOperands operands{queries_ + first_panel * n_pairs_ * kPairElements, n_pairs_ * kPairElements, keys_,
                                2 * kChunk, key_scales_};
    scaled_products(operands, n_pairs_, n_positions, products_, n_products_ * kLanes);
  }

  // kPeakWeight times 2^x for x up to 0, within 1e-4 of itself. The weight is rounded to an integer anyway.
  static GG_INLINE F32x16 rough_weight(F32x16 x) {
    x = min(splat(0), max(splat(-100), x));
    const F32x16 rounder = splat(0x1.8p23f + 127), biased = x + rounder, r = x - (biased - rounder);
    F32x16 series = splat(kPeakWeight * 0.05517166f);
    constexpr float kMinimax[] = {0.24261113f, 0.69326099f, 0.99992807f};
    GG_UNROLL for (float coefficient : kMinimax) series = fma(series, r, splat(kPeakWeight * coefficient));
    return series * shift_into_exponent(biased);
  }

  // Turns a chunk's scores into weights. Their peak is the chunk's own, so a faint chunk keeps all its bits.
  static __attribute__((noinline)) void weigh(float* scores, int n_positions, Panel& panel) {
    if (n_positions % 2) store(scores + n_positions * kLanes, splat(-kInfinity));
    F32x16 top = splat(-kInfinity), sum = splat(0);
    for (int i = 0; i < n_positions; i += 2) {
      top = max(top, max(load(scores + i * kLanes), load(scores + (i + 1) * kLanes)));
    }
    const F32x16 scale = load(panel.query_scale);
    for (int i = 0; i < n_positions; i += 2) {
      const F32x16 even = rough_weight((load(scores + i * kLanes) - top) * scale);
      const F32x16 odd = rough_weight((load(scores + (i + 1) * kLanes) - top) * scale);
      store_pairs(panel.weights[i / 2], even, odd);
      sum = sum + (even + odd);
    }
    const F32x16 own_peak = top * scale, old_peak = load(panel.peak), peak = max(old_peak, own_peak);
    const F32x16 ln2 = splat(std::numbers::ln2_v<float>);
    const F32x16 decay = exp((old_peak - peak) * ln2), share = exp((own_peak - peak) * ln2);
    store(panel.total, fma(sum, share, load(panel.total) * decay));
    store(panel.peak, peak);
    store(panel.decay, decay);
    store(panel.share, share);
  }

  void add_values(int first_panel, int n_positions) {
    const PairOperands operands{panels_[first_panel].weights[0], sizeof(Panel) / sizeof(int16_t), values_,
                                2 * n_columns_, value_scales_};
    scaled_products(operands, ceil_div(n_positions, 2), size_, products_, n_products_ * kLanes);
    for (int i = 0; i < kPairPanels; ++i) {
      const F32x16 decay = load(panels_[first_panel + i].decay), share = load(panels_[first_panel + i].share);
      const float* own = products_ + i * n_products_ * kLanes;
      float* sums = sums_ + (first_panel + i) * n_columns_ * kLanes;
      for (int at = 0, end = size_ * kLanes; at < end; at += kLanes) {
        store(sums + at, fma(load(own + at), share, load(sums + at) * decay));
      }
    }
  }

  // Fetches the share of the next chunk that falls to one strip of panels.
  void prefetch_chunk(int start, int end, int first_panel) const {
    const int n_lines = int(kv_.tile_bytes()) / kVectorBytes;
    const int first = n_lines * first_panel / n_panels_, last = n_lines * (first_panel + kPairPanels) / n_panels_;
    for (int position = start; position < smaller(end, start + kChunk); position += kLanes) {
      const uint8_t* tile = kv_.keys(position);
      for (int line = first; line < last; ++line) __builtin_prefetch(tile + line * kVectorBytes, 0, 2);
    }
  }

  const FullAttention& op_;
  const KvHead kv_;
  const int size_, n_pairs_;
  const int n_columns_;  // the head's size, with room for a last tile of columns
  const int n_products_;
  const int n_rows_, n_panels_;
  const size_t row_stride_, offset_;  // of the band's head in the queries and the output
  Panel* panels_;
  int16_t* queries_;     // [panel][pair of columns][query] words
  float* sums_;          // [panel][column][query] weighted values
  int16_t* keys_;        // [pair of columns][position] words
  int16_t* values_;      // [pair of positions][column] words
  float* value_scales_;  // [column]
  float* products_;      // [panel of a strip][position or column][query]
  float key_scales_[kChunk] = {};
};

void full_attention(const FullAttention& op, ThreadPool& pool) { FullAttentionKernel::run(op, pool); }

}  // namespace
}  // namespace gg
