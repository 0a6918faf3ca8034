// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"regexp"
	"sort"
	"strconv"
	"strings"
)

// MaxChoices is the largest n that Validate accepts.
const MaxChoices = 1024

var laterChoice = regexp.MustCompile(`^vllm-choice-seed-v1/([1-9][0-9]{0,3})$`)

// ChoiceDomain returns the seed_domain in the artifact of one of a request's choices.
func ChoiceDomain(index int) string {
	if index == 0 {
		return SeedDomain
	}
	return "vllm-choice-seed-v1/" + strconv.Itoa(index)
}

// DeriveChoiceSeed returns the base seed of one choice. The first keeps the request's.
func DeriveChoiceSeed(baseSeed string, index int) string {
	if index == 0 {
		return baseSeed
	}
	sum := sha256.Sum256([]byte(ChoiceDomain(index) + "\n" + baseSeed))
	return hex.EncodeToString(sum[:])
}

func choiceOf(domain string) (index int, isKnown bool) {
	if found := laterChoice.FindStringSubmatch(domain); found != nil {
		index, _ = strconv.Atoi(found[1])
		return index, true
	}
	return 0, domain == SeedDomain
}

func (r request) ofChoice(index int) request {
	first, _ := DeriveChainBoundSeed(r.seed, r.inferenceID) // The id has passed before.
	r.choice, r.baseSeed = index, DeriveChoiceSeed(first, index)
	return r
}

// Choices returns the result of each choice if n is above 1. The other fields, but for
// Digest and Unchecked, are then those of the first of the gravest.
func (r Result) Choices() []Result {
	if r.choices == nil {
		return nil
	}
	return *r.choices
}

func joinResults(digest string, results []Result) Result {
	mildness := map[Fault]int{FaultExecutor: 1, FaultUnknown: 2, FaultValidator: 3, "": 4}
	rank := func(r Result) int {
		if r.Verdict == Fraud {
			return 0
		}
		return mildness[r.Fault]
	}
	index, paths := 0, []string{}
	for i, result := range results {
		if rank(result) < rank(results[index]) {
			index = i
		}
		for _, path := range result.Unchecked() {
			if !contains(paths, path) {
				paths = append(paths, path)
			}
		}
	}
	sort.Strings(paths)
	worst := results[index]
	if worst.Detail != "" {
		worst.Detail = fmt.Sprintf("Choice %d: %s", index, worst.Detail)
	}
	worst.Digest, worst.unchecked, worst.choices = digest, strings.Join(paths, " "), &results
	return worst
}
