// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"fmt"
	"regexp"
	"strings"

	"detsample/internal/jsondoc"
)

// moved is where LiteLLM puts the fields of an object that it does not know.
const moved = "provider_specific_fields"

type use uint8

const (
	read      use = iota // It goes into the answer, and so into the digest.
	compared             // It has to agree with the answer.
	unchecked            // It is no part of the answer. The result lists it.
	nested               // It is an object.
	listed               // It is a list of objects.
)

// table has the fields that an object may have. Any other that holds something is a doubt.
type table map[string]knownField

type knownField struct {
	use     use
	members table
	path    string // such as choices.message.role
}

func newTable(readNames, comparedNames, uncheckedNames string) table {
	t := table{}
	for how, names := range []string{read: readNames, compared: comparedNames, unchecked: uncheckedNames} {
		for _, name := range strings.Fields(names) {
			t[name] = knownField{use: use(how)}
		}
	}
	return t
}

func (t table) with(name string, how use, members table) table {
	t[name] = knownField{use: how, members: members}
	return t
}

// withMoved adds fields that may also be under moved.
func (t table) withMoved(movable table) table {
	for name, field := range movable {
		t[name] = field
	}
	return t.with(moved, nested, movable)
}

// under fills in the paths. A stream's delta counts as message.
func (t table) under(prefix string) table {
	for name, field := range t {
		if field.path = prefix + name; name == "delta" {
			field.path = prefix + "message"
		}
		field.members.under(field.path + ".")
		t[name] = field
	}
	return t
}

func responseTable(messageName string) table {
	call := newTable("", "index type", "id").
		with("function", nested, newTable("name arguments", "", "parsed_arguments"))
	message := newTable("content refusal function_call audio", "role", "parsed").
		with("tool_calls", listed, call).
		withMoved(newTable("", "reasoning reasoning_content", ""))
	choice := newTable("finish_reason", "index", "logprobs").
		with(messageName, nested, message).
		withMoved(newTable("artifact artifact_offset", "token_ids", "stop_reason routed_experts weight_versions"))
	usage := newTable("prompt_tokens completion_tokens total_tokens", "",
		"prompt_tokens_details completion_tokens_details cost")
	return newTable("", "object model", "id created service_tier system_fingerprint stream_options").
		with("choices", listed, choice).
		with("usage", nested, usage).
		withMoved(newTable("", "prompt_token_ids",
			"prompt_text prompt_logprobs kv_transfer_params ec_transfer_params metrics")).
		under("")
}

var (
	completionFields   = responseTable("message")
	chunkFields        = responseTable("delta")
	storedEventsFields = newTable("events", "", "")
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

var plainName = regexp.MustCompile(`^[A-Za-z_]\w{0,38}$`)

// survey has a response's fields by their paths.
type survey struct {
	compared  map[string][]jsondoc.Value // the values that are not null, in order
	unchecked map[string]bool
	doubt     string // the first reason why a client may have been given something else
}

func newSurvey() survey {
	return survey{compared: map[string][]jsondoc.Value{}, unchecked: map[string]bool{}}
}

func (s *survey) doubtThat(format string, args ...any) {
	if s.doubt == "" {
		s.doubt = fmt.Sprintf(format, args...)
	}
}

func (r *answerReader) surveyObject(object jsondoc.Value, known table, path string) {
	if object.Kind() != jsondoc.Object {
		r.doubtThat("`%s` is not an object.", path)
	}
	repeats := object.LastMembers(func(name string, value jsondoc.Value) {
		field, ok := known[name]
		switch {
		case !ok:
			r.surveyUnknown(name, value, known, path)
		case value.IsNull():
		case field.use == compared:
			r.compared[field.path] = append(r.compared[field.path], value)
		case field.use == unchecked && !value.IsEmpty():
			r.unchecked[field.path] = true
		case field.use == nested:
			r.surveyObject(value, field.members, field.path)
		case field.use == listed:
			for _, item := range value.Items() {
				r.surveyObject(item, field.members, field.path)
			}
		}
	})
	if repeats {
		r.doubtThat("An object repeats a name, and clients differ on that.")
	}
}

func (r *answerReader) surveyUnknown(name string, value jsondoc.Value, known table, path string) {
	// Even an empty one overwrites a known field in encoding/json, or ends a stream.
	isDoubtful := !value.IsEmpty() || name == "error"
	// Only a name that this round trip changes can differ from ours by case.
	if folded := strings.ReplaceAll(strings.ToLower(name), "ſ", "s"); folded != name && strings.EqualFold(name, folded) {
		for _, delivered := range deliveredFields {
			if folded == delivered {
				r.fail(MalformedResponse, "`%s` is written in another case.", folded)
			}
		}
		_, overwrites := known[folded]
		isDoubtful = isDoubtful || overwrites
	}
	if isDoubtful && r.doubt == "" {
		shown := "a field" // The name is the executor's own text.
		if plainName.MatchString(name) {
			shown = "`" + strings.TrimPrefix(path+"."+name, ".") + "`"
		}
		r.doubtThat("The response has %s, which nothing vouches for.", shown)
	}
}
