// SPDX-License-Identifier: Apache-2.0
// The contract's draw, for the CPU and for CUDA. The specification is
// vllm/v1/sample/deterministic_utils.py.
//
// A Team does the work: one CPU thread (cpu_team.h) or one CUDA block
// (cuda_team.h). Every member runs the same code on the same values, and only
// the team's methods write to memory that members share. Each method begins and
// ends with a barrier, so the code between them cannot race.
//
//   for_each(n, f)              f(0) ... f(n - 1), in any order
//   once(f)                     one member runs f(); all get its result
//   top(keys, n, k, out)        the k greatest of n distinct keys, descending
//   reduce(chunks, map, op, f)  f(chunk, map(token) folded by op from 0)
//   visit(chunks, n, which, map, f)
//                               f(token, map(token)) over the chunks which(0) ...
//                               which(n - 1), except where map gives 0
//   fetch_add(target, value)    atomic; for use inside the methods above
#pragma once

#include "counter_rng.h"
#include "decimal10.h"
#include "decimal_exp.h"

namespace exact_draw {

constexpr int kMaxEntries = 256;
constexpr int32_t kWeightScale = 65536;
constexpr int32_t kDropped = -1;   // the weight of a token that a filter removed
constexpr int32_t kDeclined = -1;  // no token: `decimal` must decide, or say why not

// A logprob of -inf is held as -1e100000. A well-formed decimal is under 1e1030.
constexpr int32_t kInfiniteExponent = 100'000;

struct Entry {
  uint64_t name;  // orders as the token's id does as a string
  Operand logprob;
};

constexpr uint64_t kTailName = uint64_t(kE10) << 4;

// The digits, left-aligned; a shorter id comes before its extensions.
DRAW_FN uint64_t name_of(int64_t id, int length) {
  return uint64_t(id * kPowers.exact[10 - length]) << 4 | length;
}

struct Rule {
  Operand temperature, top_p, min_p;
  int32_t top_k;  // 0 for none
  bool has_top_p, has_min_p;
};

// After `by_name` is filled, the arrays of values are in that order.
struct DrawScratch {
  uint64_t keys[kMaxEntries];
  uint64_t by_name[kMaxEntries];
  uint64_t by_probability[kMaxEntries];
  Decimal values[kMaxEntries];
  int32_t weights[kMaxEntries];
};

// A sort key whose low byte says where it came from. Lower indices win ties.
DRAW_FN uint64_t with_index(uint64_t key, int index) {
  return key << 8 | (255 - index);
}
DRAW_FN int index_in(uint64_t key) { return 255 - int(key & 255); }

// Step 1. Returns false if the position is declined.
template <class Team>
DRAW_FN bool compute_probabilities(Team team, const Entry* entries, int count,
                                   const Operand& temperature, DrawScratch& s) {
  team.for_each(count, [&](int i) {
    s.values[i] = divide(entries[index_in(s.by_name[i])].logprob, temperature);
  });
  const Decimal highest = team.once([&] {
    int best = 0;
    int64_t best_key = INT64_MIN;
    for (int i = 0; i < count; ++i) {
      const int64_t key = order_key(s.values[i]);
      best = key > best_key ? i : best;
      best_key = greater(key, best_key);
    }
    return s.values[best];
  });
  if (highest.exponent > kInfiniteExponent / 2) return false;

  team.for_each(count, [&](int i) { s.values[i] = subtract(s.values[i], highest); });
  team.for_each(count, [&](int i) { s.values[i] = exp_nonpositive(s.values[i]); });
  const Decimal total = team.once([&] {
    Decimal sum = zero();
    for (int i = 0; i < count; ++i) {
      if (s.values[i].digits == kDeclinedDigits) return zero();
      sum = add(sum, s.values[i]);
    }
    return sum;
  });
  if (total.digits == 0) return false;

  team.for_each(count, [&](int i) {
    s.values[i] = divide(widen(s.values[i]), widen(total));
    s.keys[i] = with_index(order_key(s.values[i]), i);
  });
  return true;
}

// Steps 2 to 4. Each keeps a prefix by probability; returns the last kept key.
template <class Team>
DRAW_FN uint64_t apply_filters(Team team, int count, const Rule& rule, DrawScratch& s) {
  const int most = rule.top_k > 0 ? lesser(rule.top_k, count) : count;
  if (most == count && !rule.has_top_p && !rule.has_min_p) return 0;
  team.top(s.keys, count, most, s.by_probability);
  return team.once([&] {
    const auto probability = [&](int rank) {
      return s.values[index_in(s.by_probability[rank])];
    };
    int kept = most;
    if (rule.has_top_p) {
      const int64_t target = threshold_key(rule.top_p);
      Decimal mass = probability(0);
      for (kept = 1; kept < most && order_key(mass) < target; ++kept) {
        mass = add(mass, probability(kept));
      }
    }
    if (rule.has_min_p) {
      const int64_t floor = order_key(multiply(probability(0), rule.min_p));
      while (kept > 1 && order_key(probability(kept - 1)) < floor) --kept;
    }
    return s.by_probability[kept - 1];
  });
}

// Returns the index of the drawn entry, or kDeclined, and leaves the weights in
// `s`. There are 1 to kMaxEntries entries, with distinct names. `random` gives
// draw 0 of the position's generator.
template <class Team, class Random>
DRAW_FN int draw(Team team, const Entry* entries, int count, const Rule& rule,
                 Random random, DrawScratch& s) {
  team.for_each(count,
                [&](int i) { s.keys[i] = with_index(kTailName - entries[i].name, i); });
  team.top(s.keys, count, count, s.by_name);
  if (!compute_probabilities(team, entries, count, rule.temperature, s))
    return kDeclined;
  const uint64_t last_kept = apply_filters(team, count, rule, s);

  const Decimal kept_mass = team.once([&] {
    Decimal sum = zero();
    for (int i = 0; i < count; ++i) {
      if (s.keys[i] >= last_kept) sum = add(sum, s.values[i]);
    }
    return sum;
  });
  team.for_each(count, [&](int i) {
    s.weights[i] = s.keys[i] < last_kept
                       ? kDropped
                       : scale_to_integer(divide(widen(s.values[i]), widen(kept_mass)),
                                          kWeightScale);
  });

  return team.once([&] {
    int32_t sum = 0, heaviest = 0;  // the weight, then the index in the low byte
    for (int i = 0; i < count; ++i) {
      sum += greater(s.weights[i], 0);
      heaviest = greater(heaviest, s.weights[i] * 256 + i);
    }
    s.weights[heaviest % 256] += kWeightScale - sum;
    // The total divides 2^64, so uint64_below never discards a draw.
    int32_t remaining = int32_t(random() % kWeightScale);
    int i = 0;
    while ((remaining -= greater(s.weights[i], 0)) >= 0) ++i;
    return index_in(s.by_name[i]);
  });
}

struct Position {
  Rule rule;
  int64_t first_entry;
  int32_t count;  // 0 if the position could not be parsed
};

// Parsed positions of one answer, and where their results go.
struct Batch {
  const Position* positions;
  const Entry* entries;
  const char* base_seed;
  int64_t base_seed_size;
  int64_t first_position;
  int32_t* drawn;    // for each position
  int32_t* weights;  // for each entry
};

template <class Team>
DRAW_FN void draw_position(Team team, const Batch& batch, const Generators& generators,
                           int64_t index, DrawScratch& s) {
  const Position& position = batch.positions[index];
  const auto random = [&] { return generators.draw(batch.first_position + index, 0); };
  const int drawn = position.count == 0
                        ? kDeclined
                        : draw(team, batch.entries + position.first_entry,
                               position.count, position.rule, random, s);
  team.for_each(1, [&](int) { batch.drawn[index] = drawn; });
  team.for_each(position.count, [&](int i) {
    batch.weights[position.first_entry + index_in(s.by_name[i])] =
        drawn == kDeclined ? kDropped : s.weights[i];
  });
}

}  // namespace exact_draw
