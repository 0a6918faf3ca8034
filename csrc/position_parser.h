// SPDX-License-Identifier: Apache-2.0
// One position of an artifact, from untrusted JSON. Host only.
//
// It accepts only what honest executors and gateways write: `token` and `logprobs`
// in either order, ids of up to seven digits, well-formed logprobs, no escape and no
// repeated name. Python's `json` reads everything else.
#pragma once

#include "cpu_team.h"
#include "decimal_parser.h"

namespace exact_draw {

constexpr int32_t kListedTail = -2, kListedNothing = -1;  // TAIL_ID and UNUSED_ID

// The eight bytes at `at`, the first one lowest. Zeros lie beyond the end.
inline uint64_t load_word(std::string_view text, size_t at) {
  uint64_t word = 0;
  if (__builtin_expect(at + 8 <= text.size(), 1)) {
    memcpy(&word, text.data() + at, 8);
  } else if (at < text.size()) {
    memcpy(&word, text.data() + at, text.size() - at);
  }
  return __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? __builtin_bswap64(word) : word;
}

// The digits at the start of a word: seven at most.
struct Digits {
  static constexpr uint64_t kOnes = 0x0101010101010101;
  uint64_t word;
  int count;

  explicit Digits(uint64_t word) : word(word) {
    const uint64_t values = word ^ '0' * kOnes;
    const uint64_t above_nine = ((values + 0x76 * kOnes) | values) & 0x80 * kOnes;
    count = __builtin_ctzll(above_nine | uint64_t(1) << 63) / 8;
  }

  char next() const { return char(word >> 8 * count); }

  bool is_integer() const { return (count == 1) | ((count > 1) & (char(word) != '0')); }

  // For count > 0. Adds neighbours in pairs, then fours, then eights.
  int32_t value() const {
    uint64_t n = word << (64 - 8 * count) & 0x0f * kOnes;
    n = (n * 10 + (n >> 8)) & 0x00ff00ff00ff00ff;
    n = (n * 100 + (n >> 16)) & 0x0000ffff0000ffff;
    return int32_t(uint32_t(n * 10'000 + (n >> 32)));
  }
};

// A logprob that is written -?w.f, with at most seven digits on each side.
struct ShortDecimal {
  bool negative;
  Digits whole, fraction;

  ShortDecimal(std::string_view text, size_t at)
      : negative(at < text.size() && text[at] == '-'),
        whole(load_word(text, at + negative)),
        fraction(load_word(text, at + negative + whole.count + 1)) {}

  // Whether it is that, up to a closing quote.
  bool holds() const {
    return whole.is_integer() & (whole.next() == '.') & (fraction.count > 0) &
           (fraction.next() == '"');
  }

  size_t size() const { return negative + whole.count + 1 + fraction.count; }

  int64_t coefficient() const {
    return whole.value() * kPowers.exact[fraction.count] + fraction.value();
  }
};

struct Slice {
  size_t at, size;
};

struct Listing {
  Slice token;
  int count;
  Slice names[kMaxEntries], logprobs[kMaxEntries];  // in the order of the text
  uint64_t by_name[kMaxEntries];

  int index_of_rank(int rank) const { return index_in(by_name[rank]); }
};

class PositionParser {
 public:
  PositionParser(std::string_view text, size_t at) : text_(text), at_(at) {}

  size_t at() const { return at_; }

  // Skips white space, and `c` if that is next.
  bool accept(char c) {
    for (; at_ < text_.size(); ++at_) {
      const char next = text_[at_];
      if (next == c) return ++at_;
      if (next != ' ' && next != '\n' && next != '\t' && next != '\r') break;
    }
    return false;
  }

  __attribute__((flatten)) bool read(CpuTeam team, Listing& out) {
    PositionParser local = *this;  // It stays in registers, whatever `out` aliases.
    uint64_t keys[kMaxEntries];
    if (!local.read_object(out, keys)) return false;
    *this = local;
    team.top(keys, out.count, out.count, out.by_name);
    bool repeats = false;
    for (int i = 1; i < out.count; ++i)
      repeats |= out.by_name[i] >> 8 == out.by_name[i - 1] >> 8;
    return !repeats;
  }

 private:
  bool read_object(Listing& out, uint64_t* keys) {
    if (!accept('{')) return false;
    const bool token_first = accept_name("token\"");
    if (token_first && !(read_id(out.token) && accept(','))) return false;
    if (!accept_name("logprobs\"") || !read_entries(out, keys)) return false;
    if (!token_first && !(accept(',') && accept_name("token\"") && read_id(out.token)))
      return false;
    return accept('}');
  }

  bool accept_name(std::string_view closed_name) {
    PositionParser ahead = *this;
    if (!ahead.accept('"')) return false;
    if (text_.substr(ahead.at_, closed_name.size()) != closed_name) return false;
    ahead.at_ += closed_name.size();
    if (!ahead.accept(':')) return false;
    *this = ahead;
    return true;
  }

  bool read_entries(Listing& out, uint64_t* keys) {
    if (!accept('{')) return false;
    int count = 0;
    do {
      Slice name, logprob;
      if (count == kMaxEntries || !read_id(name, true) || !accept(':') ||
          !read_logprob(logprob)) {
        return false;
      }
      // The name's bytes, the first one highest, inverted since `top` descends.
      const uint64_t bytes = load_word(text_, name.at) & ~(~0ull << 8 * name.size);
      keys[count] = with_index(~__builtin_bswap64(bytes) >> 8, count);
      out.names[count] = name, out.logprobs[count++] = logprob;
    } while (accept(','));
    out.count = count;
    return accept('}');
  }

  bool read_id(Slice& out, bool allow_tail = false) {
    if (!accept('"')) return false;
    const Digits digits(load_word(text_, at_));
    if (digits.is_integer() & (digits.next() == '"')) return take(digits.count, out);
    return allow_tail && text_.substr(at_, 5) == "tail\"" && take(4, out);
  }

  bool read_logprob(Slice& out) {
    if (!accept('"')) return false;
    if (const ShortDecimal number(text_, at_); number.holds())
      return take(number.size(), out);
    const size_t size = text_.substr(at_, kMaxDecimalLength + 1).find('"');
    return size != text_.npos && parse_logprob(text_.substr(at_, size)) &&
           take(size, out);
  }

  // The rest of a string, and its closing quote.
  bool take(size_t size, Slice& out) {
    out = {at_, size};
    at_ += size + 1;
    return true;
  }

  std::string_view text_;
  size_t at_;  // never beyond the end
};

}  // namespace exact_draw
