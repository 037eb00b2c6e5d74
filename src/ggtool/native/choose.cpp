#include "choose.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace gg {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();
constexpr double kLargestNoise = 23;  // of `gumbel`, whose uniform draw has 32 bits

bool is_better(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

bool is_worse(const Candidate& a, const Candidate& b) { return is_better(b, a); }

// The finalizer of SplitMix64.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

double gumbel(uint64_t seed, int32_t position, int32_t token) {
  const uint64_t hash = mix(mix(seed + 0x9e3779b97f4a7c15u) ^ (uint64_t(position) << 32 | uint32_t(token)));
  return -std::log(-std::log((double(hash >> 32) + 0.5) * 0x1p-32));
}

// The k best tokens, best first. `out` is a heap with the worst on top while it fills.
void best_tokens(const float* logits, int n_vocab, int k, Candidate* out) {
  for (int token = 0; token < k; ++token) out[token] = {token, logits[token]};
  std::make_heap(out, out + k, is_better);
  float worst = out[0].logit;
  for (int token = k; token < n_vocab; ++token) {
    if (logits[token] <= worst) continue;
    std::pop_heap(out, out + k, is_better);
    out[k - 1] = {token, logits[token]};
    std::push_heap(out, out + k, is_better);
    worst = out[0].logit;
  }
  std::sort_heap(out, out + k, is_better);
}

// Moves the fewest best candidates whose probability reaches top_p to the front, and returns their number.
int keep_nucleus(Candidate* candidates, int n, float peak, float top_p) {
  const auto mass = [&](const Candidate& candidate) { return std::exp(double(candidate.logit) - peak); };
  double missing = 0;
  for (int i = 0; i < n; ++i) missing += mass(candidates[i]);
  missing *= top_p;
  // A heap sorts only as far as is needed. Laid out backwards, it pops its best to the front.
  const auto heap = std::make_reverse_iterator(candidates + n);
  std::make_heap(heap, heap + n, is_worse);
  int n_kept = 0;
  do {
    std::pop_heap(heap, heap + (n - n_kept), is_worse);
    missing -= mass(candidates[n_kept++]);
  } while (missing > 0 && n_kept < n);
  return n_kept;
}

// Top-k, top-p and min-p, in that order and before temperature; then the Gumbel-max draw.
int32_t draw(const float* logits, int n_vocab, const ChoiceSettings& settings, Candidate* candidates) {
  const bool is_greedy = settings.temperature <= 0;
  const int k = is_greedy ? 1 : settings.top_k;
  const bool keeps_all = k <= 0 || k >= n_vocab;
  int n = keeps_all ? n_vocab : k;
  best_tokens(logits, n_vocab, keeps_all ? 1 : k, candidates);
  const Candidate best = candidates[0];
  if (!std::isfinite(best.logit)) return -1;
  if (is_greedy) return best.token;
  for (int token = 0; keeps_all && token < n_vocab; ++token) candidates[token] = {token, logits[token]};
  if (settings.top_p < 1) n = keep_nucleus(candidates, n, best.logit, settings.top_p);

  const double floor = settings.min_p > 0 ? std::log(double(settings.min_p)) : kBanned;
  int32_t winner = best.token;
  double winning_score = gumbel(settings.seed, settings.position, best.token);
  for (int i = 0; i < n; ++i) {
    const double gap = double(candidates[i].logit) - best.logit, base = gap / settings.temperature;
    if (gap < floor || base + kLargestNoise < winning_score) continue;
    const double score = base + gumbel(settings.seed, settings.position, candidates[i].token);
    if (score > winning_score) {
      winning_score = score;
      winner = candidates[i].token;
    }
  }
  return winner;
}

}  // namespace

void choose(const Choose& op, const KernelSet& kernels, ThreadPool& pool) {
  pool.for_each(*op.n_rows, [&](size_t row, Scratch& scratch) {
    const ChoiceSettings& settings = op.settings[row];
    const float* logits = op.logits + row * op.n_vocab;
    Choice& choice = op.choices[row] = {-1, 0, kernels.log_sum_exp(logits, op.n_vocab)};
    if (!std::isfinite(choice.log_sum_exp)) return;
    if (settings.n_top > 0) best_tokens(logits, op.n_vocab, settings.n_top, op.top + row * op.max_top);

    auto* candidates =
        reinterpret_cast<Candidate*>(scratch.take<uint8_t>(op.n_vocab * (sizeof(Candidate) + sizeof(float))));
    const float* scores = logits;
    if (settings.n_adjustments > 0) {
      float* adjusted = reinterpret_cast<float*>(candidates + op.n_vocab);
      std::copy_n(logits, op.n_vocab, adjusted);
      for (int i = 0; i < settings.n_adjustments; ++i) {
        const Adjustment& change = op.adjustments[settings.first_adjustment + i];
        const float biased = logits[change.token] + change.bias;
        adjusted[change.token] = (biased > 0 ? biased / change.repeat : biased * change.repeat) - change.penalty;
      }
      scores = adjusted;
    }
    choice.token = draw(scores, op.n_vocab, settings, candidates);
    if (choice.token >= 0) choice.logit = logits[choice.token];
  });
}

}  // namespace gg
