// SPDX-License-Identifier: Apache-2.0

// Package detsample replays the sampling of a verifiable answer, with no model.
//
// Validate gives the Stage 1 verdict on a request and its response, exactly as
// the Python validator does. VerifySequence and the functions below it are the
// sampling contract itself, versions 1.0.0 and 1.1.0. Everything is safe for
// concurrent use, except a single Sha256CounterRNG.
//
// See docs/reference/go.md for use and docs/reference/contract.md for the specification.
package detsample

import (
	"errors"
	"math"
	"strconv"
	"strings"

	"detsample/internal/decimal"
)

// The constants of the contract.
const (
	Contract10  = "1.0.0"
	Contract11  = "1.1.0"
	SeedDomain  = "gonka-deterministic-sampling-v1"
	WeightScale = 65536
	// MaxEntries is the most logprobs that one position may list.
	MaxEntries = 256
	// Tail is the key that stands for all unlisted tokens under Contract11.
	Tail = "tail"
)

// Rule is a temperature and its filters, as contract decimals. A filter is off
// when it is empty, and TopK when it is not above 0.
type Rule struct {
	Temperature string
	TopP        string
	TopK        int
	MinP        string
}

// contract is one version of the sampling contract, with its rules. No other
// file compares a version: it asks a contract what holds.
type contract struct {
	version string
	// One entry, Tail, may stand for all the kept tokens that are not listed.
	hasTail bool
	// The executor applies the filters before it lists, so the replay does not.
	isPrefiltered bool
}

var contracts = []contract{
	{version: Contract10},
	{version: Contract11, hasTail: true, isPrefiltered: true},
}

func findContract(version, seedDomain string) (contract, error) {
	for _, c := range contracts {
		if c.version != version {
			continue
		}
		if seedDomain != SeedDomain {
			return contract{}, errors.New("the seed domain is unknown")
		}
		return c, nil
	}
	return contract{}, errors.New("the contract version is unknown")
}

// isKey says whether a position's listing may have this key.
func (c contract) isKey(key string) bool {
	return isTokenID(key) || c.hasTail && key == Tail
}

// coversSupport says whether a listing can stand for every token that the rule
// keeps. With no tail, that takes top_k or min_p.
func (c contract) coversSupport(rule Rule) bool {
	minP, _ := decimal.Parse(rule.MinP)
	return c.hasTail || rule.TopK > 0 || minP.Positive()
}

// replayRule is what is left of the request's rule to apply to a listing.
func (c contract) replayRule(rule Rule) Rule {
	if c.isPrefiltered {
		return Rule{Temperature: rule.Temperature}
	}
	return rule
}

// FloatToDecimal writes a float as the contract does: like Python's repr.
func FloatToDecimal(f float64) string {
	if math.IsInf(f, 0) || math.IsNaN(f) {
		return strings.ToLower(strings.TrimPrefix(strconv.FormatFloat(f, 'g', -1, 64), "+"))
	}
	if size := math.Abs(f); size != 0 && (size < 1e-4 || size >= 1e16) {
		return strconv.FormatFloat(f, 'e', -1, 64)
	}
	text := strconv.FormatFloat(f, 'f', -1, 64)
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	return text
}

func isTokenID(text string) bool {
	if text == "" || len(text) > 10 || text[0] == '0' && len(text) > 1 {
		return false
	}
	for i := 0; i < len(text); i++ {
		if text[i]-'0' > 9 {
			return false
		}
	}
	return true
}
