// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"math"
	"sort"
)

// Stage2MAEFraudThreshold is Gonka's placeholder, and was never calibrated. An
// executor who adapts stays below it, so nothing here decides a verdict by it.
const Stage2MAEFraudThreshold = 0.25

const missingDistance = 10.0

// MAEDistance is the mean, over positions, of the mean absolute difference
// between the executor's logprobs and the validator's.
func MAEDistance(executor, validator []map[string]float64) float64 {
	if len(executor) != len(validator) {
		return missingDistance
	}
	// Nothing is multiplied here, so a compiler has nothing to fuse with the sums.
	total, count := 0.0, 0
	var tokens []string
	for i, claimed := range executor {
		if len(claimed) == 0 {
			continue
		}
		tokens = tokens[:0]
		for token := range claimed {
			tokens = append(tokens, token)
		}
		sort.Strings(tokens)
		distance := 0.0
		for _, token := range tokens {
			if own, ok := validator[i][token]; ok {
				distance += math.Abs(claimed[token] - own)
			} else {
				distance += missingDistance
			}
		}
		total += distance / float64(len(claimed))
		count++
	}
	if count == 0 {
		return 0
	}
	return total / float64(count)
}
