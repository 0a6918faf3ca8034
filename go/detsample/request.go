// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"errors"
	"fmt"
	"math"
	"regexp"

	"detsample/internal/jsondoc"
)

// vLLM raises a smaller positive temperature to this.
const minTemperature = 0.01

var profileHash = regexp.MustCompile(`^[0-9a-f]{64}$`)

var samplingFields = []struct {
	name                 string
	off, lowest, highest float64
}{
	{"temperature", 1, 0, 2},
	{"top_k", 0, -1, 1 << 63},
	{"top_p", 1, 5e-324, 1},
	{"min_p", 0, 0, 1},
	{"repetition_penalty", 1, 5e-324, 1e308},
	{"presence_penalty", 0, -2, 2},
	{"frequency_penalty", 0, -2, 2},
}

// request is the trusted half of a validation.
type request struct {
	inferenceID, baseSeed, model string
	alias                        string // the validator's name for the model
	seed                         int64
	sampling                     map[string]float64 // what it set, with vLLM's clamps applied
	maxTokens                    float64            // +Inf if it set none
	profile                      string             // the hash that the request or the caller pinned
	isStreamed                   bool
	continuedRole                string // a role that the answer may have, beside assistant
	route                        route
	n, choice                    int // baseSeed is that choice's
}

// validationCase is a body of the endpoint.
type validationCase struct {
	request              request
	response             jsondoc.Value
	signed               bool
	signature, publicKey string
}

func readCase(body jsondoc.Value) (c validationCase, err error) {
	if c.response = body.Get("response"); !c.response.Exists() {
		return c, errors.New("The body must be an object with `request` and `response`.")
	}
	if err = refuseMisspelt(body); err != nil {
		return c, err
	}
	if stages := body.Get("stages"); !stages.IsNull() && !areStages(stages.Items()) {
		return c, errors.New("`stages` must list `replay`, `distance` or both.")
	}
	if c.signature, err = optionalString(body, "signature"); err != nil {
		return c, err
	}
	if c.publicKey, err = optionalString(body, "public_key"); err != nil {
		return c, err
	}
	if c.signed = !body.Get("signature").IsNull(); c.signed == body.Get("public_key").IsNull() {
		return c, errors.New("`signature` and `public_key` must be given together.")
	}
	if flag := body.Get("per_position"); !flag.IsNull() && flag.Kind() != jsondoc.Bool {
		return c, errors.New("`per_position` must be a bool.")
	}
	alias, err := optionalString(body, "model")
	if err != nil {
		return c, err
	}
	if err = checkDraw(body.Get("draw")); err != nil {
		return c, err
	}
	if c.request, err = readRequest(body.Get("request")); err != nil {
		return c, err
	}
	c.request.alias = alias
	profile, err := readProfile(body)
	if c.request.profile == "" {
		c.request.profile = profile
	} else if err == nil && profile != "" && profile != c.request.profile {
		err = errors.New("`profile` is not the one that the request pins.")
	}
	return c, err
}

func checkDraw(draw jsondoc.Value) error {
	switch text := draw.Text(); {
	case draw.IsNull() || text == "contract":
		return nil
	case text == "vllm" || text == "any":
		return fmt.Errorf("The draw `%s` has no Stage 1, so only a server can check it.", text)
	}
	return errors.New("`draw` must be `contract`, `vllm` or `any`.")
}

func areStages(stages []jsondoc.Value) bool {
	for _, stage := range stages {
		if stage.Text() != "replay" && stage.Text() != "distance" {
			return false
		}
	}
	return len(stages) > 0
}

func readRequest(sent jsondoc.Value) (r request, err error) {
	if sent.Kind() != jsondoc.Object {
		return r, errors.New("`request` must be the chat request as it was sent.")
	}
	id := sent.Get("inference_id")
	if id.IsNull() {
		return r, errors.New("`request` has no `inference_id`, so the contract cannot check it. For an " +
			"answer with no artifact, set `draw` to `vllm` or `any`.")
	}
	r.inferenceID = id.Text()
	if r.seed, err = readSeed(sent); err != nil {
		return r, err
	}
	if r.baseSeed, err = DeriveChainBoundSeed(r.seed, r.inferenceID); err != nil {
		return r, fmt.Errorf("%w.", err)
	}
	r.route = routeOf(sent)
	if r.n, err = readNumChoices(sent, r.route); err != nil {
		return r, err
	}
	if r.sampling, err = readSentSampling(sent); err != nil {
		return r, err
	}
	if r.maxTokens, err = readMaxTokens(sent, r.route); err != nil {
		return r, err
	}
	if r.profile, err = readProfile(sent); err != nil {
		return r, err
	}
	r.isStreamed, r.continuedRole = sent.Get("stream").IsTrue(), continuedRole(sent)
	r.model, err = optionalString(sent, "model")
	return r, err
}

func readProfile(parent jsondoc.Value) (string, error) {
	profile, err := optionalString(parent, "profile")
	if err == nil && !parent.Get("profile").IsNull() && !profileHash.MatchString(profile) {
		err = errors.New("`profile` must be 64 lower-case hexadecimal digits.")
	}
	return profile, err
}

// Without a generation prompt, the answer goes on with the last message.
func continuedRole(sent jsondoc.Value) string {
	prompts, messages := sent.Get("add_generation_prompt"), sent.Get("messages").Items()
	if prompts.IsNull() || prompts.IsTrue() || len(messages) == 0 {
		return ""
	}
	return messages[len(messages)-1].Get("role").Text()
}

func readSentSampling(sent jsondoc.Value) (map[string]float64, error) {
	sampling := map[string]float64{}
	for _, field := range samplingFields {
		read := readNumber
		if field.name == "top_k" {
			read = readInteger
		}
		value, set, err := read(sent, field.name)
		switch {
		case err != nil:
			return nil, err
		case !set:
			continue
		case !(field.lowest <= value && value <= field.highest):
			return nil, fmt.Errorf("`%s` is out of range.", field.name)
		case field.name == "top_k":
			value = math.Max(value, 0)
		case field.name == "temperature" && value > 0:
			value = math.Max(value, minTemperature)
		}
		sampling[field.name] = value
	}
	return sampling, nil
}

func readNumChoices(sent jsondoc.Value, from route) (int, error) {
	n, set, err := readInteger(sent, "n")
	switch {
	case from == responsesRoute || !set && err == nil:
		return 1, nil
	case err == nil && (n < 1 || n > MaxChoices):
		err = fmt.Errorf("`n` must be from 1 to %d.", MaxChoices)
	}
	return int(n), err
}

func readMaxTokens(sent jsondoc.Value, from route) (float64, error) {
	for _, name := range limitFields[from] {
		limit, set, err := readInteger(sent, name)
		if set && err == nil && limit < 1 {
			err = errors.New("`max_tokens` must be at least 1.")
		}
		if set {
			return limit, err
		}
	}
	return math.Inf(1), nil
}

func optionalString(parent jsondoc.Value, name string) (string, error) {
	value := parent.Get(name)
	if !value.IsNull() && value.Kind() != jsondoc.String {
		return "", fmt.Errorf("`%s` must be a string.", name)
	}
	return value.Text(), nil
}
