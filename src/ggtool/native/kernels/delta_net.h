// Gated DeltaNet, token by token.
//
// A span's tokens are its logged rows, then its new ones. The first n_commit change the state in
// place. The others run on a copy and become the log, so a rejected draft is undone by not
// replaying it. One job convolves a head's channels; the next runs a value head's recurrence.
#pragma once

#include "../ops.h"
#include "../thread_pool.h"
#include "log1p.h"
#include "vector_math.h"

namespace gg {
namespace {

struct Gates {
  float decay, strength;
};

// One token, for 16 value columns: M = decay M + k (strength (v - decay M'k))'. Returns M'q.
// Sums over keys run in four chains, by key modulo 4; `n_keys` is a multiple of 4.
// With FetchesNext, the strip after `state` comes from memory while this one is updated.
template <bool FetchesNext>
GG_INLINE F32x16 delta_rule(const float* state, float* next, int n_keys, const float* q, const float* k, F32x16 v,
                            Gates gates) {
  F32x16 sums[4];
  const F32x16 decay = splat(gates.decay);
  GG_UNROLL for (F32x16& sum : sums) sum = splat(0);
  for (int key = 0; key < n_keys; key += 4) {
    GG_UNROLL for (int j = 0; j < 4; ++j) sums[j] = fma(load(state + (key + j) * kLanes), splat(k[key + j]), sums[j]);
  }
  const F32x16 delta = (v - decay * ((sums[0] + sums[1]) + (sums[2] + sums[3]))) * splat(gates.strength);
  GG_UNROLL for (F32x16& sum : sums) sum = splat(0);
  for (int key = 0; key < n_keys; key += 4) {
    GG_UNROLL for (int j = 0; j < 4; ++j) {
      if constexpr (FetchesNext) __builtin_prefetch(state + (n_keys + key + j) * kLanes);
      const F32x16 cell = fma(splat(k[key + j]), delta, load(state + (key + j) * kLanes) * decay);
      store(next + (key + j) * kLanes, cell);
      sums[j] = fma(cell, splat(q[key + j]), sums[j]);
    }
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

class DeltaNetKernel {
 public:
  explicit DeltaNetKernel(const DeltaNet& op)
      : op_(op),
        size_(op.head_size),
        padded_(round_up(size_, kLanes)),
        n_heads_(2 * op.n_key_heads + op.n_value_heads),
        n_channels_(n_heads_ * size_) {}

  void run(ThreadPool& pool) const {
    const int n_spans = *op_.n_spans;
    float* mixed = pool.shared.take<float>(mixed_offset(n_spans));
    pool.for_each(n_spans * n_heads_, [&](int item, Scratch&) {
      convolve(op_.spans[item / n_heads_], item % n_heads_, mixed + mixed_offset(item / n_heads_));
    });
    pool.for_each(n_spans * op_.n_value_heads, [&](int item, Scratch& scratch) {
      const int span = item / op_.n_value_heads;
      recur(op_.spans[span], item % op_.n_value_heads, mixed + mixed_offset(span), scratch);
    });
  }

 private:
  static int n_tokens_of(const Span& span) { return span.n_logged + span.n_rows; }
  bool starts_sequence(const Span& span) const { return op_.positions[span.first_row] == 0; }

  // Each span's convolved tokens are [head][token][padded_], with query heads, then key, then value.
  size_t mixed_offset(int span) const {
    size_t n_tokens = 0;
    for (int i = 0; i < span; ++i) n_tokens += n_tokens_of(op_.spans[i]);
    return n_tokens * n_heads_ * padded_;
  }

  void convolve(const Span& span, int head, float* mixed) const {
    const int n_window = op_.conv_size - 1, n_tokens = n_tokens_of(span), channel = head * size_;
    const size_t stride = n_channels_;
    float* history = op_.history + span.slot * (n_window + op_.max_logged) * stride + channel;
    for (int i = 0; starts_sequence(span) && i < n_window; ++i)
      std::memset(history + i * stride, 0, size_ * sizeof(float));
    const int n_old = n_window + span.n_logged;
    const auto input = [&](int i) -> const float* {
      return i < n_old ? history + i * stride : op_.qkv + (span.first_row + i - n_old) * stride + channel;
    };

    for (int token = 0; token < n_tokens; ++token) {
      float* out = mixed + (size_t(head) * n_tokens + token) * padded_;
      for (int i = 0; i < size_; i += kLanes) {
        F32x16 sum = splat(0);
        for (int tap = 0; tap < op_.conv_size; ++tap) {
          sum =
              fma(load(op_.conv + tap * stride + channel + i, size_ - i), load(input(token + tap) + i, size_ - i), sum);
        }
        store(out + i, silu(sum));
      }
      if (head < 2 * op_.n_key_heads) {
        const float query_scale = head < op_.n_key_heads ? 1 / std::sqrt(float(size_)) : 1;
        scale(out, padded_, query_scale / std::sqrt(sum_of_squares(out, padded_) + op_.eps));
      }
    }
    for (int i = 0; i < n_window + n_tokens - span.n_commit; ++i) {
      std::memmove(history + i * stride, input(span.n_commit + i), size_ * sizeof(float));
    }
  }

  // Every token's gates, logged ones first. Leaves the uncommitted ones in the log.
  void update_gates(const Span& span, int head, Gates* gates) const {
    Gates* log = reinterpret_cast<Gates*>(op_.gates) + (size_t(span.slot) * op_.n_value_heads + head) * op_.max_logged;
    for (int token = 0; token < span.n_logged; ++token) gates[token] = log[token];
    for (int row = 0; row < span.n_rows; ++row) {
      const size_t index = size_t(span.first_row + row) * op_.n_value_heads + head;
      const float time_step = op_.alpha[index] + op_.dt_bias[head];
      const float softplus = time_step > 20 ? time_step : log_one_plus(exp(time_step));
      gates[span.n_logged + row] = {exp(op_.a[head] * softplus), 1 / (1 + exp(-op_.beta[index]))};
    }
    for (int token = span.n_commit; token < n_tokens_of(span); ++token) log[token - span.n_commit] = gates[token];
  }

  void recur(const Span& span, int head, const float* mixed, Scratch& scratch) const {
    const int n_tokens = n_tokens_of(span), strip_floats = padded_ * kLanes;
    const size_t head_floats = size_t(n_tokens) * padded_;
    float* draft_strip = scratch.take<float>(strip_floats + head_floats + 2 * n_tokens);
    float* outputs = draft_strip + strip_floats;
    Gates* gates = reinterpret_cast<Gates*>(outputs + head_floats);
    update_gates(span, head, gates);

    const float* q = mixed + head % op_.n_key_heads * head_floats;
    const float* k = q + op_.n_key_heads * head_floats;
    const float* v = mixed + (2 * op_.n_key_heads + head) * head_floats;
    float* strip = op_.state + (size_t(span.slot) * op_.n_value_heads + head) * padded_ * padded_;
    if (starts_sequence(span)) std::memset(strip, 0, sizeof(float) * padded_ * padded_);
    // Columns are independent, so one strip of 16 stays in the L1 cache for all the tokens.
    for (int column = 0; column < padded_; column += kLanes, strip += strip_floats) {
      const float* state = strip;
      for (int token = 0; token < n_tokens; ++token) {
        float* next = token < span.n_commit ? strip : draft_strip;
        const size_t at = size_t(token) * padded_;
        const F32x16 value = load(v + at + column);
        store(outputs + at + column,
              token == 0 ? delta_rule<true>(state, next, padded_, q + at, k + at, value, gates[token])
                         : delta_rule<false>(state, next, padded_, q + at, k + at, value, gates[token]));
        state = next;
      }
    }

    for (int row = 0; row < span.n_rows; ++row) {
      float* y = outputs + size_t(span.n_logged + row) * padded_;
      const size_t at = (size_t(span.first_row + row) * op_.n_value_heads + head) * size_;
      rms_norm(y, op_.norm, size_, op_.eps, y);
      for (int i = 0; i < size_; i += kLanes) {
        store(op_.out + at + i, size_ - i, load(y + i) * silu(load(op_.z + at + i, size_ - i)));
      }
    }
  }

  const DeltaNet& op_;
  const int size_, padded_;
  const int n_heads_, n_channels_;
};

void delta_net(const DeltaNet& op, ThreadPool& pool) { DeltaNetKernel(op).run(pool); }

}  // namespace
}  // namespace gg
