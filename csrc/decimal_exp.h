// SPDX-License-Identifier: Apache-2.0
// exp(x) for x <= 0, correctly rounded to 10 digits, in integers only.
//
// Write -x * log10(e) = k + f, with k whole and f in [0, 1). The digits of the
// result are then 10^10 * 10^-f, rounded to an integer. In units of that
// integer's last digit:
//
//  1. `quick_digits` is within 2^-26 of the truth. Its rounding is accepted
//     only when it is more than 2^-24 from a half, where it must be right.
//  2. Otherwise `precise_digits` decides. It is within 2^-58.
//  3. That is always enough. Only 1.5e11 arguments give neither 0 nor 1, and
//     tools/conformance/hard_exp_search.cpp visits them all: none comes within 2^-37 of a
//     half. The closest are in tests/v1/sample/hard_exp_arguments.txt.
#pragma once

#include "decimal10.h"

namespace exact_draw {

// Fixed point: a uint128 below is a fraction of 2^128, a uint64_t one of 2^64.
constexpr uint128 kLog10E = uint128(0x6f2dec549b9438ca) << 64 | 0x9aadd557d699ee19;
constexpr uint128 kQuarterLn10 = uint128(0x935d8dddaaa8ac16) << 64 | 0xea56d62b82d30a28;

// Above -1e-11 the result rounds to 1. At -1e7 it has long underflowed to 0.
constexpr int kMinExpExponent = -11;
constexpr int kMaxExpExponent = 6;

// Python's `decimal` loses digits gradually around 1e-1000000. We decline that
// band, which our executor cannot reach, and the caller asks `decimal` itself.
constexpr int32_t kUnderflowBegins = 999'900;
constexpr int32_t kUnderflowEnds = 1'000'100;
constexpr int64_t kDeclinedDigits = -1;

// Low by less than 1.
DRAW_CONSTEXPR uint64_t product64(uint64_t a, uint64_t b) {
  return uint64_t(uint128(a) * b >> 64);
}

// Low by less than 3.
DRAW_CONSTEXPR uint128 product128(uint128 a, uint128 b) {
  const uint64_t a_high = uint64_t(a >> 64), b_high = uint64_t(b >> 64);
  return uint128(a_high) * b_high + product64(a_high, uint64_t(b)) +
         product64(uint64_t(a), b_high);
}

// 10^-f = exp(-r)^4, with r = f ln(10) / 4 < 0.58. Thirty terms of the series
// leave less than 2^-137. Each errs by less than 8 units and the two squarings
// quadruple their sum, so the error is under 2^-117.
DRAW_CONSTEXPR uint128 negative_power_of_ten(uint128 f) {
  const uint128 r = product128(f, kQuarterLn10);
  uint128 term = r, sum = ~uint128(0);
  for (int n = 1; n <= 30; ++n) {
    sum = n % 2 ? sum - term : sum + term;
    term = product128(term, r) / (n + 1);
  }
  sum = product128(sum, sum);
  return product128(sum, sum);
}

struct ExpTables {
  // log10(e) times the value of the last digit, for each exponent.
  uint128 log10_e[kMaxExpExponent - kMinExpExponent + 1];
  uint64_t coarse[256];  // 10^(-i / 2^8)
  uint64_t fine[256];    // 10^(-i / 2^16)
};

DRAW_CONSTEXPR ExpTables make_exp_tables() {
  ExpTables tables{};
  uint128 scaled = kLog10E;
  for (int exponent = 9; exponent >= kMinExpExponent; --exponent, scaled /= 10) {
    if (exponent <= kMaxExpExponent)
      tables.log10_e[exponent - kMinExpExponent] = scaled;
  }
  const uint128 coarse_step = negative_power_of_ten(uint128(1) << 120);
  const uint128 fine_step = negative_power_of_ten(uint128(1) << 112);
  uint128 coarse = ~uint128(0), fine = ~uint128(0);
  for (int i = 0; i < 256; ++i) {
    tables.coarse[i] = uint64_t(coarse >> 64);
    tables.fine[i] = uint64_t(fine >> 64);
    coarse = product128(coarse, coarse_step);
    fine = product128(fine, fine_step);
  }
  return tables;
}

DRAW_TABLE ExpTables kExpTables = make_exp_tables();

struct Log10 {
  int32_t whole;
  uint128 fraction;
};

// The table is low by less than 2^-128 and there are fewer than 2^34 digits, so
// the result is low by less than 2^-94. That moves 10^10 * 10^-f by under 2^-59.
DRAW_FN Log10 to_base_ten(uint64_t magnitude, int32_t exponent) {
  const uint128 factor = kExpTables.log10_e[exponent - kMinExpExponent];
  const uint128 low = uint128(magnitude) * uint64_t(factor);
  const uint128 high = uint128(magnitude) * uint64_t(factor >> 64) + (low >> 64);
  return {int32_t(high >> 64), high << 64 | uint64_t(low)};
}

// 10^10 * 10^-f, with 64 bits after the point.
DRAW_OUTLINED_FN uint128 precise_digits(uint128 f) {
  const uint128 power = negative_power_of_ten(f);
  return (power >> 64) * kE10 + product64(uint64_t(power), kE10);
}

// The same from two tables and a cubic in r < 3.6e-5. In units of 2^-64 the
// errors are: cutting f, 2.4; the tables, 1.1 each; the missing quartic term,
// 1.3; and 1.1 each for five roundings. That is under 16, and 16 * 10^10 < 2^38.
DRAW_FN uint128 quick_digits(uint64_t f) {
  const uint64_t tabled =
      product64(kExpTables.coarse[f >> 56], kExpTables.fine[f >> 48 & 255]);
  const uint64_t r = product64(f << 16 >> 14, uint64_t(kQuarterLn10 >> 64));
  const uint64_t square = product64(r, r);
  const uint64_t drop = r - square / 2 + product64(square, r) / 6;
  return uint128(tabled - product64(tabled, drop)) * kE10;
}

DRAW_FN Decimal exp_nonpositive(Decimal x) {
  if (x.exponent < kMinExpExponent) return {kE9, 0};
  if (x.exponent > kMaxExpExponent) return zero();
  const Log10 log = to_base_ten(uint64_t(-x.digits), x.exponent);
  if (log.whole >= kUnderflowBegins) {
    return {log.whole > kUnderflowEnds ? 0 : kDeclinedDigits, kZeroExponent};
  }
  constexpr uint64_t kHalf = uint64_t(1) << 63, kMargin = uint64_t(1) << 40;
  uint128 digits = quick_digits(uint64_t(log.fraction >> 64));
  if (uint64_t(digits) - (kHalf - kMargin) <= 2 * kMargin) {
    digits = precise_digits(log.fraction);
  }
  return from_rounded(int64_t((digits + kHalf) >> 64), -log.whole - 1, false);
}

}  // namespace exact_draw
