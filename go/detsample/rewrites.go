// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"math"
	"strconv"
)

// asExecuted gives the request to hold the artifact to. It has the executor's value
// wherever a rewrite on the way explains one, and difference is the first such.
func asExecuted(r request, a *artifact) (executed request, difference, err error) {
	if r.profile != "" {
		return r, nil, nil
	}
	note := func(found error) {
		if difference == nil {
			difference = found
		}
	}
	receivedSeed, commits := a.committed("seed")

	isRounded := seedWasRounded(&r, a)
	if a.seed != strconv.FormatInt(r.seed, 10) && (isRounded || commits && receivedSeed == a.seed) {
		found := rewritten("seed")
		if isRounded {
			found = SeedRounded.because("The two seeds differ only by rounding to binary64; one was re-encoded.")
		}
		if seed, _ := strconv.ParseInt(a.seed, 10, 64); strconv.FormatInt(seed, 10) == a.seed {
			r.seed = seed
			r = r.ofChoice(r.choice)
			note(found)
		} else if isRounded {
			return r, nil, found
		}
	}

	// A gateway may serve n choices by as many requests, or take one out of several.
	if n, _ := a.committed("n"); a.choice != r.choice && (r.n == 1 || n != strconv.Itoa(r.n)) {
		r = r.ofChoice(a.choice)
		note(rewritten("n"))
	}

	sampling, declared := map[string]float64{}, a.declared()
	for name, value := range r.sampling {
		sampling[name] = value
	}
	for _, name := range contradicted(&r, a) {
		isRewritten := float32(sampling[name]) == float32(declared[name])
		if commits {
			text, _ := a.committed(name)
			received, ok := decimalToFloat(text)
			isRewritten = !ok || received != sampling[name]
		}
		if isRewritten {
			delete(sampling, name)
			note(rewritten(name))
		}
	}
	r.sampling = sampling

	limit, _ := a.committed("max_tokens")
	if commits && float64(len(a.positions)) > r.maxTokens && limit != integerText(r.maxTokens) {
		r.maxTokens = math.Inf(1)
		note(rewritten("max_tokens"))
	}
	return r, difference, nil
}

// committed gives a part of the request that the executor says it got.
func (a *artifact) committed(part string) (value string, ok bool) {
	for _, e := range a.setup {
		if e.key == "request."+part {
			return e.value, true
		}
	}
	return "", false
}

func rewritten(part string) error {
	return RequestDiffers.because("The request that the executor says it got differs from this one in `%s`.", part)
}

// A tool that holds JSON numbers as binary64 changes a seed above 2^53.
func seedWasRounded(r *request, a *artifact) bool {
	seed, ok := decimalToFloat(a.seed)
	return math.Abs(float64(r.seed)) >= 1<<53 && ok && seed == float64(r.seed)
}

// contradicted names the request's sampling values that are not the artifact's.
func contradicted(r *request, a *artifact) (names []string) {
	declared := a.declared()
	for _, field := range samplingFields {
		name := field.name
		moot := declared["temperature"] == 0 && (name == "top_k" || name == "top_p" || name == "min_p")
		if sent, set := r.sampling[name]; set && !moot && sent != declared[name] {
			names = append(names, name)
		}
	}
	return names
}
