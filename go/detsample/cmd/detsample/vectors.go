// SPDX-License-Identifier: Apache-2.0

package main

import (
	"encoding/hex"
	"encoding/json"
	"strconv"

	"detsample"
	"detsample/internal/secp256k1"
)

// refused stands for an error, in what is compared.
const refused = "an error"

// vectorFile has the schema that docs/reference/contract.md describes.
type vectorFile struct {
	ContractVersion string `json:"contract_version"`
	Decimal         *struct {
		Prec     int
		Rounding string
	}
	WeightScale  *int `json:"weight_scale"`
	RNGReference *struct {
		Seed     string
		FirstU64 []uint64 `json:"first_u64"`
	} `json:"rng_reference"`
	FloatToString []struct{ Description, Repr string } `json:"float_to_string"`
	Uint64Below   struct {
		Seed  string
		Count int
		Cases []struct {
			N     uint64
			Draws []uint64
		}
	} `json:"uint64_below"`
	SeedDerivation   *seedVectors      `json:"seed_derivation"`
	CategoricalCases []categoricalCase `json:"categorical_cases"`
	Cases            []weightCase
	SequenceCases    []sequenceCase `json:"sequence_cases"`
	DistanceCases    []struct {
		Name                string
		Executor, Validator []map[string]float64
		ExpectedMAE         float64 `json:"expected_mae"`
	} `json:"distance_cases"`
	StockSeeds    []stockSeedCase  `json:"stock_seeds"`
	ChoiceSeeds   []choiceSeedCase `json:"choice_seeds"`
	DigestCases   []digestCase     `json:"digest_cases"`
	DocumentCases []documentCase   `json:"document_cases"`
}

func (f *vectorFile) run(t *tally) {
	if f.Decimal != nil {
		t.compare("decimal", "context", []any{10, "ROUND_HALF_EVEN"}, []any{f.Decimal.Prec, f.Decimal.Rounding})
	}
	if f.WeightScale != nil {
		t.compare("weight_scale", "scale", detsample.WeightScale, *f.WeightScale)
	}
	if c := f.RNGReference; c != nil {
		rng, draws := detsample.NewSha256CounterRNG(c.Seed), make([]uint64, len(c.FirstU64))
		for i := range draws {
			draws[i] = rng.NextU64()
		}
		t.compare("rng_reference", c.Seed, draws, c.FirstU64)
	}
	for _, c := range f.FloatToString {
		value, err := strconv.ParseFloat(c.Repr, 64)
		t.compare("float_to_string", c.Description, orRefused(detsample.FloatToDecimal(value), err), c.Repr)
	}
	for _, c := range f.Uint64Below.Cases {
		rng, draws := detsample.NewSha256CounterRNG(f.Uint64Below.Seed), make([]uint64, len(c.Draws))
		var err error
		for i := range draws {
			draws[i], err = detsample.Uint64Below(rng, c.N)
		}
		t.compare("uint64_below", strconv.FormatUint(c.N, 10), orRefused(draws, err), c.Draws)
	}
	if f.SeedDerivation != nil {
		f.SeedDerivation.run(t)
	}
	for _, c := range f.DistanceCases {
		t.compare("distance_cases", c.Name, detsample.MAEDistance(c.Executor, c.Validator), c.ExpectedMAE)
	}
	runAll(t, f.StockSeeds)
	runAll(t, f.ChoiceSeeds)
	runAll(t, f.CategoricalCases)
	runAll(t, f.Cases)
	runAll(t, f.SequenceCases)
	runAll(t, f.DigestCases)
	runAll(t, f.DocumentCases)
}

func runAll[Case interface{ run(*tally) }](t *tally, cases []Case) {
	for _, c := range cases {
		c.run(t)
	}
}

func orRefused(value any, err error) any {
	if err != nil {
		return refused
	}
	return value
}

// expected reads a null as "this must be an error".
func expected[T any](value *T) any {
	if value == nil {
		return refused
	}
	return *value
}

type seedVectors struct {
	DomainTag string `json:"domain_tag"`
	Accept    []struct {
		UserSeed     int64  `json:"user_seed"`
		InferenceID  string `json:"inference_id"`
		ExpectedSeed string `json:"expected_seed"`
	}
	RejectInferenceID []struct {
		InferenceID string `json:"inference_id"`
		Reason      string
	} `json:"reject_inference_id"`
}

func (v *seedVectors) run(t *tally) {
	t.compare("seed_derivation", "domain_tag", detsample.SeedDomain, v.DomainTag)
	for _, c := range v.Accept {
		got := orRefused(detsample.DeriveChainBoundSeed(c.UserSeed, c.InferenceID))
		t.compare("seed_derivation", c.InferenceID, got, c.ExpectedSeed)
	}
	for _, c := range v.RejectInferenceID {
		t.compare("seed_derivation", c.Reason, orRefused(detsample.DeriveChainBoundSeed(0, c.InferenceID)), refused)
	}
}

type stockSeedCase struct {
	UserSeed     int64  `json:"user_seed"`
	InferenceID  string `json:"inference_id"`
	ExpectedSeed int64  `json:"expected_seed"`
}

func (c stockSeedCase) run(t *tally) {
	got := orRefused(detsample.DeriveStockSeed(c.UserSeed, c.InferenceID))
	t.compare("stock_seeds", c.InferenceID, got, c.ExpectedSeed)
}

type choiceSeedCase struct {
	BaseSeed       string `json:"base_seed"`
	Index          int
	ExpectedDomain string `json:"expected_domain"`
	ExpectedSeed   string `json:"expected_seed"`
}

func (c choiceSeedCase) run(t *tally) {
	got := []string{detsample.ChoiceDomain(c.Index), detsample.DeriveChoiceSeed(c.BaseSeed, c.Index)}
	t.compare("choice_seeds", c.Index, got, []string{c.ExpectedDomain, c.ExpectedSeed})
}

type categoricalCase struct {
	Name          string
	Weights       []int64
	Seed          string `json:"seed_str"`
	ExpectedIndex *int   `json:"expected_index"`
}

func (c categoricalCase) run(t *tally) {
	got := orRefused(detsample.SampleCategoricalWeights(c.Weights, detsample.NewSha256CounterRNG(c.Seed)))
	t.compare("categorical_cases", c.Name, got, expected(c.ExpectedIndex))
}

type ruleFields struct {
	Temperature string
	TopP        *string `json:"top_p"`
	TopK        int     `json:"top_k"`
	MinP        *string `json:"min_p"`
}

func (r ruleFields) rule() detsample.Rule {
	return detsample.Rule{Temperature: r.Temperature, TopP: filter(r.TopP), TopK: r.TopK, MinP: filter(r.MinP)}
}

func filter(text *string) string {
	switch {
	case text == nil:
		return ""
	case *text == "": // Malformed in a vector, but "off" in a Rule.
		return "(empty)"
	}
	return *text
}

type weightCase struct {
	ruleFields
	Name              string
	Logprobs          map[string]string
	Seed              string            `json:"seed_str"`
	ExpectedWeights   *map[string]int64 `json:"expected_weights"`
	ExpectedWeightSum *int64            `json:"expected_weight_sum"`
	ExpectedToken     *string           `json:"expected_token"`
}

func (c weightCase) run(t *tally) {
	weights, err := detsample.LogprobsToWeights(c.Logprobs, c.rule())
	var sum int64
	for _, weight := range weights {
		sum += weight
	}
	token := orRefused(detsample.DecimalSampleFromLogprobs(c.Logprobs, detsample.NewSha256CounterRNG(c.Seed), c.rule()))
	t.compare("cases", c.Name,
		[]any{orRefused(weights, err), orRefused(sum, err), token},
		[]any{expected(c.ExpectedWeights), expected(c.ExpectedWeightSum), expected(c.ExpectedToken)})
}

type sequenceCase struct {
	ruleFields
	Name            string
	BaseSeed        string `json:"base_seed"`
	ContractVersion string `json:"contract_version"`
	SeedDomain      string `json:"seed_domain"`
	Greedy          bool
	Positions       []struct {
		Logprobs      map[string]string
		ReportedToken string `json:"reported_token"`
	}
	Expected detsample.ReplayResult
}

func (c sequenceCase) run(t *tally) {
	positions := make([]detsample.Position, len(c.Positions))
	for i, p := range c.Positions {
		positions[i] = detsample.Position{Token: p.ReportedToken, Logprobs: p.Logprobs}
	}
	got := detsample.VerifySequence(positions, c.BaseSeed, detsample.Params{
		Rule: c.rule(), ContractVersion: c.ContractVersion, SeedDomain: c.SeedDomain, Greedy: c.Greedy,
	})
	got.Reason, got.ExpectedToken = "", ""
	t.compare("sequence_cases", c.Name, got, c.Expected)
}

type digestCase struct {
	Name           string
	Response       json.RawMessage
	ExpectedDigest *string `json:"expected_digest"`
}

func (c digestCase) run(t *tally) {
	digest, err := detsample.Digest(c.Response)
	t.compare("digest_cases", c.Name, orRefused(hex.EncodeToString(digest[:]), err), expected(c.ExpectedDigest))
}

// documentCase gives its body as JSON, or in hex where the very bytes matter.
type documentCase struct {
	Name     string
	Body     json.RawMessage
	BodyHex  hexBytes `json:"body_hex"`
	Expected *documentOutcome
}

type documentOutcome struct {
	Verdict detsample.Verdict
	Reason  detsample.Reason
	Fault   detsample.Fault
	Digest  string
	Replay  detsample.ReplayResult
	// Unchecked is left out of a vector if it is empty.
	Unchecked []string
}

type hexBytes []byte

func (b *hexBytes) UnmarshalText(text []byte) (err error) {
	*b, err = hex.DecodeString(string(text))
	return err
}

func (c documentCase) run(t *tally) {
	body := []byte(c.Body)
	if body == nil {
		body = c.BodyHex
	}
	result, err := detsample.Validate(body, secp256k1.Verify)
	got := documentOutcome{Verdict: result.Verdict, Reason: result.Reason, Fault: result.Fault, Digest: result.Digest}
	got.Unchecked = append(got.Unchecked, result.Unchecked()...)
	if result.Replay != nil {
		got.Replay = *result.Replay
		got.Replay.Reason, got.Replay.ExpectedToken = "", ""
	}
	t.compare("document_cases", c.Name, orRefused(got, err), expected(c.Expected))
}
