// SPDX-License-Identifier: Apache-2.0
// Decimal arithmetic with 10 significant digits, rounded half to even.
//
// Why it is exact: each operation is a quotient of integers, rounded by
// `settle`. Floating point only guesses that quotient. The remainder is
// computed in integers and corrects any guess, so contraction, fast math and
// the rounding mode cannot change a result.
#pragma once

#include "portable.h"

namespace exact_draw {

constexpr int64_t kE8 = 100'000'000;
constexpr int64_t kE9 = 10 * kE8;
constexpr int64_t kE10 = 100 * kE8;
constexpr int64_t kE16 = kE8 * kE8;

// Below every other exponent, so that zero needs no case of its own in `add`.
constexpr int32_t kZeroExponent = -(1 << 21);

// A result: digits * 10^(exponent - 9), with 10^9 <= |digits| < 10^10, or zero.
struct Decimal {
  int64_t digits;
  int32_t exponent;
};

// An input, held exactly: (high + low / 10^16) * 10^(exponent - 15), with
// 10^15 <= high < 10^16, or zero.
struct Operand {
  int64_t high;
  int64_t low;
  int32_t exponent;
  bool negative;
};

struct PowersOfTen {
  int64_t exact[19];
  double inverse[19];
};

DRAW_CONSTEXPR PowersOfTen make_powers_of_ten() {
  PowersOfTen powers{};
  for (int i = 0; i < 19; ++i) {
    powers.exact[i] = i ? powers.exact[i - 1] * 10 : 1;
    powers.inverse[i] = 1.0 / double(powers.exact[i]);
  }
  return powers;
}

DRAW_TABLE PowersOfTen kPowers = make_powers_of_ten();

DRAW_FN Decimal zero() { return {0, kZeroExponent}; }

// Rounding up may have reached 10^10.
DRAW_FN Decimal from_rounded(int64_t magnitude, int32_t exponent, bool negative) {
  if (magnitude == kE10) magnitude = kE9, ++exponent;
  return {negative ? -magnitude : magnitude, exponent};
}

// For 0 <= n < 10^18.
DRAW_FN int count_digits(int64_t n) {
  int length = 1;
  while (n >= kPowers.exact[length]) ++length;
  return length;
}

// coefficient * 10^exponent, for |coefficient| < 10^18.
DRAW_FN Operand make_operand(int64_t coefficient, int32_t exponent) {
  if (coefficient == 0) return {0, 0, kZeroExponent, false};
  const bool negative = coefficient < 0;
  const int64_t n = negative ? -coefficient : coefficient;
  const int length = count_digits(n);
  exponent += length - 1;
  if (length <= 16) return {n * kPowers.exact[16 - length], 0, exponent, negative};
  const int64_t unit = kPowers.exact[length - 16];
  return {n / unit, n % unit * kPowers.exact[32 - length], exponent, negative};
}

// For a >= 0.
DRAW_FN Operand widen(Decimal a) {
  return {a.digits * 1'000'000, 0, a.exponent, false};
}

// The integer nearest to guess + remainder / divisor; the even one at a tie.
template <class Int>
DRAW_FN int64_t settle(int64_t guess, Int remainder, Int divisor) {
  Int twice = 2 * remainder;
  if (twice < divisor && twice > -divisor) return guess;
  while (twice + (guess & 1) > divisor) ++guess, twice -= 2 * divisor;
  while (twice - (guess & 1) < -divisor) --guess, twice += 2 * divisor;
  return guess;
}

// whole + n / 10^places, rounded. For |n| < 2^53.
DRAW_FN int64_t round_shifted(int64_t n, int places, int64_t whole = 0) {
  const int64_t unit = kPowers.exact[places];
  const auto guess =
      int64_t(double(n) * kPowers.inverse[places] + (n < 0 ? -0.5 : 0.5));
  return settle(whole + guess, n - guess * unit, unit);
}

// n * 10^exponent, rounded. For |n| < 10^28.
DRAW_FN Decimal round_integer(int128 n, int32_t exponent) {
  if (n == 0) return zero();
  const bool negative = n < 0;
  if (negative) n = -n;
  while (n < kE9) n *= 10, --exponent;
  int places = 0;
  while (n >= int128(kE10) * kPowers.exact[places]) ++places;
  const int64_t unit = kPowers.exact[places];
  const double approximate = double(int64_t(n >> 32)) * 0x1p32 + double(uint32_t(n));
  const auto guess = int64_t(approximate * kPowers.inverse[places] + 0.5);
  const int64_t digits = settle<int128>(guess, n - int128(guess) * unit, unit);
  return from_rounded(digits, exponent + places + 9, negative);
}

DRAW_FN Decimal add(Decimal a, Decimal b) {
  const Decimal big = a.exponent >= b.exponent ? a : b;
  const Decimal small = a.exponent >= b.exponent ? b : a;
  const int places = big.exponent - small.exponent;
  // `small` is under 0.01 of the last digit: under 0.1 even of the finer digit
  // just below a power of ten.
  if (places >= 12) return big;
  // Strictly inside the decade after rounding means inside it before, so the
  // sum was rounded at the right digit.
  const int64_t digits = round_shifted(small.digits, places, big.digits);
  const int64_t magnitude = digits < 0 ? -digits : digits;
  if (magnitude > kE9 && magnitude < kE10) return {digits, big.exponent};
  return round_integer(int128(big.digits) * kPowers.exact[places] + small.digits,
                       small.exponent - 9);
}

DRAW_FN Decimal subtract(Decimal a, Decimal b) {
  return add(a, {-b.digits, b.exponent});
}

// For b > 0.
DRAW_FN Decimal divide(const Operand& a, const Operand& b) {
  if (a.high == 0) return zero();
  const bool below_one = (a.high < b.high) | ((a.high == b.high) & (a.low < b.low));
  const int64_t scale = kPowers.exact[9 + below_one];
  const auto guess = int64_t(double(a.high) / double(b.high) * double(scale) + 0.5);
  int64_t digits;
  if ((a.low | b.low) == 0) {
    // The products wrap, but their difference is near b.high in size, and fits.
    const uint64_t remainder = uint64_t(a.high) * scale - uint64_t(guess) * b.high;
    digits = settle(guess, int64_t(remainder), b.high);
  } else {
    const int128 high = int128(a.high) * scale - int128(guess) * b.high;
    const int128 low = int128(a.low) * scale - int128(guess) * b.low;
    digits = settle(guess, high * kE16 + low, int128(b.high) * kE16 + b.low);
  }
  return from_rounded(digits, a.exponent - b.exponent - below_one, a.negative);
}

// For a > 0.
DRAW_FN Decimal multiply(Decimal a, const Operand& b) {
  // a * b.low, in base 10^8 so that nothing overflows.
  const int64_t lowest = a.digits * (b.low % kE8);
  const int64_t low = a.digits * (b.low / kE8) + lowest / kE8;
  // The upper part has 25 digits or more. What lies under it can only break a
  // tie, and one more digit, 0 or 1, does that just as well.
  const bool inexact = lowest % kE8 != 0 || low % kE8 != 0;
  const int128 n = (int128(a.digits) * b.high + low / kE8) * 10 + inexact;
  return round_integer(b.negative ? -n : n, a.exponent - 9 + b.exponent - 15 - 1);
}

// An integer with the order of the number; under 2^56 for |exponent| < 2^21.
DRAW_FN int64_t order_key(Decimal a) {
  const int64_t decade = int64_t(a.exponent - kZeroExponent) << 34;
  return a.digits + (a.digits < 0 ? -decade : decade);
}

// For a >= 0: order_key(a) >= threshold_key(b) exactly when a >= b.
DRAW_FN int64_t threshold_key(const Operand& b) {
  if (b.negative || b.high == 0) return 0;
  const bool inexact = b.high % 1'000'000 != 0 || b.low != 0;
  return order_key({b.high / 1'000'000, b.exponent}) + inexact;
}

// round(share * factor): first to 10 digits, then to an integer. For
// 0 <= share <= 1 and a factor of five digits.
DRAW_FN int32_t scale_to_integer(Decimal share, int32_t factor) {
  if (share.exponent < -6) return 0;
  const int64_t product = share.digits * factor;
  const int places = 4 + (product >= kE10 * 10'000);
  const int64_t digits = round_shifted(product, places);
  return int32_t(round_shifted(digits, 9 - share.exponent - places));
}

}  // namespace exact_draw
