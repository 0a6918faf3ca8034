// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"bytes"
	"strings"

	"detsample/internal/jsondoc"
)

// document is a completion, or a stream's chunks.
type document struct {
	values   []jsondoc.Value
	isStream bool
}

// unwrap reads any form in which a response is stored. The route's own types of event
// begin with eventPrefix, unless that is empty.
func (r *answerReader) unwrap(response jsondoc.Value, eventPrefix string) document {
	if response.Kind() == jsondoc.String {
		text := response.Text()
		if eventsStart.MatchString(text) {
			return r.readEventText(text, true, eventPrefix)
		}
		values := r.parseTogether([]string{strings.TrimPrefix(text, "\ufeff")}, "", "")
		if r.err != nil {
			return document{}
		}
		response = values[0]
	}
	if message := errorMessage(response); message != "" {
		r.fail(ErrorResponse, "The response is an error: %.500s", message)
	}
	// With choices, that is what the user was given, whatever else is beside it.
	if events := response.Get("events"); events.Exists() && !response.Get("choices").Exists() {
		r.surveyObject(response, storedEventsFields, "")
		response = events
	}
	if r.err != nil || response.Kind() != jsondoc.Array {
		return document{values: []jsondoc.Value{response}}
	}
	items := response.Items()
	if !areStrings(items) {
		return document{items, true}
	}
	lines := make([]string, len(items))
	for i, item := range items {
		lines[i] = item.Text()
	}
	return r.readEventText(strings.Join(lines, "\n"), false, eventPrefix)
}

// errorMessage is empty if an answer is beside the error, which it would otherwise hide.
func errorMessage(response jsondoc.Value) string {
	for _, name := range []string{"choices", "output", "content", "events"} {
		if !response.Get(name).IsNull() {
			return ""
		}
	}
	switch said := response.Get("error"); {
	case said.Kind() == jsondoc.String:
		return said.Text()
	case said.Get("message").Kind() == jsondoc.String:
		return said.Get("message").Text()
	case response.Get("object").Text() == "error":
		return response.Get("message").Text()
	}
	return ""
}

func areStrings(values []jsondoc.Value) bool {
	for _, value := range values {
		if value.Kind() != jsondoc.String {
			return false
		}
	}
	return true
}

func (r *answerReader) readEventText(text string, isRaw bool, eventPrefix string) document {
	var texts []string
	if texts, r.err = r.readEvents(text, isRaw, eventPrefix); r.err != nil {
		return document{}
	}
	return document{r.parseTogether(texts, "[", "]"), true}
}

// parseTogether holds the texts to the limits as the response of one body. The
// executor may have sent damaged text, so that is a finding. A limit is ours.
func (r *answerReader) parseTogether(texts []string, opening, closing string) []jsondoc.Value {
	body := bytes.NewBufferString(`{"response":` + opening)
	for i, text := range texts {
		if i > 0 {
			body.WriteByte(',')
		}
		body.WriteString(text)
	}
	body.WriteString(closing + "}")
	if r.err = jsondoc.CheckLimits(body.Bytes()); r.err != nil {
		return nil
	}
	values := make([]jsondoc.Value, len(texts))
	for i, text := range texts {
		var err error
		if values[i], err = jsondoc.Parse([]byte(text)); err != nil || strings.HasPrefix(text, "\ufeff") {
			r.fail(MalformedResponse, "The response, or one of its events, is not JSON.")
			return nil
		}
	}
	return values
}
