// SPDX-License-Identifier: Apache-2.0
// The passes over a whole row of logits.
//
// Tokens rank by logit, then by ascending id. Masses are integers, so a sum does
// not depend on the order of its terms, nor on how many threads add them.
#pragma once

#include "portable.h"

namespace exact_draw {

constexpr int kIdBits = 20;
constexpr int32_t kMaxVocabulary = 1 << kIdBits;
constexpr int kSlotBits = 10;
constexpr int kSlots = 1 << kSlotBits;
constexpr int kHeadSize = 65;  // the most that are listed, and the first that is not
constexpr float kLowestLogit = -0x1.fffffep127f;

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

DRAW_FN float to_float(float x) { return x; }
DRAW_FN float to_float(BFloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }
DRAW_FN float to_float(Float16 x) {
  const int32_t magnitude = x.bits & 0x7fff;
  const uint32_t subnormal = bit_cast<uint32_t>(float(magnitude) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224 : 112) << 23);
  const uint32_t sign = uint32_t(x.bits & 0x8000) << 16;
  return bit_cast<float>(sign | (magnitude < 0x400 ? subnormal : normal));
}

// A row is cut into at most kSlots runs of consecutive ids.
struct Chunks {
  int32_t vocabulary, size, count;

  DRAW_FN explicit Chunks(int32_t vocabulary_size)
      : vocabulary(vocabulary_size),
        size(256 * ((vocabulary + 256 * kSlots - 1) / (256 * kSlots))),
        count((vocabulary + size - 1) / size) {}
  DRAW_FN int32_t begin(int chunk) const { return chunk * size; }
  DRAW_FN int32_t end(int chunk) const {
    return lesser(begin(chunk) + size, vocabulary);
  }
};

// A positive integer with the order of the logit. NaN counts as +inf, -0 as 0.
constexpr uint32_t kInfinityBits = 0x7f800000;
constexpr uint32_t kMaskedLevel = 1, kZeroLevel = kMaskedLevel + kInfinityBits;
constexpr uint32_t kInvalidLevel = kZeroLevel + kInfinityBits;

DRAW_FN uint32_t level_of(float logit) {
  const uint32_t bits = bit_cast<uint32_t>(logit), magnitude = bits & 0x7fffffff;
  const uint32_t level = bits >> 31 ? kZeroLevel - magnitude : kZeroLevel + magnitude;
  return magnitude > kInfinityBits ? kInvalidLevel : level;
}

DRAW_FN uint64_t rank_key(uint32_t level, int32_t id) {
  return uint64_t(level) << 32 | ~uint32_t(id);
}
DRAW_FN uint32_t level_in(uint64_t key) { return uint32_t(key >> 32); }
DRAW_FN int32_t id_in(uint64_t key) { return int32_t(~uint32_t(key)); }

struct Token {
  float logit;
  int32_t id;
};

// A depth is how far a token's tempered probability lies below another's, in
// 2^-24 of a halving. The mass at depth 0 is 2^30; at kMaxDepth it is 0.
constexpr int32_t kMaxDepth = 32 << 24;
constexpr double kUnitMass = 0x1p30;

// Only explicit fused operations, so every device and compiler gives the same
// integer. The polynomial is within 1.2e-7 of 2^-x on [0, 1].
DRAW_FN uint32_t mass_at(int32_t depth) {
  const float x = float(depth & 0xffffff) * 0x1p-24f;
  float y = fmaf(x, -0.00094351085f, 0.0092021767f);
  y = fmaf(x, y, -0.055294041f);
  y = fmaf(x, y, 0.24017890f);
  y = fmaf(x, y, -0.69314355f);
  y = fmaf(x, y, 1.0f);
  const float scale = bit_cast<float>((127 + 30 - (depth >> 24)) << 23);
  return uint32_t(int32_t(fmaf(y, scale, 0.5f)));
}

// The tokens that rank from `first` to `last`, with depths below `first`.
struct Span {
  Token first, last;
  float depth_per_logit;

  DRAW_FN Span(Token first_token, Token last_token, double temperature)
      : first(first_token),
        last(last_token),
        depth_per_logit(float(0x1.71547652b82fep24 / temperature)) {}

  // kMaxDepth for a token outside the span.
  DRAW_FN int32_t depth(float logit, int32_t id) const {
    const bool begun =
        (logit < first.logit) | ((logit == first.logit) & (id >= first.id));
    const bool ended = (logit < last.logit) | ((logit == last.logit) & (id > last.id));
    const float depth =
        lesser((first.logit - logit) * depth_per_logit, float(kMaxDepth));
    return int32_t(begun & !ended ? depth : float(kMaxDepth));
  }
};

struct RowScratch {
  uint64_t slots[kSlots];  // one for each chunk, or each bucket of a histogram
  uint64_t found[kSlots];
  uint64_t sorted[kSlots];
  uint64_t head[kHeadSize];
  uint32_t num_found;
};

// A place in a walk, and the weight that was passed on the way.
struct Crossing {
  int32_t index;
  uint64_t passed;
};

// The first index at which the running sum reaches `need`; `count` if none does.
template <class Weight>
DRAW_FN Crossing cross(int count, uint64_t need, Weight weight) {
  Crossing at{0, 0};
  for (; at.index < count; ++at.index) {
    const uint64_t next = at.passed + weight(at.index);
    if (next >= need) break;
    at.passed = next;
  }
  return at;
}

template <class Team, class Logit>
class Row {
 public:
  DRAW_FN Row(Team team, const Logit* logits, int32_t vocabulary, RowScratch& scratch)
      : team_(team), logits_(logits), chunks_(vocabulary), s_(scratch) {}

  DRAW_FN Token token(int32_t id) const { return {to_float(logits_[id]), id}; }
  DRAW_FN Token head(int rank) const { return token(id_in(s_.head[rank])); }

  // Finds the kHeadSize best tokens that are not masked, and returns how many
  // there are: 0 if the row holds a NaN or +inf.
  DRAW_FN int find_head() const {
    const Logit* logits = logits_;
    const auto level = [=](int32_t id) { return level_of(to_float(logits[id])); };
    // Each chunk holds a token that ranks no lower than the chunk's key. So the
    // head lies in the best kHeadSize chunks, at or above the last one's key.
    team_.reduce(
        chunks_, level, [](uint32_t a, uint32_t b) { return greater(a, b); },
        [&](int chunk, uint32_t best) {
          s_.slots[chunk] = rank_key(best, chunks_.end(chunk) - 1);
        });
    const int num_chunks = lesser(chunks_.count, kHeadSize);
    team_.top(s_.slots, chunks_.count, num_chunks, s_.sorted);
    if (level_in(s_.sorted[0]) == kInvalidLevel) return 0;
    uint64_t floor = rank_key(kMaskedLevel + 1, kMaxVocabulary);
    if (num_chunks == kHeadSize) floor = greater(floor, s_.sorted[kHeadSize - 1]);

    while (true) {
      const uint32_t lowest = level_in(floor);
      clear_found();
      team_.visit(
          chunks_, num_chunks,
          [&](int i) { return id_in(s_.sorted[i]) / chunks_.size; },
          [=](int32_t id) { return level(id) >= lowest ? level(id) : 0; },
          [&](int32_t id, uint32_t value) {
            if (rank_key(value, id) >= floor) append_found(rank_key(value, id));
          });
      const int count = int(s_.num_found);
      team_.top(s_.found, lesser(count, kSlots), lesser(count, kHeadSize), s_.head);
      if (count <= kSlots) return lesser(count, kHeadSize);
      // Whichever tokens fitted, they give a higher floor that is still safe.
      floor = s_.head[kHeadSize - 1];
    }
  }

  // Leaves each chunk's share in `slots`.
  DRAW_FN uint64_t mass(Span span) const {
    const Logit* logits = logits_;
    team_.reduce(
        chunks_,
        [=](int32_t id) {
          return uint64_t(mass_at(span.depth(to_float(logits[id]), id)));
        },
        [](uint64_t a, uint64_t b) { return a + b; },
        [&](int chunk, uint64_t sum) { s_.slots[chunk] = sum; });
    return team_.once([&] {
      uint64_t sum = 0;
      for (int chunk = 0; chunk < chunks_.count; ++chunk) sum += s_.slots[chunk];
      return sum;
    });
  }

  // Ends the span at the token where the running sum of weight(depth), by rank,
  // reaches `need`, and returns that sum. Tokens at kMaxDepth are not counted:
  // they have no mass, so it makes no difference whether they stay.
  template <class Weight>
  DRAW_FN uint64_t shorten(Span& span, uint64_t need, Weight weight) const {
    // A key is a depth and then an id. Each round narrows the range of keys to
    // one bucket of a histogram, until its tokens are few enough to sort.
    uint64_t low = 0, passed = 0;
    for (int shift = 29 + kIdBits - kSlotBits;; shift -= kSlotBits) {
      team_.for_each(kSlots, [&](int i) { s_.slots[i] = 0; });
      visit_keys(span, low, uint64_t(kSlots) << shift, [&](uint64_t key) {
        team_.fetch_add(&s_.slots[(key - low) >> shift],
                        weight(int32_t(key >> kIdBits)));
      });
      const Crossing bucket = team_.once([&] {
        return cross(kSlots, need - passed, [&](int i) { return s_.slots[i]; });
      });
      passed += bucket.passed;
      if (bucket.index == kSlots) return passed;
      low += uint64_t(bucket.index) << shift;

      clear_found();
      visit_keys(span, low, uint64_t(1) << shift,
                 [&](uint64_t key) { append_found(~key); });
      // The fourth round's bucket has 512 keys, so the loop ends there at the latest.
      if (s_.num_found <= kSlots) break;
    }
    const int count = int(s_.num_found);
    team_.top(s_.found, count, count, s_.sorted);
    team_.for_each(
        count, [&](int i) { s_.slots[i] = weight(int32_t(~s_.sorted[i] >> kIdBits)); });
    const Crossing last = team_.once([&] {
      return cross(count, need - passed, [&](int i) { return s_.slots[i]; });
    });
    span.last = token(int32_t(~s_.sorted[last.index] % kMaxVocabulary));
    return passed + last.passed + s_.slots[last.index];
  }

  // Inverse CDF in ascending id at unit / 2^53. The first token of a span has
  // mass, and `need` is between 1 and the total, so both walks stop, on a token
  // with mass: one inside the span.
  DRAW_FN int32_t pick(Span span, uint64_t unit) const {
    const uint64_t need = uint64_t(uint128(unit) * mass(span) >> 53) + 1;
    const Crossing chunk = team_.once(
        [&] { return cross(chunks_.count, need, [&](int i) { return s_.slots[i]; }); });
    const int32_t begin = chunks_.begin(chunk.index);
    const int count = chunks_.end(chunk.index) - begin;
    team_.for_each(count, [&](int i) {
      s_.slots[i] = mass_at(span.depth(token(begin + i).logit, begin + i));
    });
    return begin + team_.once([&] {
      return cross(count, need - chunk.passed, [&](int i) { return s_.slots[i]; })
          .index;
    });
  }

 private:
  DRAW_FN void clear_found() const {
    team_.for_each(1, [&](int) { s_.num_found = 0; });
  }

  DRAW_FN void append_found(uint64_t key) const {
    const uint32_t at = team_.fetch_add(&s_.num_found, uint32_t(1));
    if (at < kSlots) s_.found[at] = key;
  }

  // f(key) for the span's keys in [low, low + width).
  template <class F>
  DRAW_FN void visit_keys(Span span, uint64_t low, uint64_t width, F f) const {
    const Logit* logits = logits_;
    const auto shallowest = int32_t(low >> kIdBits);
    const auto deepest = int32_t((low + width - 1) >> kIdBits);
    team_.visit(
        chunks_, chunks_.count, [](int chunk) { return chunk; },
        [=](int32_t id) {
          const int32_t depth = span.depth(to_float(logits[id]), id);
          return uint32_t((depth >= shallowest) & (depth <= deepest) ? depth + 1 : 0);
        },
        [&](int32_t id, uint32_t depth_plus_one) {
          const uint64_t key = uint64_t(depth_plus_one - 1) << kIdBits | uint32_t(id);
          if (key - low < width) f(key);
        });
  }

  Team team_;
  const Logit* logits_;
  Chunks chunks_;
  RowScratch& s_;
};

}  // namespace exact_draw
