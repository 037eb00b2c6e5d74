#include "choose.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

namespace gg {
namespace {

constexpr float kBanned = -std::numeric_limits<float>::infinity();
constexpr double kLargestNoise = 23;  // of `gumbel`, whose uniform draw has 32 bits
// A draw below the first has less noise than the second.
constexpr double kRareDraw = 1 - 0x1p-10, kUsualNoise = 7;

bool is_better(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

// The finalizer of SplitMix64.
uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

double uniform(const ChoiceSettings& settings, int32_t token) {
  const uint64_t key = mix(settings.seed + 0x9e3779b97f4a7c15u);
  return (double(mix(key ^ (uint64_t(settings.position) << 32 | uint32_t(token))) >> 32) + 0.5) * 0x1p-32;
}

double gumbel(double draw) { return -std::log(-std::log(draw)); }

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

double mass_of(float logit, float peak) { return std::exp(double(logit) - peak); }

double total_mass(const Candidate* candidates, int n, float peak) {
  double mass = 0;
  for (int i = 0; i < n; ++i) mass += mass_of(candidates[i].logit, peak);
  return mass;
}

// The lowest gap to the peak that min-p keeps.
double min_p_gap(const ChoiceSettings& settings) {
  return settings.min_p > 0 ? std::log(double(settings.min_p)) : kBanned;
}

// With top-k off, lists the tokens that the other cuts may keep, and returns their number.
int list_plausible(const float* logits, int n_vocab, const ChoiceSettings& settings, float peak, Candidate* out) {
  // The whole vocabulary at this gap would weigh half of what top-p leaves out.
  const double top_p_gap = settings.top_p < 1 ? std::log((1.0 - settings.top_p) / (2.0 * n_vocab)) : kBanned;
  const double least_gap = std::max(top_p_gap, min_p_gap(settings));
  int n = 0;
  for (int token = 0; token < n_vocab; ++token) {
    out[n] = {token, logits[token]};
    n += double(logits[token]) - peak >= least_gap;
  }
  return n;
}

// Moves the fewest best candidates whose mass reaches `missing` to the front, and returns their number.
int keep_mass(Candidate* candidates, int n, float peak, double missing) {
  // The first `low` candidates fall short by `missing`, and the first `high` are enough or are all.
  int low = 0, high = n;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    std::nth_element(candidates + low, candidates + middle, candidates + high, is_better);
    const double mass = total_mass(candidates + low, middle - low, peak);
    if (mass >= missing) {
      high = middle;
    } else {
      low = middle, missing -= mass;
    }
  }
  return high;
}

// The candidates that top-k and top-p have left. Min-p is applied as they are read.
struct Kept {
  const Candidate* candidates;
  int n;
  const ChoiceSettings& settings;
  float peak;
  double floor = min_p_gap(settings);

  double log_weight(int i) const {
    const double gap = double(candidates[i].logit) - peak;
    return gap < floor ? kBanned : gap / settings.temperature;
  }
};

// `log_weight(i)` is at most that of `kept`. With nothing to draw from, the best token is taken.
template <class LogWeight>
int32_t gumbel_max(const Kept& kept, int32_t best, const LogWeight& log_weight) {
  double winning_score = kBanned;
  for (int i = 0; i < kept.n; ++i) {
    if (kept.log_weight(i) + kLargestNoise <= winning_score) continue;
    const double draw = uniform(kept.settings, kept.candidates[i].token);
    if (draw < kRareDraw && kept.log_weight(i) + kUsualNoise <= winning_score) continue;
    const double score = log_weight(i) + gumbel(draw);
    if (score > winning_score) {
      winning_score = score;
      best = kept.candidates[i].token;
    }
  }
  return best;
}

// Keeps the drafted token, or draws from what q leaves of p. `q` is scratch, indexed by token.
int32_t judge(const Kept& kept, int32_t best, const Proposed* proposed, int n_vocab, float* q) {
  double total = 0, drafted = 0;
  for (int i = 0; i < kept.n; ++i) {
    const double weight = std::exp(kept.log_weight(i));
    total += weight;
    if (kept.candidates[i].token == proposed->token) drafted = weight;
    q[kept.candidates[i].token] = 0;
  }
  // No token has the id n_vocab, so its noise is free for the test.
  if (uniform(kept.settings, n_vocab) * proposed->probability * total < drafted) return proposed->token;
  for (int i = 0; i < kept.settings.n_proposed; ++i) q[proposed[i].token] = proposed[i].probability;
  return gumbel_max(kept, best, [&](int i) {
    return std::log(std::max(0.0, std::exp(kept.log_weight(i)) - total * q[kept.candidates[i].token]));
  });
}

// Top-k, top-p and min-p, in that order and before temperature; then the draw. `spare` may be `logits`.
int32_t draw(const float* logits, int n_vocab, const ChoiceSettings& settings, const Proposed* proposed,
             Candidate* candidates, float* spare) {
  const bool is_greedy = settings.temperature <= 0;
  const int k = is_greedy ? 1 : settings.top_k;
  const bool keeps_all = k <= 0 || k >= n_vocab;
  best_tokens(logits, n_vocab, keeps_all ? 1 : k, candidates);
  const Candidate best = candidates[0];
  if (!std::isfinite(best.logit)) return -1;
  if (is_greedy) return best.token;
  int n = keeps_all ? list_plausible(logits, n_vocab, settings, best.logit, candidates) : k;
  if (settings.top_p < 1) {
    double whole = keeps_all ? 0 : total_mass(candidates, k, best.logit);
    for (int token = 0; keeps_all && token < n_vocab; ++token) whole += mass_of(logits[token], best.logit);
    n = keep_mass(candidates, n, best.logit, whole * settings.top_p);
  }

  const Kept kept{candidates, n, settings, best.logit};
  if (settings.n_proposed > 0) return judge(kept, best.token, proposed, n_vocab, spare);
  return gumbel_max(kept, best.token, [&](int i) { return kept.log_weight(i); });
}

float penalized(float logit, const Adjustment& change) {
  return (logit > 0 ? logit / change.repeat : logit * change.repeat) - change.penalty;
}

void adjust(const Choose& op, const ChoiceSettings& settings, const float* logits, float* adjusted) {
  std::copy_n(logits, op.n_vocab, adjusted);
  const Adjustment *first = op.adjustments + settings.first_adjustment, *end = first + settings.n_adjustments;
  for (const Adjustment* change = first; change < end; ++change) {
    adjusted[change->token] = penalized(logits[change->token] + change->bias, *change);
  }
  if (!settings.mask) return;
  const uint32_t* mask = op.masks + size_t(settings.mask - 1) * ceil_div(op.n_vocab, 32);
  for (int token = 0; token < op.n_vocab; ++token) {
    if (!(mask[token / 32] >> token % 32 & 1)) adjusted[token] = kBanned;
  }
}

// A row's candidates as the target's tokens, with their scores after the token `previous`.
std::vector<Candidate> scored_candidates(const Walk& op, int row, int32_t previous, const KernelSet& kernels,
                                         ThreadPool& pool) {
  const int32_t k = op.n_candidates, one = 1, rank = op.selector.successors.n_columns;
  std::vector<Candidate> scored(op.top + row * k, op.top + (row + 1) * k);
  std::vector<int32_t> tokens;
  for (Candidate& candidate : scored) {
    if (op.vocabulary) candidate.token = op.vocabulary[candidate.token];
    tokens.push_back(candidate.token);
  }
  if (!op.selector.hidden) return scored;
  float *predecessor = pool.shared.take<float>(size_t(1 + k) * rank), *successors = predecessor + rank;
  kernels.embed({&one, &previous, op.selector.predecessors, {}, predecessor, nullptr}, pool);
  kernels.embed({&k, tokens.data(), op.selector.successors, {}, successors, nullptr}, pool);
  const float* hidden = op.selector.hidden + size_t(row) * rank;
  for (int j = 0; j < k; ++j) {
    for (int i = 0; i < rank; ++i) scored[j].logit += predecessor[i] * hidden[i] * successors[j * rank + i];
  }
  return scored;
}

// Adjusts, cuts and draws, and fills `proposed` in the order of `scored`.
Choice draw_among(const std::vector<Candidate>& scored, ChoiceSettings settings, const Adjustment* adjustments,
                  Proposed* proposed) {
  const int k = int(scored.size());
  const auto index_of = [&](int32_t token) {
    return std::find_if(scored.begin(), scored.end(), [&](const Candidate& c) { return c.token == token; }) -
           scored.begin();
  };
  const float peak = std::min_element(scored.begin(), scored.end(), is_better)->logit;
  double mass = 0;
  for (const Candidate& candidate : scored) mass += std::exp(double(candidate.logit) - peak);
  if (!std::isfinite(mass)) return {-1, 0, 0};

  std::vector<Candidate> adjusted = scored;
  for (int i = 0; i < settings.n_adjustments; ++i) {
    const Adjustment& change = adjustments[settings.first_adjustment + i];
    if (const auto j = index_of(change.token); j < k)
      adjusted[j].logit = penalized(scored[j].logit + change.bias, change);
  }
  std::sort(adjusted.begin(), adjusted.end(), is_better);
  const Candidate best = adjusted[0];
  if (!std::isfinite(best.logit)) return {-1, 0, 0};
  if (settings.temperature <= 0) settings.temperature = settings.top_k = 1;
  int n = settings.top_k > 0 ? std::min(k, settings.top_k) : k;
  if (settings.top_p < 1) {
    n = keep_mass(adjusted.data(), n, best.logit, settings.top_p * total_mass(adjusted.data(), n, best.logit));
  }

  const Kept kept{adjusted.data(), n, settings, best.logit};
  double total = 0;
  for (int i = 0; i < n; ++i) total += std::exp(kept.log_weight(i));
  for (int i = 0; i < k; ++i) {
    proposed[index_of(adjusted[i].token)] = {adjusted[i].token,
                                             i < n ? float(std::exp(kept.log_weight(i)) / total) : 0};
  }
  const int32_t token = gumbel_max(kept, best.token, [&](int i) { return kept.log_weight(i); });
  return {token, scored[index_of(token)].logit, float(peak + std::log(mass))};
}

}  // namespace

void choose(const Choose& op, const KernelSet& kernels, ThreadPool& pool) {
  pool.for_each(*op.n_rows, [&](size_t row, Scratch& scratch) {
    const ChoiceSettings& settings = op.settings[row];
    const float* logits = op.logits + row * op.n_vocab;
    Choice& choice =
        op.choices[(op.first_choice ? *op.first_choice : 0) + row] = {-1, 0, kernels.log_sum_exp(logits, op.n_vocab)};
    if (!std::isfinite(choice.log_sum_exp)) return;
    if (settings.n_top > 0) best_tokens(logits, op.n_vocab, settings.n_top, op.top + row * op.max_top);

    auto* candidates =
        reinterpret_cast<Candidate*>(scratch.take<uint8_t>(op.n_vocab * (sizeof(Candidate) + sizeof(float))));
    float* adjusted = reinterpret_cast<float*>(candidates + op.n_vocab);
    const bool is_adjusted = settings.n_adjustments > 0 || settings.mask;
    if (is_adjusted) adjust(op, settings, logits, adjusted);
    choice.token = draw(is_adjusted ? adjusted : logits, op.n_vocab, settings, op.proposed + row * op.max_proposed,
                        candidates, adjusted);
    if (choice.token >= 0) choice.logit = logits[choice.token];
  });
}

void walk(const Walk& op, const KernelSet& kernels, ThreadPool& pool) {
  for (int index = 0; index < *op.n_spans; ++index) {
    const Span& span = op.spans[index];
    const int first_row = span.first_row - index;
    int32_t previous = op.tokens[span.first_row];
    for (int row = first_row; row < first_row + span.n_rows - 1; ++row) {
      ChoiceSettings settings = op.settings[first_row];
      settings.position += row - first_row;
      Choice& choice = op.choices[*op.first_choice + row];
      if (previous < 0) choice.token = -1;
      if (choice.token >= 0) {
        choice = draw_among(scored_candidates(op, row, previous, kernels, pool), settings, op.adjustments,
                            op.proposed + row * op.n_candidates);
      }
      previous = choice.token;
    }
  }
}

}  // namespace gg
