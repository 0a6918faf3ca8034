// SPDX-License-Identifier: Apache-2.0
// What becomes of a parsed position: its part of the digest, and its row of Draws.
// The specifications are vllm/validation/wire/digest.py and vllm/validation/draws.py.
#pragma once

#include <charconv>

#include "position_parser.h"

namespace exact_draw {

// An entry is two lengths, a name and a logprob. One more holds the token and count.
constexpr size_t kMaxEncodedEntry = 4 + 8 + 4 + kMaxDecimalLength;

inline char* put_string(std::string_view text, Slice slice, char* out) {
  const char length[4] = {0, 0, 0, char(slice.size)};
  memcpy(out, length, 4);
  // A fixed size needs no call. The next string overwrites the excess.
  if (slice.size <= 16 && slice.at + 16 <= text.size()) {
    memcpy(out + 4, text.data() + slice.at, 16);
  } else {
    memcpy(out + 4, text.data() + slice.at, slice.size);
  }
  return out + 4 + slice.size;
}

// Needs room for listing.count + 1 entries. Returns the end of what it wrote.
inline char* encode_for_digest(std::string_view text, const Listing& listing,
                               char* out) {
  char count[kMaxDecimalLength] = {};
  const size_t size = std::to_chars(count, std::end(count), listing.count).ptr - count;
  out = put_string(text, listing.token, out);
  out = put_string({count, sizeof count}, {0, size}, out);
  for (int rank = 0; rank < listing.count; ++rank) {
    const int index = listing.index_of_rank(rank);
    out = put_string(text, listing.names[index], out);
    out = put_string(text, listing.logprobs[index], out);
  }
  return out;
}

enum Standing : uint8_t { kLeftToPython, kWeighed, kConfirmed };

struct DrawRows {
  int64_t width;
  int64_t* tokens;
  int32_t* ids;
  double* logprobs;
  int32_t* weights;
  double *numbers, *tail_numbers;
};

inline int32_t id_at(std::string_view text, Slice name) {
  const Digits digits(load_word(text, name.at));
  return digits.count > 0 ? digits.value() : kListedTail;
}

// Exactly, and as the nearest binary64. False if that overflows or underflows.
inline bool convert_logprob(std::string_view text, Slice slice, Operand& exact,
                            double& nearest) {
  if (const ShortDecimal number(text, slice.at); number.holds()) {
    const int64_t coefficient = number.coefficient();
    const int places = number.fraction.count;
    exact = make_operand(number.negative ? -coefficient : coefficient, -places);
    // Both are held exactly, so the quotient is rounded once.
    nearest = double(coefficient) / double(kPowers.exact[places]);
    if (number.negative) nearest = -nearest;
    return true;
  }
  const std::string_view written = text.substr(slice.at, slice.size);
  exact = *parse_logprob(written);
  return std::from_chars(written.data(), written.data() + slice.size, nearest).ec ==
         std::errc();
}

// For listing.count <= out.width. A row that is left to Python may be half written.
inline Standing draw_row(CpuTeam team, std::string_view text, const Listing& listing,
                         const Rule& rule, bool allow_tail,
                         const Generators& generators, int64_t row,
                         const DrawRows& out) {
  const int count = listing.count;
  int32_t* ids = out.ids + row * out.width;
  double* logprobs = out.logprobs + row * out.width;
  int32_t* weights = out.weights + row * out.width;
  Entry entries[kMaxEntries];
  for (int rank = 0; rank < count; ++rank) {
    const int index = listing.index_of_rank(rank);
    ids[rank] = id_at(text, listing.names[index]);
    entries[rank].name = rank;
    if (!convert_logprob(text, listing.logprobs[index], entries[rank].logprob,
                         logprobs[rank])) {
      return kLeftToPython;
    }
  }
  if (!allow_tail && ids[count - 1] == kListedTail) return kLeftToPython;

  DrawScratch scratch;
  const uint64_t number = generators.draw(row, 0);
  const int drawn = draw(team, entries, count, rule, [=] { return number; }, scratch);
  if (drawn == kDeclined) return kLeftToPython;

  const int32_t token = id_at(text, listing.token);
  std::copy_n(scratch.weights, count, weights);
  std::fill(ids + count, ids + out.width, kListedNothing);
  std::fill(logprobs + count, logprobs + out.width, -INFINITY);
  std::fill(weights + count, weights + out.width, kDropped);
  out.tokens[row] = token;
  out.numbers[row] = (double(number % kWeightScale) + 0.5) / kWeightScale;
  out.tail_numbers[row] = double(generators.draw(row, 1) >> 11) * 0x1p-53;
  const bool confirmed = ids[drawn] == kListedTail
                             ? std::find(ids, ids + count, token) == ids + count
                             : ids[drawn] == token;
  return confirmed ? kConfirmed : kWeighed;
}

}  // namespace exact_draw
