// SPDX-License-Identifier: Apache-2.0

// Package secp256k1 verifies ECDSA signatures for the command, which has only
// the standard library. It handles public data alone, so it is plain, slow and
// not constant-time. A chain passes its own verifier instead.
package secp256k1

import "math/big"

// The curve is y^2 = x^3 + 7 over the integers modulo prime (SEC 2, 2.4.1).
var (
	prime     = fromHex("fffffffffffffffffffffffffffffffffffffffffffffffffffffffefffffc2f")
	order     = fromHex("fffffffffffffffffffffffffffffffebaaedce6af48a03bbfd25e8cd0364141")
	generator = &point{
		fromHex("79be667ef9dcbbac55a06295ce870b07029bfcdb2dce28d959f2815b16f81798"),
		fromHex("483ada7726a3c4655da4fbfc0e1108a8fd17b448a68554199c47d08ffb10d4b8"),
	}
)

// point is on the curve. A nil *point is the point at infinity.
type point struct{ x, y *big.Int }

// Verify reports whether signature, r || s, is the compressed key's over digest.
func Verify(publicKey, digest, signature []byte) bool {
	key := decompress(publicKey)
	if key == nil || len(digest) != 32 || len(signature) != 64 {
		return false
	}
	r, s := new(big.Int).SetBytes(signature[:32]), new(big.Int).SetBytes(signature[32:])
	if r.Sign() == 0 || s.Sign() == 0 || r.Cmp(order) >= 0 || s.Cmp(order) >= 0 {
		return false
	}
	inverse := new(big.Int).ModInverse(s, order)
	u, v := mulMod(new(big.Int).SetBytes(digest), inverse, order), mulMod(r, inverse, order)

	var sum *point // u * generator + v * key
	for bit := order.BitLen() - 1; bit >= 0; bit-- {
		sum = add(sum, sum)
		if u.Bit(bit) == 1 {
			sum = add(sum, generator)
		}
		if v.Bit(bit) == 1 {
			sum = add(sum, key)
		}
	}
	return sum != nil && new(big.Int).Mod(sum.x, order).Cmp(r) == 0
}

func decompress(key []byte) *point {
	if len(key) != 33 || key[0] != 2 && key[0] != 3 {
		return nil
	}
	x := new(big.Int).SetBytes(key[1:])
	square := new(big.Int).Exp(x, big.NewInt(3), prime)
	y := new(big.Int).ModSqrt(square.Add(square, big.NewInt(7)), prime)
	if y == nil || x.Cmp(prime) >= 0 {
		return nil
	}
	if y.Bit(0) != uint(key[0]&1) {
		y.Sub(prime, y)
	}
	return &point{x, y}
}

func add(a, b *point) *point {
	var rise, run *big.Int
	switch {
	case a == nil:
		return b
	case b == nil:
		return a
	case a.x.Cmp(b.x) != 0:
		rise, run = subMod(b.y, a.y), subMod(b.x, a.x)
	case a.y.Cmp(b.y) == 0: // The order is odd, so y is never 0.
		rise, run = mulMod(big.NewInt(3), mulMod(a.x, a.x, prime), prime), mulMod(big.NewInt(2), a.y, prime)
	default:
		return nil
	}
	slope := mulMod(rise, run.ModInverse(run, prime), prime)
	x := subMod(subMod(mulMod(slope, slope, prime), a.x), b.x)
	return &point{x, subMod(mulMod(slope, subMod(a.x, x), prime), a.y)}
}

func mulMod(a, b, modulus *big.Int) *big.Int {
	product := new(big.Int).Mul(a, b)
	return product.Mod(product, modulus)
}

func subMod(a, b *big.Int) *big.Int {
	difference := new(big.Int).Sub(a, b)
	return difference.Mod(difference, prime)
}

func fromHex(digits string) *big.Int {
	n, _ := new(big.Int).SetString(digits, 16)
	return n
}
