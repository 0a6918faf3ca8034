// SPDX-License-Identifier: Apache-2.0

package decimal

import (
	"math/big"
	"math/bits"
)

// maxLength is the most characters, and so the most digits, in an operand.
const maxLength = 32

// Operand is a decimal as it was written, not rounded. The zero value is 0.
type Operand struct {
	coefficient uint128 // exactly maxLength digits, or 0
	exponent    int
	negative    bool
}

// Parse reads -?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})? in at most
// 32 characters.
func Parse(text string) (operand Operand, ok bool) {
	if text == "" || len(text) > maxLength {
		return Operand{}, false
	}
	negative := text[0] == '-'
	if negative {
		text = text[1:]
	}
	whole, rest := splitDigits(text)
	if whole == "" || whole[0] == '0' && len(whole) > 1 {
		return Operand{}, false
	}
	fraction := ""
	if rest != "" && rest[0] == '.' {
		if fraction, rest = splitDigits(rest[1:]); fraction == "" {
			return Operand{}, false
		}
	}
	exponent := 0
	if rest != "" {
		if exponent, ok = parseExponent(rest); !ok {
			return Operand{}, false
		}
	}
	exponent -= len(fraction)

	if whole == "0" {
		for whole = ""; fraction != "" && fraction[0] == '0'; {
			fraction = fraction[1:]
		}
	}
	digits := len(whole) + len(fraction)
	if digits == 0 {
		return Operand{}, true
	}
	coefficient := uint128{}.appendDigits(whole).appendDigits(fraction)
	padding := maxLength - digits
	return Operand{coefficient.shiftLeft(padding), exponent - padding, negative}, true
}

func splitDigits(text string) (digits, rest string) {
	n := 0
	for n < len(text) && text[n]-'0' <= 9 {
		n++
	}
	return text[:n], text[n:]
}

func parseExponent(text string) (exponent int, ok bool) {
	if len(text) < 2 || text[0] != 'e' && text[0] != 'E' {
		return 0, false
	}
	sign, text := 1, text[1:]
	if text[0] == '-' {
		sign, text = -1, text[1:]
	} else if text[0] == '+' {
		text = text[1:]
	}
	digits, rest := splitDigits(text)
	if digits == "" || len(digits) > 3 || rest != "" {
		return 0, false
	}
	return sign * int(smallInteger(digits)), true
}

func smallInteger(digits string) (n uint64) {
	for i := 0; i < len(digits); i++ {
		n = n*10 + uint64(digits[i]-'0')
	}
	return n
}

func (a uint128) appendDigits(digits string) uint128 {
	const perWord = len(pow10) - 1
	if len(digits) > perWord {
		a, digits = a.appendDigits(digits[:perWord]), digits[perWord:]
	}
	return a.mul64(pow10[len(digits)]).add(uint128{0, smallInteger(digits)})
}

func (a uint128) shiftLeft(digits int) uint128 {
	return a.mul64(pow10[digits/2]).mul64(pow10[digits-digits/2])
}

// Positive reports whether a > 0.
func (a Operand) Positive() bool { return !a.negative && !a.coefficient.isZero() }

// Div returns a / b, rounded. b must not be 0.
func (a Operand) Div(b Operand) Decimal {
	// The leading 60 bits give the quotient to within 1. The remainder is then
	// small, so it is right even though both of its terms overflow.
	scale := precision - 1 + a.coefficient.borrow(b.coefficient) // gives exactly ten digits
	leading := func(n uint128) uint64 { return n.hi<<20 | n.lo>>44 }
	hi, lo := bits.Mul64(leading(a.coefficient), pow10[scale])
	quotient, _ := bits.Div64(hi, lo, leading(b.coefficient))
	rest := a.coefficient.mul64(pow10[scale]).sub(b.coefficient.mul64(quotient))
	if int64(rest.hi) < 0 {
		quotient, rest = quotient-1, rest.add(b.coefficient)
	} else if !rest.less(b.coefficient) {
		quotient, rest = quotient+1, rest.sub(b.coefficient)
	}
	// Half to even: up if twice the remainder, plus 1 if odd, exceeds the divisor.
	quotient += uint64(b.coefficient.borrow(rest.add(rest).add(uint128{0, quotient & 1})))
	return normalized(quotient, a.exponent-b.exponent-scale, a.negative != b.negative)
}

// Mul returns a * b, rounded.
func (a Operand) Mul(b Decimal) Decimal {
	const dropped = maxLength - 3 // leaves 12 or 13 digits
	product := a.coefficient.big()
	product.Mul(product, new(big.Int).SetUint64(b.coefficient))
	_, rest := product.QuoRem(product, uint128{0, 1}.shiftLeft(dropped).big(), new(big.Int))
	exponent := a.exponent + int(b.exponent) + dropped
	return round(product.Uint64(), exponent, rest.Sign() != 0, a.negative != b.negative)
}

// AtMost reports whether a <= b, exactly. b must be above 0.
func (a Operand) AtMost(b Decimal) bool {
	const padding = maxLength - precision
	if !a.Positive() {
		return true
	}
	if exponent := int(b.exponent) - padding; exponent != a.exponent {
		return a.exponent < exponent
	}
	return !uint128{0, b.coefficient}.shiftLeft(padding).less(a.coefficient)
}
