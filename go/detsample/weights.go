// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"errors"
	"fmt"

	"detsample/internal/decimal"
)

const minusInfinity = "-inf"

var (
	errEntryCount = fmt.Errorf("a position must have 1 to %d entries", MaxEntries)
	errLogprob    = errors.New("a logprob is not a well-formed decimal")
	errAllMasked  = errors.New("every logprob is -inf")
)

// LogprobsToWeights returns the tokens that the rule keeps, with weights that
// sum to WeightScale.
func LogprobsToWeights(logprobs map[string]string, rule Rule) (map[string]int64, error) {
	entries, p, err := prepare(logprobs, rule)
	if err != nil {
		return nil, err
	}
	var table weightTable
	if err := p.weigh(entries, &table); err != nil {
		return nil, err
	}
	weights := make(map[string]int64, len(entries))
	for i, e := range entries {
		if !table.dropped[i] {
			weights[e.key] = table.weights[i]
		}
	}
	return weights, nil
}

// DecimalSampleFromLogprobs returns the token that the contract draws.
func DecimalSampleFromLogprobs(logprobs map[string]string, rng *Sha256CounterRNG, rule Rule) (string, error) {
	entries, p, err := prepare(logprobs, rule)
	if err != nil {
		return "", err
	}
	return p.draw(entries, rng)
}

func prepare(logprobs map[string]string, rule Rule) ([]entry, pipeline, error) {
	if len(logprobs) == 0 || len(logprobs) > MaxEntries {
		return nil, pipeline{}, errEntryCount
	}
	p, err := newPipeline(rule)
	return entriesOf(make([]entry, 0, len(logprobs)), logprobs), p, err
}

// pipeline is a parsed Rule. A filter that is off is nil, or 0.
type pipeline struct {
	temperature decimal.Operand
	topK        int
	topP, minP  *decimal.Operand
}

// weightTable has one slot for each entry of a position.
type weightTable struct {
	probs   [MaxEntries]decimal.Decimal
	dropped [MaxEntries]bool
	weights [MaxEntries]int64
}

func newPipeline(rule Rule) (p pipeline, err error) {
	if p.temperature, _ = decimal.Parse(rule.Temperature); !p.temperature.Positive() {
		return p, errors.New("temperature must be a decimal above 0")
	}
	if rule.TopK > 0 {
		p.topK = rule.TopK
	}
	if p.topP, err = parseFilter(rule.TopP, "top_p"); err != nil {
		return p, err
	}
	p.minP, err = parseFilter(rule.MinP, "min_p")
	return p, err
}

func parseFilter(text, name string) (*decimal.Operand, error) {
	if text == "" {
		return nil, nil
	}
	value, ok := decimal.Parse(text)
	if !ok {
		return nil, fmt.Errorf("%s is not a well-formed decimal", name)
	}
	return &value, nil
}

func (p *pipeline) draw(entries []entry, rng *Sha256CounterRNG) (string, error) {
	var table weightTable
	if err := p.weigh(entries, &table); err != nil {
		return "", err
	}
	index, err := SampleCategoricalWeights(table.weights[:len(entries)], rng)
	return entries[index].key, err
}

// weigh fills an empty table from 1 to MaxEntries sorted entries.
func (p *pipeline) weigh(entries []entry, table *weightTable) error {
	probs, dropped := table.probs[:len(entries)], table.dropped[:len(entries)]
	if err := p.softmax(entries, probs); err != nil {
		return err
	}
	p.keepTop(probs, dropped)
	p.keepLikely(probs, dropped)

	var keptMass decimal.Decimal
	for i, prob := range probs {
		if !dropped[i] {
			keptMass = keptMass.Add(prob)
		}
	}
	heaviest, residue := 0, int64(WeightScale)
	for i, prob := range probs {
		if !dropped[i] {
			table.weights[i] = prob.Div(keptMass).Quantize(WeightScale)
			residue -= table.weights[i]
			if table.weights[i] >= table.weights[heaviest] {
				heaviest = i
			}
		}
	}
	table.weights[heaviest] += residue
	return nil
}

func (p *pipeline) softmax(entries []entry, probs []decimal.Decimal) error {
	highest := -1
	for i, e := range entries {
		if e.value == minusInfinity {
			continue
		}
		logprob, ok := decimal.Parse(e.value)
		if !ok {
			return errLogprob
		}
		probs[i] = logprob.Div(p.temperature)
		if highest < 0 || probs[highest].Less(probs[i]) {
			highest = i
		}
	}
	if highest < 0 {
		return errAllMasked
	}
	shift := probs[highest]
	for i, e := range entries {
		if e.value != minusInfinity {
			probs[i] = probs[i].Sub(shift).Exp()
		}
	}
	var total decimal.Decimal
	for _, prob := range probs {
		total = total.Add(prob)
	}
	for i := range probs {
		probs[i] = probs[i].Div(total)
	}
	return nil
}

// keepTop applies top_k and top_p.
func (p *pipeline) keepTop(probs []decimal.Decimal, dropped []bool) {
	kept := len(probs)
	if p.topK > 0 {
		kept = atMost(p.topK, kept)
	}
	if kept == len(probs) && p.topP == nil {
		return
	}
	var buffer [MaxEntries]uint64
	byProbability := buffer[:len(probs)]
	for i, prob := range probs {
		byProbability[i] = ^prob.Rank()<<indexBits | uint64(i)
	}
	sortKeys(byProbability)

	if p.topP != nil {
		var mass decimal.Decimal
		for count, key := range byProbability[:kept] {
			if mass = mass.Add(probs[uint8(key)]); p.topP.AtMost(mass) {
				kept = count + 1
				break
			}
		}
	}
	for _, key := range byProbability[kept:] {
		dropped[uint8(key)] = true
	}
}

// keepLikely applies min_p. The first of the most likely tokens always stays.
func (p *pipeline) keepLikely(probs []decimal.Decimal, dropped []bool) {
	if p.minP == nil {
		return
	}
	best := 0
	for i, prob := range probs {
		if probs[best].Less(prob) {
			best = i
		}
	}
	floor := p.minP.Mul(probs[best])
	for i, prob := range probs {
		if i != best && prob.Less(floor) {
			dropped[i] = true
		}
	}
}
