// Attention over the cache, read in place.
//
// Positions fold into a running softmax in chunks, chunks into splits, and splits into the result,
// all at fixed absolute positions and in order. A thread takes a few rows of one sequence and one
// KV head, so each chunk is read once for all their query heads. In a narrow batch it takes one
// split of that, and a second job merges the splits; the bits are the same either way.
//
// With a recent ring, the splits end at its edge, and all that a row reads from the ring is one more split.
#pragma once

#include <climits>

#include "../thread_pool.h"
#include "attention_values.h"
#include "prepare.h"
#include "tile.h"

namespace gg {
namespace {

constexpr int kMaxBandRows = 8;      // rows that share a pass over the cache
constexpr int kMaxRowsToSplit = 32;  // more rows fill the threads by themselves

// Splits are 256 wide at first, then eight to each doubling: 64 in all at 262,144 positions.
constexpr int split_end(int start) { return start + larger(256, int(std::bit_floor(unsigned(start)) / 8)); }

constexpr int split_start(int index) {
  int start = 0;
  while (index-- > 0) start = split_end(start);
  return start;
}

constexpr int count_splits(int last_position) {
  int n = 0;
  for (int start = 0; start <= last_position; start = split_end(start)) ++n;
  return n;
}

// A softmax in progress for one query: 16 floats that start with these two, then the weighted values.
enum { kPeak, kTotal, kValues = kLanes };

// Consecutive rows of one sequence.
struct Band {
  int first_row, n_rows;
};

class AttentionKernel {
 public:
  explicit AttentionKernel(const Attention& op)
      : op_(op),
        head_size_(op.cache.head_size),
        n_blocks_(ceil_div(head_size_, kKvBlockColumns)),
        n_queries_(op.n_heads / op.cache.n_heads),
        softmax_floats_(kValues + n_blocks_ * kKvBlockColumns),
        row_floats_(n_queries_ * softmax_floats_) {}

  void run(ThreadPool& pool) const {
    const int n_rows = *op_.n_rows, n_kv_heads = op_.cache.n_heads;
    int n_splits = 1;
    for (int row = 0; row < n_rows && n_rows <= kMaxRowsToSplit; ++row) {
      n_splits = larger(n_splits, count_splits(last_seen(kMain, row)) + bool(op_.recent));
    }
    const int n_main_splits = n_splits - bool(op_.recent);
    // Shared: the softmax of each [KV head][split][row], if splits are shared out, then the bands.
    const size_t n_floats = n_splits > 1 ? size_t(n_rows) * n_kv_heads * n_splits * row_floats_ : 0;
    float* splits =
        reinterpret_cast<float*>(pool.shared.take<uint8_t>(n_floats * sizeof(float) + n_rows * sizeof(Band)));
    Band* bands = reinterpret_cast<Band*>(splits + n_floats);
    const int n_bands = find_bands(bands);
    const auto split_of = [&](int row, int head, int split) {
      return splits + ((size_t(head) * n_splits + split) * n_rows + row) * row_floats_;
    };

    pool.for_each(n_bands * n_kv_heads * n_splits, [&](int item, Scratch& scratch) {
      // The deepest band goes first, since it has the most to do.
      const Band band = bands[n_bands - 1 - item / (n_kv_heads * n_splits)];
      const int head = item / n_splits % n_kv_heads, split = item % n_splits;
      float* memory = scratch.take<float>(work_floats(band));
      if (n_splits == 1) return attend_whole(band, head, memory);
      float* parts = split_of(band.first_row, head, split);
      if (split == n_main_splits) return attend_recent(begin_work(kRecent, band, head, memory), parts);
      attend_split(begin_work(kMain, band, head, memory), split_start(split), parts);
    });
    if (n_splits == 1) return;
    pool.for_each(n_rows * n_kv_heads, [&](int item, Scratch& scratch) {
      const int row = item / n_kv_heads, head = item % n_kv_heads;
      float* total = scratch.take<float>(row_floats_);
      clear(total);
      for (int split = 0, start = 0; split < n_main_splits; ++split, start = split_end(start)) {
        if (sees_split(row, start)) merge(total, split_of(row, head, split));
      }
      if (op_.recent) merge(total, split_of(row, head, n_main_splits));
      finish(total, row, head);
    });
  }

 private:
  enum Source { kMain, kRecent };

  struct Work {
    Source source;
    Band band;
    int head;
    KvHead kv;
    float* totals;     // [row][query] softmaxes
    float* parts;      // the same, for one split
    float* weights;    // [row][query][position of a chunk], then a decay for each query
    uint8_t* queries;  // [block][row][query] groups
  };

  int find_bands(Band* bands) const {
    int n = 0;
    for (int row = 0; row < *op_.n_rows; ++row) {
      if (n == 0 || op_.slots[row] != op_.slots[row - 1] || bands[n - 1].n_rows == kMaxBandRows) bands[n++] = {row, 0};
      ++bands[n - 1].n_rows;
    }
    return n;
  }

  const KvCache& cache_of(Source source) const { return source == kMain ? op_.cache : op_.recent; }

  size_t work_floats(Band band) const {
    return band.n_rows * (2 * row_floats_ + n_queries_ * (kChunkPositions + kLanes + n_blocks_ * FloatGroup::kSize));
  }

  // Lays out `memory`, and encodes the queries for the source's keys. It leaves the softmaxes as they are.
  Work begin_work(Source source, Band band, int head, float* memory) const {
    const int n_band_queries = band.n_rows * n_queries_;
    const int softmaxes = band.n_rows * row_floats_, weights = n_band_queries * (kChunkPositions + kLanes);
    const Work work{source,
                    band,
                    head,
                    KvHead(cache_of(source), op_.slots[band.first_row], head),
                    memory,
                    memory + softmaxes,
                    memory + 2 * softmaxes,
                    reinterpret_cast<uint8_t*>(memory + 2 * softmaxes + weights)};
    with_kv_format(cache_of(source).key_type, [&]<class Format>(Format) {
      auto* groups = reinterpret_cast<typename Format::Group*>(work.queries);
      for (int row = 0; row < band.n_rows; ++row) {
        for (int query = 0; query < n_queries_; ++query) {
          encode_row(op_.queries + offset_of(band.first_row + row, head, query), head_size_,
                     groups + row * n_queries_ + query, n_band_queries);
        }
      }
    });
    return work;
  }

  size_t offset_of(int row, int head, int query) const {
    return (size_t(row) * op_.n_heads + head * n_queries_ + query) * head_size_;
  }

  int first_seen(Source source, int row) const {
    if (source == kRecent) return recent_start(op_.positions[row]);
    return op_.cache.window ? larger(0, op_.positions[row] + 1 - op_.cache.window) : 0;
  }

  // It is -1 for a row that reads only the ring.
  int last_seen(Source source, int row) const {
    return source == kMain && op_.recent ? recent_start(op_.positions[row]) - 1 : op_.lasts[row];
  }

  int first_seen(const Work& work, int row) const { return first_seen(work.source, work.band.first_row + row); }
  int last_seen(const Work& work, int row) const { return last_seen(work.source, work.band.first_row + row); }

  bool sees_split(int row, int start) const {
    return start <= last_seen(kMain, row) && split_end(start) > first_seen(kMain, row);
  }

  void clear(float* softmaxes) const {
    std::memset(softmaxes, 0, row_floats_ * sizeof(float));
    for (int query = 0; query < n_queries_; ++query) softmaxes[query * softmax_floats_ + kPeak] = -kInfinity;
  }

  void attend_whole(Band band, int head, float* memory) const {
    const Work work = begin_work(kMain, band, head, memory);
    const int n_rows = band.n_rows;
    for (int row = 0; row < n_rows; ++row) clear(work.totals + row * row_floats_);
    for (int start = 0; start <= last_seen(work, n_rows - 1); start = split_end(start)) {
      attend_split(work, start, work.parts);
      for (int row = 0; row < n_rows; ++row) {
        if (sees_split(work.band.first_row + row, start))
          merge(work.totals + row * row_floats_, work.parts + row * row_floats_);
      }
    }
    if (op_.recent) attend_recent(begin_work(kRecent, band, head, memory), work.parts);
    for (int row = 0; row < n_rows; ++row) {
      if (op_.recent) merge(work.totals + row * row_floats_, work.parts + row * row_floats_);
      finish(work.totals + row * row_floats_, band.first_row + row, head);
    }
  }

  // Which of a chunk's positions a row sees.
  struct Seen {
    int n_skipped, n_positions;
    bool operator==(const Seen&) const = default;
  };

  void attend_split(const Work& work, int start, float* parts) const { attend(work, start, split_end(start), parts); }
  void attend_recent(const Work& work, float* parts) const { attend(work, 0, INT_MAX, parts); }

  // Each row's softmax over the positions that it sees from `start` up to `limit`.
  void attend(const Work& work, int start, int limit, float* parts) const {
    const int n_rows = work.band.n_rows;
    for (int row = 0; row < n_rows; ++row) clear(parts + row * row_floats_);
    const int end = smaller(limit, last_seen(work, n_rows - 1) + 1);
    const int first_chunk = first_seen(work, 0) / kChunkPositions * kChunkPositions;
    for (int chunk = larger(start, first_chunk); chunk < end; chunk += kChunkPositions) {
      const auto seen_by = [&](int row) {
        return Seen{larger(0, first_seen(work, row) - chunk),
                    smaller(kChunkPositions, last_seen(work, row) + 1 - chunk)};
      };
      // Rows that see the same positions share tiles. Away from the chunks at either end, all do.
      for (int row = 0, n; row < n_rows; row += n) {
        const Seen seen = seen_by(row);
        for (n = 1; row + n < n_rows && seen_by(row + n) == seen;) ++n;
        if (seen.n_skipped >= seen.n_positions) continue;
        const bool fetches_next = row == 0 && chunk + kChunkPositions <= last_seen(work, 0);
        attend_chunk(work, chunk_at(work.kv, chunk, seen.n_skipped, seen.n_positions, fetches_next), row * n_queries_,
                     n * n_queries_, parts + row * row_floats_);
      }
    }
  }

  void attend_chunk(const Work& work, Chunk chunk, int first_query, int n_queries, float* softmaxes) const {
    float* decay = work.weights + n_queries * kChunkPositions;
    std::memset(work.weights, 0, n_queries * kChunkPositions * sizeof(float));
    with_kv_format(cache_of(work.source).key_type, [&]<class Format>(Format) {
      const auto* queries = reinterpret_cast<const typename Format::Group*>(work.queries) + first_query;
      tiles<Format>(chunk.keys, n_blocks_, queries, work.band.n_rows * n_queries_, n_queries, Format::kBlockBytes,
                    work.weights);
    });
    for (int query = 0; query < n_queries; ++query) {
      decay[query] = weigh(chunk, work.weights + query * kChunkPositions, softmaxes + query * softmax_floats_);
    }
    with_kv_format(cache_of(work.source).value_type, [&]<class Format>(Format) {
      for_pieces<kFloatTile.max_rows>(n_queries, [&](int query, auto n) {
        add_values<Format, n>(chunk, n_blocks_, work.weights + query * kChunkPositions, decay + query,
                              softmaxes + query * softmax_floats_ + kValues, softmax_floats_);
        chunk.next_bytes = 0;
      });
    });
  }

  // Turns a chunk's scores into weights, and returns what the softmax's earlier sums must be multiplied by.
  static GG_INLINE float weigh(const Chunk& chunk, float* scores, float* softmax) {
    // Lanes before the window and past the live length hold stale keys.
    for (int i = 0; i < chunk.n_skipped; ++i) scores[i] = -kInfinity;
    for (int i = chunk.n_positions; i % kLanes != 0; ++i) scores[i] = -kInfinity;
    F32x16 peaks = splat(softmax[kPeak]), sum = splat(0);
    for (int i = 0; i < chunk.n_positions; i += kLanes) peaks = max(peaks, load(scores + i));
    const float peak = reduce_max(peaks);
    for (int i = 0; i < chunk.n_positions; i += kLanes) {
      const F32x16 weight = exp(load(scores + i) - splat(peak));
      store(scores + i, weight);
      sum = sum + weight;
    }
    const float decay = exp(softmax[kPeak] - peak);
    softmax[kTotal] = softmax[kTotal] * decay + reduce_sum(sum);
    softmax[kPeak] = peak;
    return decay;
  }

  void merge(float* total, const float* part) const {
    for (int query = 0; query < n_queries_; ++query, total += softmax_floats_, part += softmax_floats_) {
      const float peak = total[kPeak] > part[kPeak] ? total[kPeak] : part[kPeak];
      const float old_share = exp(total[kPeak] - peak), new_share = exp(part[kPeak] - peak);
      total[kPeak] = peak;
      total[kTotal] = total[kTotal] * old_share + part[kTotal] * new_share;
      for (int i = kValues; i < softmax_floats_; i += kLanes) {
        store(total + i, fma(load(part + i), splat(new_share), load(total + i) * splat(old_share)));
      }
    }
  }

  void finish(float* softmax, int row, int head) const {
    const int n = head_size_;
    for (int query = 0; query < n_queries_; ++query, softmax += softmax_floats_) {
      float* values = softmax + kValues;
      scale(values, n, 1 / softmax[kTotal]);
      if (const int block_size = kv_rotation_size(op_.cache.value_type, n)) hadamard(values, n, block_size);
      const size_t offset = offset_of(row, head, query);
      for (int i = 0; i < n; i += kLanes) {
        const F32x16 gate = op_.gates ? sigmoid(load(op_.gates + 2 * offset + n + i, n - i)) : splat(1);
        store(op_.out + offset + i, n - i, load(values + i) * gate);
      }
    }
  }

  const Attention& op_;
  const int head_size_, n_blocks_;
  const int n_queries_;  // query heads for each KV head
  const int softmax_floats_, row_floats_;
};

void attention(const Attention& op, ThreadPool& pool) { AttentionKernel(op).run(pool); }

}  // namespace
}  // namespace gg
