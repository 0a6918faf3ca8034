// SPDX-License-Identifier: Apache-2.0
// The contract's decimals and token ids, from untrusted text. Host only.
#pragma once

#include <optional>
#include <string_view>

#include "exact_draw.h"

namespace exact_draw {

constexpr size_t kMaxDecimalLength = 32;

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

// -?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?
inline std::optional<Operand> parse_decimal(std::string_view text) {
  if (text.size() > kMaxDecimalLength) return {};
  size_t at = 0;
  const auto accept = [&](char c) { return at < text.size() && text[at] == c && ++at; };

  Operand result{0, 0, 0, accept('-')};
  int significant = 0;
  const auto read_digits = [&] {
    const size_t begin = at;
    for (; at < text.size() && is_digit(text[at]); ++at) {
      if (significant < 16) {
        result.high = result.high * 10 + (text[at] - '0');
      } else {
        result.low = result.low * 10 + (text[at] - '0');
      }
      significant += result.high != 0;
    }
    return int(at - begin);
  };
  if (!accept('0') && read_digits() == 0) return {};
  int places = 0;
  if (accept('.') && (places = read_digits()) == 0) return {};

  int exponent = 0;
  if (accept('e') || accept('E')) {
    const bool negative = !accept('+') && accept('-');
    const size_t begin = at;
    for (; at < text.size() && at < begin + 3 && is_digit(text[at]); ++at) {
      exponent = exponent * 10 + (text[at] - '0');
    }
    if (at == begin) return {};
    if (negative) exponent = -exponent;
  }
  if (at != text.size()) return {};

  if (significant == 0) return make_operand(0, 0);
  if (significant <= 16) {
    result.high *= kPowers.exact[16 - significant];
  } else {
    result.low *= kPowers.exact[32 - significant];
  }
  result.exponent = exponent - places + significant - 1;
  return result;
}

inline std::optional<Operand> parse_logprob(std::string_view text) {
  if (text == "-inf") return make_operand(-1, kInfiniteExponent);
  return parse_decimal(text);
}

// 0|[1-9][0-9]{0,9}, or "tail" where it is allowed.
inline std::optional<uint64_t> parse_name(std::string_view text, bool allow_tail) {
  if (allow_tail && text == "tail") return kTailName;
  if (text.empty() || text.size() > 10 || (text[0] == '0' && text.size() > 1))
    return {};
  int64_t id = 0;
  for (const char c : text) {
    if (!is_digit(c)) return {};
    id = id * 10 + (c - '0');
  }
  return name_of(id, int(text.size()));
}

}  // namespace exact_draw
