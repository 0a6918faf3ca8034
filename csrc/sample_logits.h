// SPDX-License-Identifier: Apache-2.0
// From a row of logits to its listing and its token. The reference is
// tests/support/draw_reference.py.
//
// Floating point chooses what is listed. The token then follows exactly from the
// listed integers, which are what the validator replays.
#pragma once

#include "exact_draw.h"
#include "vocabulary_passes.h"

namespace exact_draw {

constexpr int kMaxListed = kHeadSize - 1;
constexpr int kNumGreedyListed = 5;
constexpr double kListedMass = 0.99;
constexpr double kMinLogprob = -9999;
constexpr int kListingWidth = kMaxListed + 1;
constexpr int64_t kTailId = -2, kUnusedId = -1;

// Written by pack_draw_params in vllm/v1/sample/ops/draw_layout.py.
struct Params {
  struct Number {
    double value;
    int64_t coefficient, exponent;
    DRAW_FN Operand exact() const {
      return make_operand(coefficient, int32_t(exponent));
    }
  };
  char base_seed[64];
  int64_t top_k;
  Number temperature, top_p, min_p;
};
static_assert(sizeof(Params) == 18 * 8);

struct ListedEntry {
  int64_t id, millionths;
};

enum LogitType : int64_t { kFloat32, kBFloat16, kFloat16 };

// Mirrored by `Step` in vllm/v1/sample/ops/draw_kernels.py.
struct Step {
  const void* logits;
  int64_t logit_type, num_logit_rows, vocabulary, row_stride;
  int64_t num_rows;
  const int64_t* rows;
  const Params* params;
  const int64_t* positions;
  int64_t* tokens;
  ListedEntry* listing;
};

struct SampleScratch {
  RowScratch row;
  DrawScratch draw;
  double masses[kHeadSize];
  Entry entries[kListingWidth];
};

// What the filters keep: a prefix of the head, and perhaps a span after it.
struct Support {
  int num_listed, num_kept_in_head;
  Token last;
  uint64_t rest_mass;  // of the span from head(kMaxListed) to `last`; 0 if it is cut

  DRAW_FN bool has_tail() const {
    return num_kept_in_head > num_listed || rest_mass > 0;
  }
};

template <class Team, class Logit>
class RowSampler {
 public:
  DRAW_FN RowSampler(Team team, const Logit* logits, int32_t vocabulary,
                     const Params& params, SampleScratch& scratch)
      : team_(team),
        row_(team, logits, vocabulary, scratch.row),
        vocabulary_(vocabulary),
        params_(params),
        s_(scratch),
        head_size_(row_.find_head()) {}

  DRAW_FN int64_t sample(int64_t position, ListedEntry* listing) const {
    if (head_size_ == 0) return 0;
    const double temperature = params_.temperature.value;
    const bool greedy = temperature == 0;
    const bool fits_list = params_.top_k > 0 && params_.top_k <= kMaxListed;
    const uint64_t unfiltered_rest =
        head_size_ == kHeadSize ? row_.mass(rest({kLowestLogit, kMaxVocabulary}, 1))
                                : 0;
    const double log_total =
        log(weigh(0, lesser(head_size_, kMaxListed), unfiltered_rest, 1));
    const Support support = greedy      ? list_best(kNumGreedyListed, kLowestLogit)
                            : fits_list ? list_best(int(params_.top_k), min_p_floor())
                                        : list_with_tail(unfiltered_rest);

    const int listed = support.num_listed, count = listed + support.has_tail();
    double tail_bonus = 0;  // over the logprob of the tail's first token
    if (support.has_tail()) {
      tail_bonus = temperature * log(weigh(listed, support.num_kept_in_head,
                                           support.rest_mass, temperature));
    }
    team_.for_each(count, [&](int i) {
      const Token token = row_.head(i);
      const double gap = double(token.logit) - double(row_.head(0).logit);
      const double logprob = gap - log_total + (i == listed ? tail_bonus : 0);
      const auto millionths = int64_t(floor(greater(logprob, kMinLogprob) * 1e6 + 0.5));
      listing[i] = {i == listed ? kTailId : token.id, millionths};
      s_.entries[i] = {
          i == listed ? kTailName : name_of(token.id, count_digits(token.id)),
          make_operand(millionths, -6)};
    });
    if (greedy) return row_.head(0).id;

    Rule rule{params_.temperature.exact(),
              params_.top_p.exact(),
              params_.min_p.exact(),
              0,
              fits_list && params_.top_p.value < 1,
              fits_list && params_.min_p.value > 0};
    const auto random = [&](uint64_t counter) {
      return Generators(params_.base_seed, sizeof params_.base_seed)
          .draw(position, counter);
    };
    // Never declined: the entries are finite, and 10^4 / 0.01 is short of underflow.
    const int drawn =
        draw(team_, s_.entries, count, rule, [&] { return random(0); }, s_.draw);
    if (drawn == kDeclined) return 0;
    if (drawn < listed) return row_.head(drawn).id;
    const uint64_t unit = team_.once([&] { return random(1) >> 11; });
    return row_.pick(Span(row_.head(listed), support.last, temperature), unit);
  }

 private:
  DRAW_FN Span rest(Token last, double temperature) const {
    return Span(row_.head(kMaxListed), last, temperature);
  }

  // The mass of head tokens [begin, end) and of the rest, in units of token
  // `begin`. Leaves each head token's mass in `masses`.
  DRAW_FN double weigh(int begin, int end, uint64_t rest_mass,
                       double temperature) const {
    const double unit = row_.head(begin).logit;
    team_.for_each(head_size_ - begin, [&](int i) {
      s_.masses[begin + i] = exp((row_.head(begin + i).logit - unit) / temperature);
    });
    return team_.once([&] {
      double sum =
          rest_mass ? double(rest_mass) / kUnitMass * s_.masses[kMaxListed] : 0;
      for (int i = begin; i < end; ++i) sum += s_.masses[i];
      return sum;
    });
  }

  // The lowest logit that min_p keeps.
  DRAW_FN float min_p_floor() const {
    if (params_.min_p.coefficient == 0) return kLowestLogit;
    const double gap = params_.temperature.value * log(params_.min_p.value);
    const double exact = greater(row_.head(0).logit + gap, double(kLowestLogit));
    const float nearest = float(exact);
    return nearest < exact ? nextafterf(nearest, -kLowestLogit) : nearest;
  }

  DRAW_FN int count_at_or_above(float floor, int most) const {
    return team_.once([&] {
      int count = lesser(most, head_size_);
      while (count > 1 && level_in(s_.row.head[count - 1]) < level_of(floor)) --count;
      return count;
    });
  }

  // The fewest head tokens whose `masses` reach `target`; most + 1 if none do.
  DRAW_FN int count_to_reach(double target, int most) const {
    return team_.once([&] {
      int count = 1;
      for (double sum = 0; count <= most; ++count) {
        if ((sum += s_.masses[count - 1]) >= target) break;
      }
      return count;
    });
  }

  // Contract 1.0.0 leaves top_p to the draw.
  DRAW_FN Support list_best(int most, float floor) const {
    const int count = count_at_or_above(floor, most);
    return {count, count, row_.head(count - 1), 0};
  }

  // Contract 1.1.0: min_p, top_k and top_p, in stock vLLM's order.
  DRAW_FN Support list_with_tail(uint64_t unfiltered_rest) const {
    const double temperature = params_.temperature.value, top_p = params_.top_p.value;
    const float floor = min_p_floor();
    int kept = count_at_or_above(floor, kHeadSize);
    Token last{floor, kMaxVocabulary};
    uint64_t rest_mass = 0;
    if (kept == kHeadSize) {
      kept = kMaxListed;
      Span span = rest(last, temperature);
      const bool has_top_k = params_.top_k > 0 && params_.top_k < vocabulary_;
      if (has_top_k) {
        row_.shorten(span, params_.top_k - kMaxListed,
                     [](int32_t) { return uint64_t(1); });
      }
      const bool unfiltered = temperature == 1 && floor == kLowestLogit && !has_top_k;
      rest_mass = unfiltered ? unfiltered_rest : row_.mass(span);
      last = span.last;
    }
    double total = weigh(0, kept, rest_mass, temperature);

    if (top_p < 1) {
      const double target = top_p * total;
      const int count = count_to_reach(target, kept);
      if (count <= kept) {
        kept = count, rest_mass = 0;
      } else if (rest_mass > 0 && s_.masses[kMaxListed] > 0) {
        const double missing = target - weigh(0, kept, 0, temperature);
        const double need = ceil(missing / s_.masses[kMaxListed] * kUnitMass);
        Span span = rest(last, temperature);
        rest_mass =
            row_.shorten(span, uint64_t(greater(lesser(need, double(rest_mass)), 1.0)),
                         [](int32_t depth) { return uint64_t(mass_at(depth)); });
        last = span.last;
      }
      total = weigh(0, kept, rest_mass, temperature);
    }
    if (rest_mass == 0) last = row_.head(kept - 1);
    return {lesser(count_to_reach(kListedMass * total, kept), kept), kept, last,
            rest_mass};
  }

  Team team_;
  Row<Team, Logit> row_;
  int32_t vocabulary_;
  const Params& params_;
  SampleScratch& s_;
  int head_size_;
};

// Where row `index` of the step reads its logits; null if `rows` is out of range,
// which a device cannot report without a sync.
template <class Logit>
DRAW_FN const Logit* logits_of(const Step& step, int64_t index) {
  const int64_t row = step.rows[index];
  if (row < 0 || row >= step.num_logit_rows) return nullptr;
  return static_cast<const Logit*>(step.logits) + row * step.row_stride;
}

template <class Team, class Logit>
DRAW_FN void sample_row(Team team, const Step& step, int64_t index, const Logit* logits,
                        SampleScratch& scratch) {
  ListedEntry* listing = step.listing + index * kListingWidth;
  team.for_each(kListingWidth, [&](int i) { listing[i] = {kUnusedId, 0}; });
  int64_t token = 0;
  if (logits != nullptr) {
    const RowSampler<Team, Logit> sampler(team, logits, int32_t(step.vocabulary),
                                          step.params[index], scratch);
    token = sampler.sample(step.positions[index], listing);
  }
  team.for_each(1, [&](int) { step.tokens[index] = token; });
}

}  // namespace exact_draw
