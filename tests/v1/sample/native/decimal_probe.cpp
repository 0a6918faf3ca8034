// SPDX-License-Identifier: Apache-2.0
// Answers lines of "operation\ta\tb" with one number each. A weight shows only five
// digits, so tests reach each operation's tenth digit through this program.
#include <cstdio>
#include <iostream>
#include <string>
#include <vector>

#include "decimal_parser.h"

using namespace exact_draw;

namespace {

// On the heap and with no terminator, so that the sanitizer sees any overrun.
std::optional<Operand> parse(const std::string& text) {
  const std::vector<char> exact(text.begin(), text.end());
  return parse_decimal({exact.data(), exact.size()});
}

Decimal narrow(const Operand& a) {
  return {(a.negative ? -a.high : a.high) / 1'000'000, a.exponent};
}

void print(long long digits, int exponent) { printf("%llde%d\n", digits, exponent); }
void print(Decimal a) {
  print(a.digits, a.digits > 0 || a.digits < -1 ? a.exponent - 9 : 0);
}

void print_exactly(const Operand& a) {
  printf("%s%lld%016llde%d\n", a.negative ? "-" : "", static_cast<long long>(a.high),
         static_cast<long long>(a.low), a.high ? a.exponent - 31 : 0);
}

// Both estimates of exp's digits, with 64 bits after the point.
void print_estimate(Decimal x, bool quick) {
  const uint128 f = to_base_ten(uint64_t(-x.digits), x.exponent).fraction;
  const uint128 digits = quick ? quick_digits(uint64_t(f >> 64)) : precise_digits(f);
  printf("%llu%015llu\n", static_cast<unsigned long long>(digits / kPowers.exact[15]),
         static_cast<unsigned long long>(digits % kPowers.exact[15]));
}

}  // namespace

int main() {
  std::string op, first, second;
  while (getline(std::cin, op, '\t') && getline(std::cin, first, '\t') &&
         getline(std::cin, second)) {
    const auto a = parse(first), b = parse(second);
    if (!a || !b)
      puts("NaN");
    else if (op == "parse")
      print_exactly(*a);
    else if (op == "add")
      print(add(narrow(*a), narrow(*b)));
    else if (op == "divide")
      print(divide(*a, *b));
    else if (op == "multiply")
      print(multiply(narrow(*a), *b));
    else if (op == "exp")
      print(exp_nonpositive(narrow(*a)));
    else if (op == "quick" || op == "precise")
      print_estimate(narrow(*a), op == "quick");
    else if (op == "weight")
      print(scale_to_integer(narrow(*a), kWeightScale), 0);
    else if (op == "reaches")
      print(order_key(narrow(*a)) >= threshold_key(*b), 0);
    else
      return 2;
  }
}
