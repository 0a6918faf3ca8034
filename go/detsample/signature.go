// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"encoding/base64"
	"encoding/hex"
	"strings"
)

// SignatureVerifier reports whether signature, 64 bytes of r || s, is a
// secp256k1 ECDSA signature by the 33-byte compressed key. The 32-byte digest is
// the message hash: it must not be hashed again.
type SignatureVerifier func(publicKey, digest, signature []byte) bool

func (verify SignatureVerifier) isSignedBy(digest []byte, signature, publicKey string) bool {
	key, raw := decodeBytes(publicKey, 33), decodeBytes(signature, 64, 65)
	if key == nil || raw == nil {
		return false
	}
	// Ethereum puts the recovery byte last, and Bitcoin first.
	return verify(key, digest, raw[:64]) || len(raw) == 65 && verify(key, digest, raw[1:])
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
