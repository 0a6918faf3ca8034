// SPDX-License-Identifier: Apache-2.0

package detsample_test

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"os"
	"sort"
	"strconv"
	"testing"

	"detsample"
)

// The generator is a port of tools/conformance/corpus.py, which pinned the digests.
type splitMix64 uint64

func (s *splitMix64) below(n int64) int64 {
	*s += 0x9E3779B97F4A7C15
	z := uint64(*s)
	z = (z ^ z>>30) * 0xBF58476D1CE4E5B9
	z = (z ^ z>>27) * 0x94D049BB133111EB
	return int64((z ^ z>>31) % uint64(n))
}

func corpusPosition(index int) (map[string]string, detsample.Rule) {
	state := splitMix64(index) << 32
	below := state.below

	var count int64
	switch size := below(1000); {
	case size < 2:
		count = 256
	case size < 30:
		count = 64
	case size < 100:
		count = 20
	default:
		count = 1 + below(8)
	}

	style, token := below(8), int64(0)
	logprobs := make(map[string]string, count+1)
	for i := int64(0); i < count; i++ {
		token += below([]int64{1, 1e1, 1e2, 1e3, 1e4, 1e5}[below(6)])
		var value string
		switch rare := below(64); {
		case rare == 0 && i > 0:
			value = "-inf"
		case rare == 1:
			value = "-9999.0"
		case style == 0:
			value = fmt.Sprintf("-%de-3", 125*below(24))
		case style == 1:
			value = fmt.Sprintf("-%d.%016d", below(12), below(1e16))
		case style == 2:
			value = fmt.Sprintf("-%de-%d", below(1e11), 6+below(18))
		case style == 3:
			value = fmt.Sprintf("-2.%06d", below(2000))
		default:
			value = fmt.Sprintf("-%d.%06d", below(3*style-10), below(1e6))
		}
		logprobs[strconv.FormatInt(token, 10)] = value
		token++
	}
	if count < 256 && below(4) == 0 {
		logprobs[detsample.Tail] = fmt.Sprintf("%de-6", below(8e6)-6e6)
	}

	var rule detsample.Rule
	switch kind := below(8); {
	case kind < 2:
		rule.Temperature = "1.0"
	case kind == 2:
		rule.Temperature = fmt.Sprintf("%d.%d", below(2), 1e15+below(9e15))
	default:
		rule.Temperature = fmt.Sprintf("%de-2", 1+below(200))
	}
	if below(2) == 0 {
		rule.TopP = fmt.Sprintf("%de-2", 1+below(100))
	}
	if below(2) == 0 {
		rule.TopK = int(1 + below(count+1))
	}
	if below(4) == 0 {
		rule.MinP = fmt.Sprintf("%de-%d", below(101), 2+below(3))
	}
	return logprobs, rule
}

func TestCorpusDigest(t *testing.T) {
	data, err := os.ReadFile(testData + "corpus_digests.json")
	if err != nil {
		t.Fatal(err)
	}
	var pinned map[int]string
	if err := json.Unmarshal(data, &pinned); err != nil {
		t.Fatal(err)
	}
	count := 1_000_000
	if testing.Short() {
		count = 20_000
	}

	hash := sha256.New()
	var line []byte
	for index := 0; index < count; index++ {
		logprobs, rule := corpusPosition(index)
		weights, err := detsample.LogprobsToWeights(logprobs, rule)
		if err != nil {
			t.Fatalf("position %d: %v", index, err)
		}
		rng := detsample.NewSha256CounterRNG(detsample.PositionSeed("corpus", index))
		drawn, err := detsample.DecimalSampleFromLogprobs(logprobs, rng, rule)
		if err != nil {
			t.Fatalf("position %d: %v", index, err)
		}
		kept := make([]string, 0, len(weights))
		for token := range weights {
			kept = append(kept, token)
		}
		sort.Strings(kept)
		line = append(line[:0], drawn...)
		for _, token := range kept {
			line = strconv.AppendInt(append(append(append(line, ' '), token...), ':'), weights[token], 10)
		}
		hash.Write(append(line, '\n'))
	}
	if got := hex.EncodeToString(hash.Sum(nil)); got != pinned[count] {
		t.Errorf("the digest of %d positions is %s, want %s", count, got, pinned[count])
	}
}
