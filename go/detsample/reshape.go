// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"strconv"

	"detsample/internal/jsondoc"
)

type route uint8

const (
	chatRoute route = iota
	completionsRoute
	responsesRoute
)

// routeOf is for a saved request, which does not say where it was sent.
func routeOf(sent jsondoc.Value) route {
	switch {
	case !sent.Get("messages").IsNull():
	case !sent.Get("input").IsNull():
		return responsesRoute
	case !sent.Get("prompt").IsNull():
		return completionsRoute
	}
	return chatRoute
}

// The first of these that a request sets limits its answer's tokens.
var limitFields = map[route][]string{
	chatRoute:        {"max_completion_tokens", "max_tokens"},
	completionsRoute: {"max_tokens"},
	responsesRoute:   {"max_output_tokens"},
}

// reshape turns each choice of any route's response into a chat response with one
// choice. If the route has items, their message stands in for that response's.
func (r *answerReader) reshape(response jsondoc.Value, from route, n int) (parts []document, items *message) {
	prefix := ""
	if from == responsesRoute {
		prefix = responsesEventPrefix
	}
	chat := r.unwrap(response, prefix)
	if r.err == nil && from == responsesRoute {
		chat, items = r.responseAsChat(chat)
	} else if r.err == nil && from == completionsRoute {
		chat = r.completionAsChat(chat)
	}
	if r.err == nil && n > 1 {
		return r.splitChoices(chat, n), nil
	}
	return []document{chat}, items
}

// toReshape checks an object that is about to be written anew.
func (r *answerReader) toReshape(value jsondoc.Value, name string) jsondoc.Value {
	r.checkObject(value, name)
	if value.LastMembers(func(string, jsondoc.Value) {}) {
		r.doubtThat("An object repeats a name, and clients differ on that.")
	}
	return value
}

func (r *answerReader) rewritten(texts []string, isStream bool) document {
	d := document{make([]jsondoc.Value, len(texts)), isStream}
	for i := 0; i < len(texts) && r.err == nil; i++ {
		d.values[i], r.err = jsondoc.Parse([]byte(texts[i]))
	}
	return d
}

func (r *answerReader) completionAsChat(d document) document {
	kind, part := `"chat.completion"`, "message"
	if d.isStream {
		kind, part = `"chat.completion.chunk"`, "delta"
	}
	var texts []string
	for _, chunk := range d.values {
		if label := r.toReshape(chunk, "A response or chunk").Get("object"); !label.IsNull() && label.Text() != "text_completion" {
			r.doubtThat("`object` is not `text_completion`.")
		}
		// Chat has these beside its choices.
		ofThePrompt := map[string]jsondoc.Value{
			"prompt_token_ids": chunk.Get("prompt_token_ids"), "prompt_logprobs": chunk.Get("prompt_logprobs"),
		}
		var choices []string
		for _, choice := range r.field(chunk, "choices", jsondoc.Array).Items() {
			if r.toReshape(choice, "A choice").Get(part).Exists() {
				r.fail(MalformedResponse, "A completion's choice has a `%s`.", part)
			}
			changes := jsondoc.Changes{"text": "", part: `{"content":` + choice.Get("text").JSON() + "}"}
			for name, first := range ofThePrompt {
				changes[name] = ""
				if own := choice.Get(name); first.IsNull() {
					ofThePrompt[name] = own
				} else if name == "prompt_token_ids" && !own.IsNull() && !areSameIDs(first, own) {
					r.doubtThat("The choices differ in `prompt_token_ids`.")
				}
			}
			choices = append(choices, choice.With(changes))
		}
		changes := jsondoc.Changes{"object": kind, "choices": jsondoc.ArrayOf(choices...)}
		for name, value := range ofThePrompt {
			changes[name] = value.JSON()
		}
		texts = append(texts, chunk.With(changes))
	}
	return r.rewritten(texts, d.isStream)
}

func areSameIDs(a, b jsondoc.Value) bool {
	first, second := joinIDs(a), joinIDs(b)
	for i := range first {
		if i >= len(second) || first[i] != second[i] {
			return false
		}
	}
	return len(first) == len(second)
}

func (r *answerReader) splitChoices(d document, n int) []document {
	var billed jsondoc.Value
	for _, chunk := range d.values {
		if usage := r.toReshape(chunk, "A response or chunk").Get("usage"); !usage.IsNull() {
			if billed.Exists() {
				r.unchecked["earlier_usage"] = true
			}
			billed = usage
		}
	}
	type share struct {
		chunk   jsondoc.Value
		changes jsondoc.Changes
	}
	shares, counts, total := make([][]share, n), make([]int64, n), int64(0)
	for _, chunk := range d.values {
		choices := r.field(chunk, "choices", jsondoc.Array).Items()
		for _, choice := range choices {
			index := r.count(r.toReshape(choice, "A choice"), "index")
			if index >= int64(n) {
				r.fail(MalformedResponse, "A choice's `index` is not below `n`, which is %d.", n)
			}
			if r.err != nil {
				return nil
			}
			own := jsondoc.ArrayOf(choice.With(jsondoc.Changes{"index": "0"}))
			shares[index] = append(shares[index], share{chunk, jsondoc.Changes{"choices": own, "usage": ""}})
			piece, _ := evidence(choice)
			count := int64(len(piece.Get("positions").Items()))
			counts[index], total = counts[index]+count, total+count
		}
		if len(choices) == 0 {
			shares[0] = append(shares[0], share{chunk, jsondoc.Changes{"usage": ""}})
		}
	}
	for _, own := range shares {
		if d.isStream && len(own) == 0 {
			r.fail(IncompleteStream, "The stream lacks a choice.")
		} else if !d.isStream && len(own) != 1 {
			r.fail(MalformedResponse, "The response does not have each of its %d choices once.", n)
		}
	}
	parts := make([]document, n)
	for i := 0; i < n && r.err == nil; i++ {
		if billed.Exists() {
			// Each choice is billed for what the others do not explain.
			usage, others := r.readUsage(r.toReshape(billed, "`usage`")), total-counts[i]
			shares[i][len(shares[i])-1].changes["usage"] = billed.With(jsondoc.Changes{
				"completion_tokens": countText(usage.completion - others),
				"total_tokens":      countText(usage.total - others),
			})
		}
		var texts []string
		for _, s := range shares[i] {
			texts = append(texts, s.chunk.With(s.changes))
		}
		parts[i] = r.rewritten(texts, d.isStream)
	}
	return parts
}

func countText(count int64) string {
	if count < 0 {
		return "0"
	}
	return strconv.FormatInt(count, 10)
}
