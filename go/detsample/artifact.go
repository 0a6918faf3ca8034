// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"sort"
	"strconv"

	"detsample/internal/jsondoc"
)

// MaxPositions is the most positions that Validate accepts in one answer.
const MaxPositions = 1 << 18

// artifact has the right shape. Whether its values hold is for the replay to say.
type artifact struct {
	contract contract
	choice   int // whose stream of numbers it says that it was drawn from

	seedDomain, inferenceID, seed, model, promptSHA256 string

	sampling  []entry // the samplingFields that are not null, as decimals
	setup     []entry
	positions []sortedPosition
}

// sortedPosition is a Position with its listing in the contract's order.
type sortedPosition struct {
	token   string
	listing []entry
}

// readArtifact takes the positions apart from the header, as a stream sends them.
func readArtifact(header jsondoc.Value, positions []jsondoc.Value) (a artifact, err error) {
	if header.IsNull() {
		return a, MissingEvidence.because("The response has no artifact.")
	}
	if header.Kind() != jsondoc.Object {
		return a, MalformedEvidence.because("The artifact is not an object.")
	}
	// Before the shape, which another contract is free to change.
	a.seedDomain = header.Get("seed_domain").Text()
	var isKnown bool
	a.choice, isKnown = choiceOf(a.seedDomain)
	if a.contract, err = findContract(header.Get("contract_version").Text(), SeedDomain); err != nil || !isKnown {
		return a, UnknownContract.because("The contract version or seed domain is unknown.")
	}
	for _, field := range []struct {
		name string
		text *string
	}{
		{"inference_id", &a.inferenceID}, {"seed", &a.seed},
		{"model", &a.model}, {"prompt_sha256", &a.promptSHA256},
	} {
		value := header.Get(field.name)
		if value.Kind() != jsondoc.String {
			return a, MalformedEvidence.because("The artifact's `%s` is not a string.", field.name)
		}
		*field.text = value.Text()
	}
	if a.sampling, err = readDeclaredSampling(header.Get("sampling")); err != nil {
		return a, err
	}
	var ok bool
	if a.setup, ok = readStrings(header.Get("setup")); !ok {
		return a, notStrings("`setup`")
	}
	if list := header.Get("positions"); !list.IsNull() && list.Kind() != jsondoc.Array {
		return a, MalformedEvidence.because("The artifact's `positions` is not a list.")
	}
	a.positions, err = readPositions(positions)
	return a, err
}

func readDeclaredSampling(sampling jsondoc.Value) (entries []entry, err error) {
	if sampling.Get("temperature").IsNull() {
		return nil, MalformedEvidence.because("The artifact has no `sampling.temperature`.")
	}
	for _, field := range samplingFields {
		value := sampling.Get(field.name)
		if value.IsNull() {
			continue
		}
		text := value.Text()
		if field.name == "top_k" {
			text = integerText(value.Float())
		}
		if number, ok := decimalToFloat(text); !ok || number < field.lowest || number > field.highest {
			return nil, MalformedEvidence.because("The artifact's `sampling.%s` is not a valid value.", field.name)
		}
		entries = append(entries, entry{field.name, text})
	}
	sort.Slice(entries, func(i, j int) bool { return entries[i].key < entries[j].key })
	return entries, nil
}

func integerText(f float64) string {
	switch {
	case !isInteger(f):
		return ""
	case f == 0:
		return "0" // and not "-0"
	}
	return strconv.FormatFloat(f, 'f', 0, 64)
}

func readPositions(positions []jsondoc.Value) ([]sortedPosition, error) {
	if len(positions) == 0 {
		return nil, MissingEvidence.because("The artifact has no positions.")
	}
	if len(positions) > MaxPositions {
		return nil, &LimitError{Limit: MaxPositions, Unit: "positions"}
	}
	sorted := make([]sortedPosition, len(positions))
	for i, position := range positions {
		token := position.Get("token")
		if token.Kind() != jsondoc.String {
			return nil, MalformedEvidence.because("Position %d has no `token` string.", i)
		}
		listing, ok := readStrings(position.Get("logprobs"))
		if !ok {
			return nil, notStrings("Position " + strconv.Itoa(i))
		}
		sorted[i] = sortedPosition{token.Text(), listing}
	}
	return sorted, nil
}

// readStrings reads null, or an object of at most MaxEntries strings, in order.
func readStrings(object jsondoc.Value) (entries []entry, ok bool) {
	if object.Kind() != jsondoc.Object {
		return nil, object.IsNull()
	}
	var buffer [MaxEntries]entry
	written, plain := buffer[:0], true
	object.Members(func(name string, value jsondoc.Value) bool {
		if plain = value.Kind() == jsondoc.String && len(written) < MaxEntries; plain {
			written = append(written, entry{name, value.Text()})
		}
		return plain
	})
	entries = appendSorted(make([]entry, 0, len(written)), written)
	for i := 1; plain && i < len(entries); i++ {
		plain = entries[i-1].key != entries[i].key
	}
	if plain {
		return entries, true
	}
	return readRepeatedStrings(object)
}

// readRepeatedStrings allows for a name that comes again with another value.
func readRepeatedStrings(object jsondoc.Value) (entries []entry, ok bool) {
	last := map[string]jsondoc.Value{}
	object.Members(func(name string, value jsondoc.Value) bool {
		last[name] = value
		return len(last) <= MaxEntries
	})
	for name, value := range last {
		if value.Kind() != jsondoc.String || len(last) > MaxEntries {
			return nil, false
		}
		entries = append(entries, entry{name, value.Text()})
	}
	return appendSorted(nil, entries), true
}

func notStrings(name string) error {
	return MalformedEvidence.because("%s must map at most %d strings to strings.", name, MaxEntries)
}

// declared returns every sampling value, with those that are null turned off.
func (a *artifact) declared() map[string]float64 {
	values := map[string]float64{}
	for _, field := range samplingFields {
		values[field.name] = field.off
	}
	for _, e := range a.sampling {
		values[e.key], _ = decimalToFloat(e.value)
	}
	if values["top_k"] < 0 {
		values["top_k"] = 0
	}
	return values
}
