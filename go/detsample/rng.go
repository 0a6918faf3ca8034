// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"strconv"
)

var (
	errWeights     = errors.New("weights must be non-negative, with a positive sum below 2^64")
	errInferenceID = errors.New("inference_id must be 1 to 256 printable ASCII characters, with no spaces")
)

// Sha256CounterRNG is the contract's generator. Draw n is the first 8 bytes of
// SHA256(seed || n), all big-endian.
type Sha256CounterRNG struct {
	seed    string
	counter uint64
}

// NewSha256CounterRNG returns a generator whose next draw is draw 0.
func NewSha256CounterRNG(seed string) *Sha256CounterRNG {
	return &Sha256CounterRNG{seed: seed}
}

// NextU64 returns the next draw.
func (r *Sha256CounterRNG) NextU64() uint64 {
	message := append(make([]byte, 0, 128), r.seed...)
	block := sha256.Sum256(binary.BigEndian.AppendUint64(message, r.counter))
	r.counter++
	return binary.BigEndian.Uint64(block[:])
}

// Uint64Below returns a uniform number below n, which must not be 0.
func Uint64Below(rng *Sha256CounterRNG, n uint64) (uint64, error) {
	if n == 0 {
		return 0, errors.New("n must be above 0")
	}
	highest := math.MaxUint64 - -n%n // -n % n is 2^64 % n
	for {
		if draw := rng.NextU64(); draw <= highest {
			return draw % n, nil
		}
	}
}

// SampleCategoricalWeights returns the first index whose cumulative weight
// exceeds the draw.
func SampleCategoricalWeights(weights []int64, rng *Sha256CounterRNG) (int, error) {
	var total, overflow uint64
	for _, weight := range weights {
		if total, overflow = bits.Add64(total, uint64(weight), 0); weight < 0 || overflow != 0 {
			return 0, errWeights
		}
	}
	remaining, err := Uint64Below(rng, total)
	if err != nil {
		return 0, errWeights
	}
	index := 0
	for ; remaining >= uint64(weights[index]); index++ {
		remaining -= uint64(weights[index])
	}
	return index, nil
}

// DeriveChainBoundSeed returns the base seed of one inference.
func DeriveChainBoundSeed(userSeed int64, inferenceID string) (string, error) {
	if inferenceID == "" || len(inferenceID) > 256 {
		return "", errInferenceID
	}
	for _, c := range []byte(inferenceID) {
		if c < '!' || c > '~' {
			return "", errInferenceID
		}
	}
	seed := strconv.FormatInt(userSeed, 10)
	sum := sha256.Sum256(fmt.Appendf(nil, "%s\nuser_seed_len=%d\n%s\ninference_id_len=%d\n%s",
		SeedDomain, len(seed), seed, len(inferenceID), inferenceID))
	return hex.EncodeToString(sum[:]), nil
}

// DeriveStockSeed returns a seed for stock vLLM that is bound to both values. It is
// below 2^53, so it survives tools that hold JSON numbers as binary64.
func DeriveStockSeed(userSeed int64, inferenceID string) (int64, error) {
	baseSeed, err := DeriveChainBoundSeed(userSeed, inferenceID)
	if err != nil {
		return 0, err
	}
	sum := sha256.Sum256([]byte("vllm-stock-seed-v1" + baseSeed))
	return int64(binary.BigEndian.Uint64(sum[:]) >> 11), nil
}

// PositionSeed returns the seed of one position of the output, from 0.
func PositionSeed(baseSeed string, position int) string {
	return baseSeed + "|" + strconv.Itoa(position)
}
