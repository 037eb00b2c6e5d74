// The ops of backends/ops.py, which gives their meaning, as plain data over memory that Python owns.
// Float buffers are dense [row][column]. A pointer marked optional may be null.
#pragma once

#include <variant>

#include "layout.h"

namespace gg {

using Count = const int32_t*;  // read each time a program runs

struct Matrix {
  Type type;
  int n_rows, n_columns;
  const uint8_t* panels;
};

struct Activations {
  int group_size;  // of its Int8Group, or 0 for FloatGroup
  int n_columns;
  uint8_t* groups;
};

struct Rotation {
  int block_size;  // 0: no rotation
  const float* signs;
  const int32_t* order;  // optional
};

struct Choice;

struct Embed {
  Count n_rows;
  const int32_t* tokens;
  Matrix table;
  Rotation rotation;
  float* out;
  const Choice* choices;
};

struct Norm {
  Count n_rows;
  int n_columns;
  const float* x;
  const float* weight;
  float eps;
  float* out;
  int out_stride;
};

struct LayerNorm {
  Count n_rows;
  int n_columns;
  const float *x, *weight, *bias;
  float eps;
  float* out;
};

struct Gelu {
  Count n_rows;
  int n_columns;
  float* x;
};

struct PickColumns {
  Count n_rows;
  int n_columns, x_stride;
  const float* x;
  const int32_t* columns;
  float scale;
  float* out;
};

struct CopyRows {
  Count n_rows;
  int n_columns;
  const float* source;
  const int32_t* source_rows;  // optional
  float* target;
  const int32_t* target_rows;  // optional
  int target_stride;
};

struct Prepare {
  Count n_rows;
  const float* x;
  const float* norm;  // optional
  float eps;
  Rotation rotation;
  Activations out;
};

struct Product {
  Activations x;
  Matrix matrix;
  const float* bias;  // optional
};

constexpr int kMaxProducts = 4;

struct MatMul {
  Count n_rows;
  int n_products;
  Product products[kMaxProducts];
  float* outs[kMaxProducts];
  bool accumulate;
};

struct SwiGlu {
  Count n_rows;
  Product gate, up;
  float* out;
};

// Tiles of 16 positions, each tier as [slot][tile][KV head][keys, values]. The keys are a panel with a
// position in each lane, so scores are a matrix product. The values have blocks of the same size,
// one for each 32 columns, but hold them as [position][column]; see kernels/kv_cache.h.
struct KvCache {
  Type key_type, value_type;
  int n_heads, head_size, window;
  int n_tiles, n_fast_tiles;  // a position's tile wraps at the first, and is in the slow tier from the second on
  uint8_t *fast, *slow;

  explicit operator bool() const { return n_tiles > 0; }
};

// The first position that a query reads from the recent ring, as in backends/recent_ring.py.
constexpr int recent_start(int position) { return position < 128 ? 0 : (position - 128) / 64 * 64; }

constexpr int kAxes = 3;

struct StoreKv {
  Count n_rows;
  const int32_t *positions, *slots;
  const float *q, *k, *v;
  const float *q_norm, *k_norm;  // optional
  float eps;
  const uint64_t* turns;
  int n_pairs;
  bool adjacent_pairs, gated;
  int n_heads;
  KvCache cache;
  float* queries;
  const int32_t *places, *axes;  // optional
  KvCache recent{};              // optional
};

struct Attention {
  Count n_rows;
  const int32_t *positions, *slots;
  const float* queries;
  const float* gates;  // optional: [row][head][query, gate][head_size]
  int n_heads;
  KvCache cache;
  float* out;
  const int32_t* lasts;
  KvCache recent{};  // optional
};

// Every row has the first one's position and slot. The cache is F16, with a head for each of the queries'.
struct FullAttention {
  Count n_rows;
  const int32_t *positions, *slots;
  const float* queries;
  KvCache cache;
  float* out;
};

struct BlockConv {
  Count n_rows;
  const int32_t* slots;
  int n_columns, n_taps, n_groups, side;
  const float *x, *base, *extra;
  float* out;
  bool accumulate;
};

struct Span {
  int32_t slot, first_row, n_rows, n_logged, n_commit;
};

struct DeltaNet {
  Count n_spans;
  const Span* spans;
  const int32_t* positions;
  int n_key_heads, n_value_heads, head_size, conv_size, max_logged;
  const float *qkv, *z, *alpha, *beta;
  const float* conv;  // [tap][channel]
  const float *a, *dt_bias, *norm;
  float eps;
  float* state;    // [slot][value head][16 value columns][key][column]
  float* history;  // [slot][conv_size - 1 committed rows, then the log][channel]
  float* gates;    // [slot][value head][log row][decay, write strength]
  float* out;
};

struct ChoiceSettings {
  uint64_t seed;
  float temperature, top_p, min_p;
  int32_t top_k, position, n_top, first_adjustment, n_adjustments, mask, n_proposed;
};

struct Adjustment {
  int32_t token;
  float bias, repeat, penalty;
};

struct Choice {
  int32_t token;
  float logit, log_sum_exp;
};

struct Candidate {
  int32_t token;
  float logit;
};

struct Proposed {
  int32_t token;
  float probability;
};

struct Choose {
  Count n_rows;
  int n_vocab, max_top, max_proposed;
  const float* logits;
  const ChoiceSettings* settings;
  const Adjustment* adjustments;
  Choice* choices;
  Candidate* top;
  const uint32_t* masks;
  const Proposed* proposed;
  const int32_t* first_choice;
};

struct Selector {
  const float* hidden;  // null: no selector
  Matrix predecessors, successors;
};

struct Walk {
  Count n_spans;
  const Span* spans;
  const int32_t* tokens;
  int n_candidates;
  const Candidate* top;
  const int32_t* vocabulary;  // optional
  Selector selector;
  const ChoiceSettings* settings;
  const Adjustment* adjustments;
  Choice* choices;
  const int32_t* first_choice;
  Proposed* proposed;
};

using Op = std::variant<Embed, Norm, LayerNorm, Gelu, PickColumns, CopyRows, Prepare, MatMul, SwiGlu, StoreKv,
                        Attention, FullAttention, BlockConv, DeltaNet, Choose, Walk>;

}  // namespace gg
