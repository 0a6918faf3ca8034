// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"sort"
	"strings"

	"detsample/internal/jsondoc"
)

// No token stands behind these, so nothing could vouch for what they hold.
var unboundFields = []string{"refusal", "function_call", "audio"}

// What a client is shown or billed by. encoding/json would take "Usage" for
// "usage", and so read a value that was never checked.
var deliveredFields = append([]string{
	"choices", "message", "delta", "content", "reasoning", "reasoning_content",
	"tool_calls", "index", "function", "name", "arguments", "finish_reason",
	"usage", "prompt_tokens", "completion_tokens", "total_tokens",
}, unboundFields...)

// answer is the untrusted half of a validation: a response, or its chunks.
type answer struct {
	artifact           artifact
	content, reasoning []byte
	toolCalls          []toolCall
	finishReason       string
	usage              usage
}

type toolCall struct{ name, arguments []byte }

type usage struct{ prompt, completion, total int64 }

// answerReader keeps the first error. After it, what is read does not matter.
type answerReader struct {
	answer
	err error
}

func readAnswer(response jsondoc.Value) (*answer, error) {
	var r answerReader
	if response.Kind() == jsondoc.Array {
		r.readStream(response.Items())
	} else {
		r.readWhole(response)
	}
	return &r.answer, r.err
}

func (r *answerReader) fail(reason Reason, format string, args ...any) {
	if r.err == nil {
		r.err = reason.because(format, args...)
	}
}

func (r *answerReader) readWhole(response jsondoc.Value) {
	choice := r.onlyChoice(response)
	if choice.IsNull() {
		r.fail(MalformedResponse, "The response has no choice.")
	}
	if header := choice.Get("artifact"); r.err == nil {
		r.artifact, r.err = readArtifact(header, header.Get("positions").Items())
	}
	r.finishReason = r.field(choice, "finish_reason", jsondoc.String).Text()
	if r.finishReason == "" {
		r.fail(MalformedResponse, "The response has no `finish_reason`.")
	}
	r.joinDeltas([]jsondoc.Value{r.field(choice, "message", jsondoc.Object)}, false)
	r.readUsage(response.Get("usage"))
}

func (r *answerReader) readStream(chunks []jsondoc.Value) {
	var header, lastUsage jsondoc.Value
	var deltas, positions []jsondoc.Value
	for _, chunk := range chunks {
		choice := r.onlyChoice(chunk)
		if r.err != nil {
			return
		}
		if usage := chunk.Get("usage"); !usage.IsNull() {
			lastUsage = usage
		}
		if choice.IsNull() {
			continue
		}
		if r.finishReason != "" {
			r.fail(IncompleteStream, "A chunk follows the one that ends the stream.")
		}
		r.finishReason = r.field(choice, "finish_reason", jsondoc.String).Text()
		deltas = append(deltas, r.field(choice, "delta", jsondoc.Object))
		piece := r.field(choice, "artifact", jsondoc.Object)
		if piece.IsNull() {
			continue
		}
		offset := choice.Get("artifact_offset")
		inPlace := offset.IsNull() || offset.Float() == float64(len(positions))
		if !inPlace || hasHeader(piece) != header.IsNull() {
			r.fail(IncompleteStream, "A chunk is missing, repeated or out of order.")
		}
		if header.IsNull() {
			header = piece
		}
		positions = append(positions, r.field(piece, "positions", jsondoc.Array).Items()...)
	}
	if r.finishReason == "" {
		r.fail(IncompleteStream, "The stream ends without a `finish_reason`.")
	}
	if r.err == nil {
		r.artifact, r.err = readArtifact(header, positions)
	}
	if lastUsage.IsNull() {
		r.fail(IncompleteStream, "The stream has no chunk with `usage`.")
	}
	r.joinDeltas(deltas, true)
	r.readUsage(lastUsage)
}

func hasHeader(piece jsondoc.Value) bool { return !piece.Get("contract_version").IsNull() }

// joinDeltas joins a stream's deltas. A whole message is one delta with no call indexes.
func (r *answerReader) joinDeltas(deltas []jsondoc.Value, indexed bool) {
	calls := map[int64]toolCall{}
	for _, delta := range deltas {
		r.checkNames(delta)
		for _, name := range unboundFields {
			value := delta.Get(name)
			empty := value.IsNull() || value.Kind() == jsondoc.String && value.Text() == ""
			if !empty {
				r.fail(MalformedResponse, "The message has a field that tokens cannot produce.")
			}
		}
		r.content = append(r.content, r.field(delta, "content", jsondoc.String).Text()...)
		r.reasoning = append(r.reasoning, r.readReasoning(delta)...)
		for order, call := range r.field(delta, "tool_calls", jsondoc.Array).Items() {
			r.checkObject(call, "A tool call")
			function := r.field(call, "function", jsondoc.Object)
			r.checkNames(function)
			index := int64(order)
			if indexed {
				index = r.count(call, "index")
			}
			calls[index] = toolCall{
				append(calls[index].name, r.field(function, "name", jsondoc.String).Text()...),
				append(calls[index].arguments, r.field(function, "arguments", jsondoc.String).Text()...),
			}
			if r.err != nil {
				return
			}
		}
	}
	indexes := make([]int64, 0, len(calls))
	for index := range calls {
		indexes = append(indexes, index)
	}
	sort.Slice(indexes, func(i, j int) bool { return indexes[i] < indexes[j] })
	for _, index := range indexes {
		r.toolCalls = append(r.toolCalls, calls[index])
	}
}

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

// Some gateways rename the field to its older name, or send both.
func (r *answerReader) readReasoning(delta jsondoc.Value) string {
	text := r.field(delta, "reasoning", jsondoc.String).Text()
	older := r.field(delta, "reasoning_content", jsondoc.String).Text()
	if text == "" {
		return older
	}
	if older != "" && older != text {
		r.fail(MalformedResponse, "`reasoning` and `reasoning_content` differ.")
	}
	return text
}

func (r *answerReader) readUsage(value jsondoc.Value) {
	r.checkObject(value, "`usage`")
	r.usage.prompt, r.usage.completion = r.count(value, "prompt_tokens"), r.count(value, "completion_tokens")
	r.usage.total = r.usage.prompt + r.usage.completion
	if !value.Get("total_tokens").IsNull() {
		r.usage.total = r.count(value, "total_tokens")
	}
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
	r.checkNames(value)
}

func (r *answerReader) checkNames(object jsondoc.Value) {
	object.Members(func(name string, _ jsondoc.Value) bool {
		// Only a name that this round trip changes can differ from ours by case.
		if folded := strings.ReplaceAll(strings.ToLower(name), "ſ", "s"); folded != name {
			for _, known := range deliveredFields {
				if strings.EqualFold(name, known) {
					r.fail(MalformedResponse, "`%s` is written in another case.", known)
				}
			}
		}
		return r.err == nil
	})
}
