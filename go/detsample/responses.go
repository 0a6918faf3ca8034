// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"reflect"
	"sort"
	"strings"

	"detsample/internal/jsondoc"
)

const responsesEventPrefix = "response."

var (
	finishReasons = map[string]string{"completed": "stop", "incomplete": "length", "cancelled": "abort"}
	usageNames    = map[string]string{
		"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens", "total_tokens": "total_tokens",
		"input_tokens_details": "prompt_tokens_details", "output_tokens_details": "completion_tokens_details",
	}
	// What an item or a part of each type may hold. Anything else is a doubt.
	itemFields = map[string]string{
		"message":        "role content phase",
		"reasoning":      "content",
		"function_call":  "name arguments call_id parsed_arguments",
		"output_text":    "text logprobs parsed",
		"reasoning_text": "text",
	}
)

// responseAsChat reads /v1/responses, whose answer is a list of items, and whose
// stream ends with it.
func (r *answerReader) responseAsChat(d document) (document, *message) {
	var response jsondoc.Value
	part := "message"
	if !d.isStream {
		response = d.values[0]
	} else {
		ending := ""
		for _, event := range d.values {
			ending, response = r.toReshape(event, "An event").Get("type").Text(), event.Get("response")
		}
		if part = "delta"; ending != "response.completed" && ending != "response.incomplete" {
			r.fail(IncompleteStream, "The stream does not end with its response.")
			return d, nil
		}
	}
	m := r.messageOf(r.field(r.toReshape(response, "The response"), "output", jsondoc.Array).Items())
	if d.isStream {
		r.checkEvents(d.values[:len(d.values)-1], m)
	}
	if !response.Get("error").IsNull() {
		r.doubtThat("The response has an `error`.")
	}
	if text := response.Get("output_text"); !text.IsNull() && (text.Kind() != jsondoc.String || text.Text() != string(m.content)) {
		r.doubtThat("`output_text` is not the text of `output`.")
	}
	// The other fields repeat the request.
	r.unchecked["echoed_request"], r.unchecked["output.id"], r.unchecked["output.order"] = true, true, true

	finishReason := ""
	if status := r.field(response, "status", jsondoc.String); status.Text() != "" {
		if finishReason = finishReasons[status.Text()]; finishReason == "" {
			finishReason = "status " + status.Literal()
		}
	}
	var fresh jsondoc.Value
	choice := fresh.With(jsondoc.Changes{
		part: "{}", "finish_reason": `"` + finishReason + `"`, "artifact": response.Get("artifact").JSON(),
	})
	chat := jsondoc.Changes{"model": response.Get("model").JSON(), "choices": jsondoc.ArrayOf(choice)}
	if usage := response.Get("usage"); !usage.IsNull() {
		counts := jsondoc.Changes{}
		for theirs, ours := range usageNames {
			counts[ours] = r.toReshape(usage, "`usage`").Get(theirs).JSON()
		}
		chat["usage"] = fresh.With(counts)
	}
	return r.rewritten([]string{fresh.With(chat)}, d.isStream), &m
}

func (r *answerReader) text(parent jsondoc.Value, name string) string {
	return r.field(parent, name, jsondoc.String).Text()
}

func (r *answerReader) messageOf(items []jsondoc.Value) (m message) {
	for _, value := range items {
		item, kind := r.knownItem(value, "function_call", "message", "reasoning")
		if role := item.Get("role"); !role.IsNull() && role.Text() != "assistant" {
			r.doubtThat("A message has another `role` than `assistant`.")
		}
		if kind == "function_call" {
			m.toolCalls = append(m.toolCalls, toolCall{name: []byte(r.text(item, "name")), arguments: []byte(r.text(item, "arguments"))})
			continue
		}
		joined, partKind := &m.content, "output_text"
		if kind == "reasoning" {
			joined, partKind = &m.reasoning, "reasoning_text"
		}
		for _, part := range r.field(item, "content", jsondoc.Array).Items() {
			part, _ = r.knownItem(part, partKind)
			*joined = append(*joined, r.text(part, "text")...)
		}
	}
	return m
}

func (r *answerReader) knownItem(item jsondoc.Value, kinds ...string) (jsondoc.Value, string) {
	kind := r.text(r.toReshape(item, "An item of `output`"), "type")
	if !contains(kinds, kind) {
		r.doubtThat("`output` has an item or a part that no tokens explain.")
		return jsondoc.Value{}, ""
	}
	known := strings.Fields("type id status " + itemFields[kind])
	item.LastMembers(func(name string, value jsondoc.Value) {
		if !value.IsEmpty() && !contains(known, name) {
			r.doubtThat("`output` has a field that nothing vouches for.")
		}
	})
	if logprobs := item.Get("logprobs"); !logprobs.IsNull() && (logprobs.Kind() != jsondoc.Array || !logprobs.IsEmpty()) {
		r.unchecked["output.logprobs"] = true
	}
	return item, kind
}

func contains(names []string, name string) bool {
	for _, each := range names {
		if each == name {
			return true
		}
	}
	return false
}

// A client may build the answer from any one kind of event.
func (r *answerReader) checkEvents(events []jsondoc.Value, m message) {
	said, items, arguments := map[string][]byte{}, map[string][]jsondoc.Value{}, map[int][]byte{}
	say := func(kind, text string) { said[kind] = append(said[kind], text...) }
	for _, event := range events {
		switch kind := strings.TrimPrefix(r.text(event, "type"), responsesEventPrefix); kind {
		case "created", "in_progress":
			output := r.field(r.field(event, "response", jsondoc.Object), "output", jsondoc.Array)
			items["first"] = append(items["first"], output.Items()...)
		case "output_item.added", "output_item.done":
			items[kind] = append(items[kind], event.Get("item"))
		case "output_text.delta", "reasoning_text.delta":
			say(kind, r.text(event, "delta"))
		case "output_text.done", "reasoning_text.done":
			say(kind, r.text(event, "text"))
		case "function_call_arguments.delta":
			index := int(r.count(event, "output_index"))
			arguments[index] = append(arguments[index], r.text(event, "delta")...)
		case "function_call_arguments.done":
			say(kind, r.text(event, "arguments"))
		case "content_part.added", "reasoning_part.added":
			part, _ := r.knownItem(event.Get("part"), "output_text", "reasoning_text")
			say("part.added", r.text(part, "text"))
		case "content_part.done", "reasoning_part.done":
			part, partKind := r.knownItem(event.Get("part"), "output_text", "reasoning_text")
			say(partKind+".part", r.text(part, "text"))
		default:
			r.doubtThat("The stream has an event that no tokens explain.")
		}
	}

	expected, opened := map[string][]byte{}, message{}
	for _, suffix := range []string{".delta", ".done", ".part"} {
		expected["output_text"+suffix], expected["reasoning_text"+suffix] = m.content, m.reasoning
	}
	delivered := map[int][]byte{}
	for i, call := range m.toolCalls {
		expected["function_call_arguments.done"] = append(expected["function_call_arguments.done"], call.arguments...)
		opened.toolCalls, delivered[i] = append(opened.toolCalls, toolCall{name: call.name}), call.arguments
	}
	agrees := len(items["first"]) == 0 && reflect.DeepEqual(inOrder(arguments), inOrder(delivered))
	for _, texts := range []map[string][]byte{said, expected} {
		for kind := range texts {
			agrees = agrees && string(said[kind]) == string(expected[kind])
		}
	}
	if !agrees || !r.messageOf(items["output_item.added"]).equals(opened) || !r.messageOf(items["output_item.done"]).equals(m) {
		r.doubtThat("The stream's events do not add up to its response.")
	}
}

// inOrder leaves out the empty texts.
func inOrder(byIndex map[int][]byte) (texts []string) {
	var indexes []int
	for index, text := range byIndex {
		if len(text) > 0 {
			indexes = append(indexes, index)
		}
	}
	sort.Ints(indexes)
	for _, index := range indexes {
		texts = append(texts, string(byIndex[index]))
	}
	return texts
}

func (m message) equals(other message) bool {
	same := string(m.content) == string(other.content) && string(m.reasoning) == string(other.reasoning)
	for i, call := range m.toolCalls {
		same = same && i < len(other.toolCalls) &&
			string(call.name) == string(other.toolCalls[i].name) && string(call.arguments) == string(other.toolCalls[i].arguments)
	}
	return same && len(m.toolCalls) == len(other.toolCalls)
}
