// SPDX-License-Identifier: Apache-2.0

//go:build unix

package detsample_test

import (
	"encoding/json"
	"fmt"
	"math/rand"
	"strconv"
	"syscall"
	"testing"

	"detsample"
)

// Enough different positions that the processor cannot learn their branches.
const benchmarkPositions = 1000

type workload struct {
	name    string
	entries int
	lowest  int // token id
	rule    detsample.Rule
	logprob func(*rand.Rand) string
}

func sixDecimals(r *rand.Rand) string { return fmt.Sprintf("%.6f", -12*r.Float64()) }

var workloads = []workload{
	{"64 entries", 64, 0, detsample.Rule{Temperature: "0.7", TopK: 64}, sixDecimals},
	{"64 entries, all filters", 64, 0, detsample.Rule{Temperature: "0.7", TopK: 50, TopP: "0.95", MinP: "0.001"}, sixDecimals},
	{"64 entries at -9999", 64, 0, detsample.Rule{Temperature: "0.1", TopK: 64},
		func(r *rand.Rand) string { return strconv.Itoa(-9999 * r.Intn(2)) }},
	{"256 longest entries, all filters", 256, 1e9, detsample.Rule{
		Temperature: "0.712345678901234567890123456789", TopK: 255,
		TopP: "0.999999999999999999999999999999", MinP: "1.23456789012345678901234567e-99",
	}, func(r *rand.Rand) string {
		return fmt.Sprintf("-%d.%015d%014d", r.Intn(8), r.Int63n(1e15), r.Int63n(1e14))
	}},
}

func (w workload) honestPositions(b *testing.B, baseSeed string) []detsample.Position {
	r := rand.New(rand.NewSource(1))
	positions := make([]detsample.Position, benchmarkPositions)
	for i := range positions {
		logprobs := map[string]string{}
		for len(logprobs) < w.entries {
			logprobs[strconv.Itoa(w.lowest+r.Intn(150_000))] = w.logprob(r)
		}
		rng := detsample.NewSha256CounterRNG(detsample.PositionSeed(baseSeed, i))
		token, err := detsample.DecimalSampleFromLogprobs(logprobs, rng, w.rule)
		if err != nil {
			b.Fatal(err)
		}
		positions[i] = detsample.Position{Token: token, Logprobs: logprobs}
	}
	return positions
}

// runTimed reports processor time, which a busy machine changes less than the clock.
func runTimed(b *testing.B, name string, replay func(*testing.B)) {
	microseconds := func() float64 {
		var usage syscall.Rusage
		syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
		return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e3
	}
	b.Run(name, func(b *testing.B) {
		start := microseconds()
		for i := 0; i < b.N; i++ {
			replay(b)
		}
		b.ReportMetric((microseconds()-start)/float64(b.N*benchmarkPositions), "cpu-µs/position")
	})
}

func BenchmarkVerifySequence(b *testing.B) {
	for _, w := range workloads {
		positions := w.honestPositions(b, "s")
		params := detsample.Params{Rule: w.rule, ContractVersion: detsample.Contract10, SeedDomain: detsample.SeedDomain}
		runTimed(b, w.name, func(b *testing.B) {
			if result := detsample.VerifySequence(positions, "s", params); result.NHonest != len(positions) {
				b.Fatal(result)
			}
		})
	}
}

// BenchmarkValidate sets the whole validation beside what encoding/json takes
// only to decode the same body.
func BenchmarkValidate(b *testing.B) {
	type object = map[string]any
	baseSeed, _ := detsample.DeriveChainBoundSeed(0, "id")
	var positions []object
	for _, p := range workloads[0].honestPositions(b, baseSeed) {
		positions = append(positions, object{"token": p.Token, "logprobs": p.Logprobs})
	}
	body, _ := json.Marshal(object{
		"request": object{"inference_id": "id"},
		"response": object{
			"usage": object{"prompt_tokens": 1, "completion_tokens": len(positions)},
			"choices": []object{{"finish_reason": "stop", "artifact": object{
				"contract_version": detsample.Contract10, "seed_domain": detsample.SeedDomain,
				"inference_id": "id", "seed": "0", "model": "m", "prompt_sha256": "",
				"sampling": object{"temperature": "0.7", "top_k": 64}, "positions": positions,
			}}},
		},
	})
	runTimed(b, "Validate", func(b *testing.B) {
		if result, err := detsample.Validate(body, nil); result.Verdict != detsample.Honest {
			b.Fatal(result, err)
		}
	})
	runTimed(b, "json.Unmarshal", func(b *testing.B) {
		if err := json.Unmarshal(body, new(any)); err != nil {
			b.Fatal(err)
		}
	})
}
