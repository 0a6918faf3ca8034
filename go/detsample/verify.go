// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"errors"
	"fmt"
)

// Verdict is the outcome of a check.
type Verdict string

// Fraud is only ever said of a draw that was faithfully replayed, or of a plain
// contradiction. Whatever cannot be checked is Inconclusive.
const (
	Honest       Verdict = "honest"
	Fraud        Verdict = "fraud"
	Inconclusive Verdict = "inconclusive"
)

// Params says how an answer was drawn.
type Params struct {
	Rule
	ContractVersion string
	SeedDomain      string
	Greedy          bool
}

// Position is one reported token, and the logprobs it was drawn from.
type Position struct {
	Token    string
	Logprobs map[string]string
}

// ReplayResult is the outcome of a replay. The counts stop at the first fraud.
type ReplayResult struct {
	Verdict       Verdict `json:"verdict"`
	FraudPosition int     `json:"fraud_position"` // -1 without fraud
	NHonest       int     `json:"n_honest"`
	NInconclusive int     `json:"n_inconclusive"`
	// Reason is a sentence on the fraud, or else on the first inconclusive position.
	Reason string `json:"-"`
	// ExpectedToken is what the contract drew at the fraud position, or in VerifyPosition.
	ExpectedToken string `json:"-"`
}

// VerifyPosition replays one draw. The seed is that of the position.
func VerifyPosition(position Position, seed string, params Params) ReplayResult {
	c, err := params.replayContract()
	if err != nil {
		return unreplayable(err)
	}
	return newReplayer(c, params.Rule).verifyMap(position, seed)
}

// VerifySequence replays an answer by Gonka's rule: with no fraud, one honest
// position is enough. A caller who wants every position covered also checks
// NInconclusive, or uses Validate.
func VerifySequence(positions []Position, baseSeed string, params Params) ReplayResult {
	return replaySequence(len(positions), params, func(r *replayer, i int) ReplayResult {
		return r.verifyMap(positions[i], PositionSeed(baseSeed, i))
	})
}

func replaySequence(length int, params Params, verify func(*replayer, int) ReplayResult) ReplayResult {
	total := ReplayResult{Verdict: Inconclusive, FraudPosition: -1}
	c, err := params.replayContract()
	if err == nil && !c.coversSupport(params.Rule) {
		err = fmt.Errorf("contract %s needs top_k or min_p to bound the list", c.version)
	}
	if err == nil && length == 0 {
		err = errors.New("there are no positions")
	}
	if err != nil {
		total.Reason = err.Error()
		return total
	}

	r := newReplayer(c, params.Rule)
	for i := 0; i < length; i++ {
		result := verify(r, i)
		if result.Verdict == Fraud || result.Reason != "" && total.Reason == "" {
			total.Reason = fmt.Sprintf("position %d: %s", i, result.Reason)
		}
		if result.Verdict == Fraud {
			total.Verdict, total.FraudPosition, total.ExpectedToken = Fraud, i, result.ExpectedToken
			return total
		}
		total.NHonest += result.NHonest
		total.NInconclusive += result.NInconclusive
	}
	if total.NHonest > 0 {
		total.Verdict = Honest
	}
	return total
}

// replayContract returns the contract to replay by, or why there can be no replay.
func (p Params) replayContract() (contract, error) {
	c, err := findContract(p.ContractVersion, p.SeedDomain)
	if err == nil && p.Greedy {
		err = errors.New("a greedy answer has no draw to replay")
	}
	return c, err
}

// replayer replays the positions of one answer.
type replayer struct {
	contract contract
	pipeline pipeline
	ruleErr  error
	scratch  []entry
}

func newReplayer(c contract, rule Rule) *replayer {
	r := &replayer{contract: c}
	r.pipeline, r.ruleErr = newPipeline(c.replayRule(rule))
	return r
}

func (r *replayer) verifyMap(position Position, seed string) ReplayResult {
	if len(position.Logprobs) > MaxEntries {
		return unreplayable(errEntryCount)
	}
	if len(position.Logprobs) > cap(r.scratch) {
		r.scratch = make([]entry, 0, len(position.Logprobs))
	}
	return r.verify(position.Token, entriesOf(r.scratch, position.Logprobs), seed)
}

func (r *replayer) verify(token string, entries []entry, seed string) ReplayResult {
	if err := checkIDs(token, entries, r.contract); err != nil {
		return unreplayable(err)
	}
	if r.ruleErr != nil {
		return unreplayable(r.ruleErr)
	}
	expected, err := r.pipeline.draw(entries, NewSha256CounterRNG(seed))
	if err != nil {
		return unreplayable(err)
	}
	if expected == token || expected == Tail && !isListed(token, entries) {
		return ReplayResult{Verdict: Honest, FraudPosition: -1, NHonest: 1, ExpectedToken: expected}
	}
	reason := fmt.Sprintf("the draw gives %s, but %s was reported", expected, token)
	return ReplayResult{Verdict: Fraud, Reason: reason, ExpectedToken: expected}
}

func checkIDs(token string, entries []entry, c contract) error {
	if len(entries) == 0 {
		return errors.New("the position has no logprobs")
	}
	for _, e := range entries {
		if !c.isKey(e.key) {
			return errors.New("a listed token is not a token id")
		}
	}
	if !isTokenID(token) {
		return errors.New("the reported token is not a token id")
	}
	return nil
}

func isListed(token string, entries []entry) bool {
	for _, e := range entries {
		if e.key == token {
			return true
		}
	}
	return false
}

func unreplayable(err error) ReplayResult {
	return ReplayResult{Verdict: Inconclusive, FraudPosition: -1, NInconclusive: 1, Reason: err.Error()}
}
