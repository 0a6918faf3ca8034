// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"sort"

	"detsample/internal/jsondoc"
)

type message struct {
	content, reasoning []byte
	toolCalls          []toolCall
}

type toolCall struct{ name, arguments []byte }

// joinDeltas joins a stream's deltas. A whole message is one delta with no call indexes.
func (r *answerReader) joinDeltas(deltas []jsondoc.Value, indexed bool) (m message) {
	calls := map[int64]toolCall{}
	for _, delta := range deltas {
		for _, name := range unboundFields {
			value := delta.Get(name)
			empty := value.IsNull() || value.Kind() == jsondoc.String && value.Text() == ""
			if !empty {
				r.fail(MalformedResponse, "The message has a field that tokens cannot produce.")
			}
		}
		m.content = append(m.content, r.field(delta, "content", jsondoc.String).Text()...)
		m.reasoning = append(m.reasoning, r.readReasoning(delta)...)
		for order, call := range r.field(delta, "tool_calls", jsondoc.Array).Items() {
			r.checkObject(call, "A tool call")
			function := r.field(call, "function", jsondoc.Object)
			index := int64(order)
			if indexed {
				index = r.count(call, "index")
			}
			calls[index] = toolCall{
				append(calls[index].name, r.field(function, "name", jsondoc.String).Text()...),
				append(calls[index].arguments, r.field(function, "arguments", jsondoc.String).Text()...),
			}
			if r.err != nil {
				return m
			}
		}
	}
	indexes := make([]int64, 0, len(calls))
	for index := range calls {
		indexes = append(indexes, index)
	}
	sort.Slice(indexes, func(i, j int) bool { return indexes[i] < indexes[j] })
	for _, index := range indexes {
		m.toolCalls = append(m.toolCalls, calls[index])
	}
	return m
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
