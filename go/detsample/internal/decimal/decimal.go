// SPDX-License-Identifier: Apache-2.0

// Package decimal is the contract's arithmetic: ten significant digits, rounded
// half to even, with the results of Python's decimal module. It uses integers
// only, so no processor or compiler can change a result.
package decimal

import "math/bits"

const (
	precision = 10
	// No digit is kept below 10^tinyExponent: Python's Etiny for Emin = -999999.
	tinyExponent = -999999 - (precision - 1)
)

var pow10 = [...]uint64{
	1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9,
	1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19,
}

// Decimal is the rounded result of an operation. The zero value is 0.
type Decimal struct {
	coefficient uint64 // exactly ten digits, or 0
	exponent    int32
	negative    bool
}

// round returns the Decimal nearest to n * 10^exponent. If inexact, the true
// value is above that by less than one unit, and n has a digit to lose.
func round(n uint64, exponent int, inexact, negative bool) Decimal {
	digits := countDigits(n)
	dropped := digits - precision
	if exponent+dropped < tinyExponent {
		dropped = tinyExponent - exponent
	}
	if dropped > digits {
		return Decimal{}
	}
	if dropped > 0 {
		unit := pow10[dropped]
		kept, rest := n/unit, n%unit
		tieBreak := kept & 1
		if inexact {
			tieBreak = 1
		}
		n, exponent = kept+roundsUp(rest, unit/2, tieBreak), exponent+dropped
	}
	return normalized(n, exponent, negative)
}

// normalized returns n * 10^exponent, for n up to 10^precision.
func normalized(n uint64, exponent int, negative bool) Decimal {
	switch {
	case n == 0:
		return Decimal{}
	case n == pow10[precision]:
		n, exponent = n/10, exponent+1
	case n < pow10[precision-1]:
		padding := precision - countDigits(n)
		n, exponent = n*pow10[padding], exponent-padding
	}
	return Decimal{n, int32(exponent), negative}
}

// roundsUp is 1 above half, 0 below it and tieBreak on it, with no branch for the
// processor to guess.
func roundsUp(rest, half, tieBreak uint64) uint64 {
	_, up := bits.Sub64(half, rest+tieBreak, 0)
	return up
}

func countDigits(n uint64) int {
	atLeast := bits.Len64(n) * 1233 >> 12 // 1233 / 4096 is about log10(2)
	_, below := bits.Sub64(n, pow10[atLeast], 0)
	return atLeast + 1 - int(below)
}

// Rank orders Decimals by magnitude. It is below 2^55.
func (a Decimal) Rank() uint64 {
	if a.coefficient == 0 {
		return 0
	}
	return uint64(a.exponent-tinyExponent+precision)<<34 | a.coefficient
}

// Less reports whether a < b.
func (a Decimal) Less(b Decimal) bool {
	switch {
	case a.negative != b.negative:
		return a.negative
	case a.negative:
		return b.Rank() < a.Rank()
	}
	return a.Rank() < b.Rank()
}

// Add returns a + b, rounded.
func (a Decimal) Add(b Decimal) Decimal {
	if a.Rank() < b.Rank() {
		a, b = b, a
	}
	gap := int(a.exponent - b.exponent)
	if b.coefficient == 0 || gap >= precision+2 {
		return a
	}
	if a.negative == b.negative { // Most sums keep the exponent of the larger term.
		unit := pow10[gap]
		sum, rest := a.coefficient+b.coefficient/unit, b.coefficient%unit
		if sum += roundsUp(2*rest, unit, sum&1); sum < pow10[precision] {
			return Decimal{sum, a.exponent, a.negative}
		}
	}
	const guard = 8 // as many further digits as fit in 64 bits
	larger, exponent := a.coefficient*pow10[guard], int(a.exponent)-guard
	smaller, inexact := b.coefficient, false
	if gap <= guard {
		smaller *= pow10[guard-gap]
	} else {
		smaller, inexact = smaller/pow10[gap-guard], smaller%pow10[gap-guard] != 0
	}
	if a.negative == b.negative {
		return round(larger+smaller, exponent, inexact, a.negative)
	}
	if inexact {
		smaller++
	}
	return round(larger-smaller, exponent, inexact, a.negative)
}

// Sub returns a - b, rounded.
func (a Decimal) Sub(b Decimal) Decimal {
	b.negative = !b.negative && b.coefficient != 0
	return a.Add(b)
}

// Div returns a / b, rounded. b must not be 0.
func (a Decimal) Div(b Decimal) Decimal {
	_, smaller := bits.Sub64(a.coefficient, b.coefficient, 0)
	scale := precision - 1 + int(smaller) // gives exactly ten digits
	exponent, negative := int(a.exponent-b.exponent)-scale, a.negative != b.negative
	hi, lo := bits.Mul64(a.coefficient, pow10[scale])
	quotient, rest := bits.Div64(hi, lo, b.coefficient)
	if quotient == 0 || exponent < tinyExponent {
		return round(quotient, exponent, rest != 0, negative)
	}
	// A quotient of ten-digit numbers is never near enough to 10^10 to carry.
	return Decimal{quotient + roundsUp(2*rest, b.coefficient, quotient&1), int32(exponent), negative}
}

// Quantize rounds a * scale to ten digits, and that to an integer.
// a must be between 0 and 1, and scale at most 10^5.
func (a Decimal) Quantize(scale uint64) int64 {
	if a.coefficient == 0 || a.exponent < -(precision+5) {
		return 0
	}
	product, unit := a.coefficient*scale, pow10[-a.exponent]
	whole, rest := product/unit, product%unit
	// The first rounding loses at most five digits, so it matters only near a tie.
	if rest-unit/2+1e5 <= 2e5 {
		rounded := round(product, int(a.exponent), false, false)
		unit = pow10[-rounded.exponent]
		whole, rest = rounded.coefficient/unit, rounded.coefficient%unit
	}
	return int64(whole + roundsUp(rest, unit/2, whole&1))
}
