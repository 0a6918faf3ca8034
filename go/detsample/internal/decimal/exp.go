// SPDX-License-Identifier: Apache-2.0

package decimal

import (
	"math/big"
	"math/bits"
)

// Exp works in base ten: e^-x = 10^-whole * 10^-fraction, where x / ln 10 is
// whole + fraction. The first factor is only an exponent. The second comes from
// two tables and a polynomial, in 128-bit fixed point, to within 2^-96.
const (
	// With a smaller exponent the result rounds to 1, and with a larger one to 0.
	minExpExponent, maxExpExponent = -20, -3
	// One digit more than is kept. With "inexact", that decides the rounding.
	expDigits = precision + 1
	// 2^-96 * 10^expDigits is below this many 2^-64ths of the last digit.
	expError = 32
	// Fractional bits of the arithmetic that builds the tables.
	bigBits = 320
)

var (
	bigOne  = new(big.Int).Lsh(big.NewInt(1), bigBits)
	bigLn10 = computeLn10()

	overLn10     [maxExpExponent - minExpExponent + 1]uint128 // 10^exponent / ln 10 * 2^136
	coarse, fine [256]uint128                                 // 10^(-i / 2^8), 10^(-i / 2^16), * 2^127
	taylor       [6]uint128                                   // (ln 10)^i / i! * 2^126
)

// Exp returns e^a, correctly rounded. a must not be above 0.
func (a Decimal) Exp() Decimal {
	if a.coefficient == 0 || a.exponent < minExpExponent {
		return round(1, 0, false, false)
	}
	if a.exponent > maxExpExponent {
		return Decimal{}
	}
	top, middle, bottom := overLn10[a.exponent-minExpExponent].mulWide(a.coefficient)
	whole := int(top >> 8)
	rest := uint128{middle << 8 >> 16, middle<<56 | bottom>>8}

	// rest is below 2^-16, so from its cube on 64 bits are enough.
	high, _ := bits.Mul64(taylor[5].hi, rest.hi)
	high, _ = bits.Mul64(taylor[4].hi-high, rest.hi)
	power := uint128{taylor[3].hi - high, 0}
	for i := 2; i >= 0; i-- {
		power = taylor[i].sub(power.mulHigh(rest))
	}
	power = power.mulHigh(coarse[uint8(top)].mulHigh(fine[middle>>56])) // * 2^124

	digits, beyond, _ := power.mulWide(pow10[expDigits] << 4)
	if beyond+expError < 2*expError {
		return a.slowExp()
	}
	if exponent := -whole - precision; exponent >= tinyExponent {
		return normalized((digits+5)/10, exponent, false) // e^a is never a tie.
	}
	return round(digits, -whole-expDigits, true, false)
}

// slowExp is for a result that 128 bits leave in doubt. No argument is known
// to need it.
func (a Decimal) slowExp() Decimal {
	x := new(big.Int).SetUint64(a.coefficient)
	x.Lsh(x, bigBits).Quo(x, bigPow10(int(-a.exponent)))
	whole, rest := new(big.Int).QuoRem(x, bigLn10, new(big.Int))
	digits := bigExpOfMinus(rest)
	digits.Mul(digits, bigPow10(expDigits)).Rsh(digits, bigBits)
	return round(digits.Uint64(), -int(whole.Int64())-expDigits, true, false)
}

func init() {
	for i := range overLn10 {
		scaled := new(big.Int).Lsh(bigOne, 136)
		scaled.Quo(scaled, bigLn10).Quo(scaled, bigPow10(-minExpExponent-i))
		overLn10[i] = fromBig(scaled)
	}
	fillPowers(&coarse, 8)
	fillPowers(&fine, 16)
	term := new(big.Int).Set(bigOne)
	for i := range taylor {
		taylor[i] = fromBig(new(big.Int).Rsh(term, bigBits-126))
		term.Mul(term, bigLn10).Rsh(term, bigBits).Quo(term, big.NewInt(int64(i+1)))
	}
}

func fillPowers(table *[256]uint128, shift uint) {
	step := bigExpOfMinus(new(big.Int).Rsh(bigLn10, shift))
	power := new(big.Int).Set(bigOne)
	for i := range table {
		table[i] = fromBig(new(big.Int).Rsh(power, bigBits-127))
		power.Mul(power, step).Rsh(power, bigBits)
	}
}

func bigExpOfMinus(x *big.Int) *big.Int {
	sum, term := new(big.Int), new(big.Int).Set(bigOne)
	for i := int64(1); term.Sign() != 0; i++ {
		sum.Add(sum, term)
		term.Mul(term, x).Quo(term, bigOne).Quo(term, big.NewInt(-i))
	}
	return sum
}

// computeLn10 sums the series of 2 * atanh(9/11).
func computeLn10() *big.Int {
	sum, power := new(big.Int), new(big.Int).Mul(bigOne, big.NewInt(2*9))
	power.Quo(power, big.NewInt(11))
	for i := int64(1); power.Sign() != 0; i += 2 {
		sum.Add(sum, new(big.Int).Quo(power, big.NewInt(i)))
		power.Mul(power, big.NewInt(9*9)).Quo(power, big.NewInt(11*11))
	}
	return sum
}

func bigPow10(n int) *big.Int {
	return new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(n)), nil)
}
