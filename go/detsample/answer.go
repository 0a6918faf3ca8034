// SPDX-License-Identifier: Apache-2.0

package detsample

import "detsample/internal/jsondoc"

// answer is the untrusted half of a validation: a response, or its chunks.
type answer struct {
	artifact artifact
	message
	finishReason string
	usage        usage

	// The digest leaves out the rest.
	survey
	isStream              bool
	numChunks, numChoices int
}

type usage struct{ prompt, completion, total int64 }

// noWholeArtifact may be a stream that a client has joined, which keeps the first
// piece of its artifact at most.
type noWholeArtifact struct {
	error
	looksJoined bool
}

func (n noWholeArtifact) Unwrap() error { return n.error }

// answerReader keeps the first error. After it, what is read does not matter.
type answerReader struct {
	answer
	err error
}

// readAnswers gives one answer for each of n choices.
func readAnswers(response jsondoc.Value, from route, n int) ([]*answer, error) {
	whole := answerReader{answer: answer{survey: newSurvey()}}
	parts, items := whole.reshape(response, from, n)
	if whole.err != nil {
		return nil, whole.err
	}
	answers := make([]*answer, len(parts))
	for i, part := range parts {
		r := answerReader{answer: answer{survey: newSurvey()}}
		r.doubt = whole.doubt
		for path := range whole.unchecked {
			r.unchecked[path] = true
		}
		if part.isStream {
			r.readStream(part.values)
		} else {
			r.readWhole(part.values[0])
		}
		if r.err != nil {
			return nil, r.err
		}
		if items != nil {
			r.message = *items
		}
		answers[i] = &r.answer
	}
	return answers, nil
}

func (r *answerReader) fail(reason Reason, format string, args ...any) {
	if r.err == nil {
		r.err = reason.because(format, args...)
	}
}

func (r *answerReader) readWhole(response jsondoc.Value) {
	r.numChunks, r.numChoices = 1, 1
	r.surveyObject(response, completionFields, "")
	choice := r.onlyChoice(response)
	if choice.IsNull() {
		r.fail(MalformedResponse, "The response has no choice.")
	}
	if r.err != nil {
		return
	}
	header, offset := evidence(choice)
	if r.artifact, r.err = readArtifact(header, header.Get("positions").Items()); header.IsNull() {
		// The openai client's stream helper adds parsed.
		r.err = noWholeArtifact{r.err, choice.Get("message").Get("parsed").Exists()}
	}
	counts := response.Get("usage")
	isPiece := !offset.IsNull() && (counts.IsNull() || r.readUsage(counts).completion > int64(len(r.artifact.positions)))
	if isPiece && r.err == nil {
		r.err = noWholeArtifact{MissingEvidence.because("The response has only a piece of an artifact."), true}
	}
	r.finishReason = r.field(choice, "finish_reason", jsondoc.String).Text()
	if r.finishReason == "" {
		r.fail(MalformedResponse, "The response has no `finish_reason`.")
	}
	r.message = r.joinDeltas([]jsondoc.Value{r.field(choice, "message", jsondoc.Object)}, false)
	r.usage = r.readUsage(counts)
}

func (r *answerReader) readStream(chunks []jsondoc.Value) {
	var choices, usages []jsondoc.Value
	for _, chunk := range chunks {
		r.surveyObject(chunk, chunkFields, "")
		if choice := r.onlyChoice(chunk); !choice.IsNull() {
			choices = append(choices, choice)
		}
		if usage := chunk.Get("usage"); !usage.IsNull() {
			usages = append(usages, usage)
		}
	}
	r.isStream, r.numChunks, r.numChoices = true, len(chunks), len(choices)

	var header, last, piece, offset jsondoc.Value
	var deltas, positions []jsondoc.Value
	for ; len(choices) > 0 && r.finishReason == "" && r.err == nil; choices = choices[1:] {
		r.finishReason = r.field(choices[0], "finish_reason", jsondoc.String).Text()
		deltas = append(deltas, r.field(choices[0], "delta", jsondoc.Object))
		if piece, offset = evidence(choices[0]); piece.IsNull() {
			continue
		}
		r.checkObject(piece, "A piece of the artifact")
		inPlace := offset.IsNull() || offset.Float() == float64(len(positions))
		if !inPlace || hasHeader(piece) != header.IsNull() {
			r.fail(IncompleteStream, "A chunk is missing, repeated or out of order.")
		}
		if header.IsNull() {
			header = piece
		}
		last = piece
		positions = append(positions, r.field(piece, "positions", jsondoc.Array).Items()...)
	}
	if r.finishReason == "" {
		r.fail(IncompleteStream, "The stream ends without a `finish_reason`.")
	}
	r.checkPadding(choices)
	if r.err == nil {
		r.artifact, r.err = readArtifact(header, positions)
	}
	if len(usages) == 0 && !last.Get("prompt_tokens").IsNull() {
		prompt, completion := r.count(last, "prompt_tokens"), int64(len(positions))
		r.usage = usage{prompt, completion, prompt + completion}
	} else {
		r.readLastUsage(usages)
	}
	// Without a piece in the last chunk, no offset would show that one was lost.
	if piece.IsNull() && r.usage.completion > int64(len(positions)) {
		r.fail(IncompleteStream, "The stream's last positions are missing.")
	}
	r.message = r.joinDeltas(deltas, true)
}

// After the finish, a gateway may put an empty choice in the chunk of usage.
func (r *answerReader) checkPadding(choices []jsondoc.Value) {
	for _, choice := range choices {
		if piece, _ := evidence(choice); !piece.IsNull() {
			r.fail(IncompleteStream, "A chunk follows the one that ends the stream.")
		}
	}
	for _, choice := range choices {
		reason := r.field(choice, "finish_reason", jsondoc.String).Text()
		m := r.joinDeltas([]jsondoc.Value{r.field(choice, "delta", jsondoc.Object)}, true)
		if len(m.content)+len(m.reasoning)+len(m.toolCalls) > 0 || reason != "" && reason != r.finishReason {
			r.doubtThat("The message goes on after its `finish_reason`.")
		}
	}
}

func evidence(choice jsondoc.Value) (artifact, offset jsondoc.Value) {
	if choice.Get("artifact").IsNull() {
		choice = choice.Get(moved)
	}
	return choice.Get("artifact"), choice.Get("artifact_offset")
}

func hasHeader(piece jsondoc.Value) bool { return !piece.Get("contract_version").IsNull() }

func (r *answerReader) onlyChoice(response jsondoc.Value) (choice jsondoc.Value) {
	r.checkObject(response, "A response or chunk")
	choices := r.field(response, "choices", jsondoc.Array).Items()
	if len(choices) > 1 {
		r.fail(MalformedResponse, "`choices` must hold one object.")
	}
	if len(choices) > 0 {
		choice = choices[0]
		r.checkObject(choice, "A choice")
	}
	return choice
}

func (r *answerReader) readLastUsage(usages []jsondoc.Value) {
	if len(usages) == 0 {
		r.fail(IncompleteStream, "The stream has no chunk with `usage`.")
		return
	}
	r.usage = r.readUsage(usages[len(usages)-1])
	finals := map[string]int64{
		"prompt_tokens": r.usage.prompt, "completion_tokens": r.usage.completion, "total_tokens": r.usage.total,
	}
	for name, final := range finals {
		for _, earlier := range usages[:len(usages)-1] {
			value := earlier.Get(name)
			if count := value.Float(); isInteger(count) && 0 <= count && count < float64(final) {
				r.unchecked["earlier_usage"] = true
			} else if !value.IsNull() && count != float64(final) {
				r.doubtThat("An earlier `usage` claims more than the last.")
			}
		}
	}
}

func (r *answerReader) readUsage(value jsondoc.Value) (u usage) {
	r.checkObject(value, "`usage`")
	u.prompt, u.completion = r.count(value, "prompt_tokens"), r.count(value, "completion_tokens")
	u.total = u.prompt + u.completion
	if !value.Get("total_tokens").IsNull() {
		u.total = r.count(value, "total_tokens")
	}
	return u
}

func (r *answerReader) count(parent jsondoc.Value, name string) int64 {
	count := parent.Get(name).Float()
	if !isInteger(count) || count < 0 || count >= 1<<53 {
		r.fail(MalformedResponse, "`%s` is not a count.", name)
	}
	return int64(count)
}

// field returns a member that is null or of the given kind.
func (r *answerReader) field(parent jsondoc.Value, name string, kind jsondoc.Kind) jsondoc.Value {
	value := parent.Get(name)
	if !value.IsNull() && value.Kind() != kind {
		r.fail(MalformedResponse, "`%s` has the wrong type.", name)
	}
	return value
}

func (r *answerReader) checkObject(value jsondoc.Value, name string) {
	if value.Kind() != jsondoc.Object {
		r.fail(MalformedResponse, "%s is not an object.", name)
	}
}
