// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"encoding/base64"
	"encoding/hex"
	"math/big"
	"strings"
)

// SignatureVerifier reports whether signature, 64 bytes of r || s, is a
// secp256k1 ECDSA signature by the 33-byte compressed key. The 32-byte digest is
// the message hash: it must not be hashed again. Its s is always the low one
// of the two that are valid, since Cosmos and go-ethereum reject the other.
type SignatureVerifier func(publicKey, digest, signature []byte) bool

func (verify SignatureVerifier) isSignedBy(digest []byte, signature, publicKey string) bool {
	key, raw := decodeBytes(publicKey, 33), decodeBytes(signature, 64, 65)
	if key == nil || raw == nil {
		return false
	}
	// Ethereum puts the recovery byte last, and Bitcoin first.
	return verify(key, digest, withLowS(raw[:64])) || len(raw) == 65 && verify(key, digest, withLowS(raw[1:]))
}

var curveOrder, _ = new(big.Int).SetString("fffffffffffffffffffffffffffffffebaaedce6af48a03bbfd25e8cd0364141", 16)

func withLowS(signature []byte) []byte {
	s := new(big.Int).SetBytes(signature[32:])
	mirrored := new(big.Int).Sub(curveOrder, s)
	if mirrored.Sign() <= 0 || mirrored.Cmp(s) >= 0 {
		return signature
	}
	return append(signature[:32:32], mirrored.FillBytes(make([]byte, 32))...)
}

// decodeBytes reads hex or base64 of one of the sizes, or returns nil.
func decodeBytes(text string, sizes ...int) []byte {
	for _, size := range sizes {
		data, err := hex.DecodeString(strings.TrimPrefix(text, "0x"))
		if err == nil && len(data) == size {
			return data
		}
		data, _ = base64.StdEncoding.DecodeString(text)
		if len(data) == size && base64.StdEncoding.EncodeToString(data) == text {
			return data
		}
	}
	return nil
}
