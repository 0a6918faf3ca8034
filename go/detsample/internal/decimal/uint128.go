// SPDX-License-Identifier: Apache-2.0

package decimal

import (
	"math/big"
	"math/bits"
)

// uint128 wraps on overflow, like the built-in unsigned types.
type uint128 struct{ hi, lo uint64 }

func (a uint128) add(b uint128) uint128 {
	lo, carry := bits.Add64(a.lo, b.lo, 0)
	return uint128{a.hi + b.hi + carry, lo}
}

func (a uint128) sub(b uint128) uint128 {
	lo, borrow := bits.Sub64(a.lo, b.lo, 0)
	return uint128{a.hi - b.hi - borrow, lo}
}

func (a uint128) mul64(b uint64) uint128 {
	hi, lo := bits.Mul64(a.lo, b)
	return uint128{hi + a.hi*b, lo}
}

// mulWide returns all three words of a * b, the most significant first.
func (a uint128) mulWide(b uint64) (top, middle, bottom uint64) {
	carried, bottom := bits.Mul64(a.lo, b)
	top, middle = bits.Mul64(a.hi, b)
	middle, carry := bits.Add64(middle, carried, 0)
	return top + carry, middle, bottom
}

// mulHigh returns a * b / 2^128, too low by less than 3.
func (a uint128) mulHigh(b uint128) uint128 {
	hi, lo := bits.Mul64(a.hi, b.hi)
	left, _ := bits.Mul64(a.hi, b.lo)
	right, _ := bits.Mul64(a.lo, b.hi)
	lo, first := bits.Add64(lo, left, 0)
	lo, second := bits.Add64(lo, right, 0)
	return uint128{hi + first + second, lo}
}

// borrow is 1 if a < b, and else 0.
func (a uint128) borrow(b uint128) int {
	_, borrow := bits.Sub64(a.lo, b.lo, 0)
	_, borrow = bits.Sub64(a.hi, b.hi, borrow)
	return int(borrow)
}

func (a uint128) less(b uint128) bool { return a.borrow(b) == 1 }

func (a uint128) isZero() bool { return a.hi|a.lo == 0 }

func (a uint128) big() *big.Int {
	n := new(big.Int).SetUint64(a.hi)
	return n.Lsh(n, 64).Or(n, new(big.Int).SetUint64(a.lo))
}

func fromBig(n *big.Int) uint128 {
	hi := new(big.Int).Rsh(n, 64)
	lo := new(big.Int).Lsh(hi, 64)
	return uint128{hi.Uint64(), lo.Sub(n, lo).Uint64()}
}
