// SPDX-License-Identifier: Apache-2.0
// Visits every argument that csrc/decimal_exp.h evaluates, and prints those whose
// exp lies within 2^-33 of a rounding tie, in units of the tenth digit. This closes
// that file's argument, and writes tests/v1/sample/hard_exp_arguments.txt:
//
//   c++ -std=c++17 -O3 -march=native -Icsrc tools/conformance/hard_exp_search.cpp -o build/search
//   build/search [FIRST_EXPONENT LAST_EXPONENT]
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "decimal_exp.h"

using namespace exact_draw;

namespace {

constexpr size_t kMaxRun = 1 << 12;

void print_if_hard(int64_t digits, int exponent) {
  const uint64_t fraction =
      uint64_t(precise_digits(to_base_ten(digits, exponent).fraction));
  const double distance = fabs(double(int64_t(fraction ^ uint64_t(1) << 63))) * 0x1p-64;
  if (distance < 0x1p-33) {
    printf("-%llde%d %.2f\n", static_cast<long long>(digits), exponent - 9,
           log2(distance));
  }
}

// exp(-(x + jh)) = exp(-x) exp(-jh), so one product gives each result of a run,
// with 30 bits after the point and an error under 4 in the last. Every argument
// within 2^-27 of a tie passes that sieve.
void search(int exponent) {
  const uint128 step = to_base_ten(1, exponent).fraction;
  std::vector<uint64_t> factors;
  for (size_t j = 0; j < kMaxRun && j <= ~uint128(0) / step; ++j) {
    factors.push_back(uint64_t(negative_power_of_ten(j * step) >> 64));
  }
  for (int64_t digits = kE9; digits < kE10;) {
    const Log10 log = to_base_ten(digits, exponent);
    if (log.whole >= kUnderflowBegins) return;
    // A run ends where the result enters the next decade.
    const auto in_decade =
        int64_t(lesser<uint128>(~log.fraction / step + 1, factors.size()));
    const int64_t run = lesser(in_decade, kE10 - digits);
    const uint64_t first = uint64_t(precise_digits(log.fraction) >> 34);
    DRAW_UNROLL
    for (int64_t j = 0; j < run; ++j) {
      const uint32_t past_tie = uint32_t(product64(first, factors[j])) * 4 + 0x80000040;
      if (__builtin_expect(past_tie <= 0x80, 0)) print_if_hard(digits + j, exponent);
    }
    digits += run;
  }
}

}  // namespace

int main(int argc, char** argv) {
  const int first = argc == 3 ? atoi(argv[1]) : kMinExpExponent;
  const int last = argc == 3 ? atoi(argv[2]) : kMaxExpExponent;
  if (argc == 2 || argc > 3 || first < kMinExpExponent || last > kMaxExpExponent) {
    fprintf(stderr, "give no arguments, or two exponents from %d to %d\n",
            kMinExpExponent, kMaxExpExponent);
    return 2;
  }
  puts(
      "# From tools/conformance/hard_exp_search.cpp: x, and log2 of exp(x)'s distance from a tie.");
  for (int exponent = first; exponent <= last; ++exponent) search(exponent);
}
