// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"math"
	"sort"
	"strconv"
	"strings"

	"detsample/internal/jsondoc"
)

// checkExtras holds what a client reads beside the message, and the digest leaves
// out, to the answer. A gateway may have written it, so a disagreement is a doubt
// and not fraud. The positions must be well formed.
func (a *answer) checkExtras(r *request) {
	a.checkLabels()
	a.checkToolCalls()
	a.checkReasoning()
	a.checkPrompt()
	a.checkTokenIDs()
	for _, role := range a.compared["choices.message.role"] {
		if text := role.Text(); role.Kind() != jsondoc.String {
			a.doubtThat("`role` is not a string.")
		} else if text != "" && text != "assistant" && text != r.continuedRole {
			a.doubtThat("The message has another `role` than the request calls for.")
		}
	}
	// vLLM answers with the first of its names, and a gateway with its own alias.
	if !allAre(a.compared["model"], a.artifact.model) {
		a.unchecked["model"] = true
	}
}

// The openai client's stream helper passes over a chunk with another object or
// index, or with none. A store may have dropped them all, though.
func (a *answer) checkLabels() {
	kind := "chat.completion"
	if a.isStream {
		kind += ".chunk"
	}
	if kinds := a.compared["object"]; len(kinds) > 0 && (len(kinds) != a.numChunks || !allAre(kinds, kind)) {
		a.doubtThat("`object` is not `%s` throughout.", kind)
	}
	indexes := a.compared["choices.index"]
	for _, index := range indexes {
		if index.Float() != 0 || len(indexes) != a.numChoices {
			a.doubtThat("The choice's `index` is not 0 throughout.")
		}
	}
}

func (a *answer) checkToolCalls() {
	if !allAre(a.compared["choices.message.tool_calls.type"], "function") {
		a.doubtThat("A tool call's `type` is not `function`.")
	}
	// A client takes the index for a place in its list of calls.
	count := 0.0
	for _, value := range a.compared["choices.message.tool_calls.index"] {
		if index := value.Float(); index == count {
			count++
		} else if !a.isStream || index > count {
			a.doubtThat("A tool call's `index` is out of turn.")
		}
	}
}

// A client reads one of the reasoning's names, so each must hold all of it, or nothing.
func (a *answer) checkReasoning() {
	for _, place := range []string{"choices.message.", "choices.message." + moved + "."} {
		for _, path := range []string{place + "reasoning", place + "reasoning_content"} {
			var joined strings.Builder
			areTexts := true
			for _, value := range a.compared[path] {
				areTexts = areTexts && value.Kind() == jsondoc.String
				joined.WriteString(value.Text())
			}
			if !areTexts || joined.Len() > 0 && joined.String() != string(a.reasoning) {
				a.doubtThat("`%s` is not the whole reasoning.", path)
			}
		}
	}
}

func (a *answer) checkPrompt() {
	for _, path := range []string{"prompt_token_ids", moved + ".prompt_token_ids"} {
		for _, list := range a.compared[path] {
			if ids := joinIDs(list); len(ids) > 0 && !hasHash(ids, a.artifact.promptSHA256) {
				a.doubtThat("`prompt_token_ids` are not the artifact's prompt.")
			}
		}
	}
}

func hasHash(ids []float64, want string) bool {
	data := make([]byte, 0, 4*len(ids))
	for _, id := range ids {
		if !isInteger(id) || id < 0 || id >= 1<<32 {
			return false
		}
		data = binary.BigEndian.AppendUint32(data, uint32(id))
	}
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:]) == want
}

// Hidden reasoning leaves gaps, and so do the chunks that a gateway drops.
func (a *answer) checkTokenIDs() {
	for _, path := range []string{"choices.token_ids", "choices." + moved + ".token_ids"} {
		ids, found := joinIDs(a.compared[path]...), 0
		for i := 0; i < len(a.artifact.positions) && found < len(ids); i++ {
			if token, _ := strconv.ParseFloat(a.artifact.positions[i].token, 64); token == ids[found] {
				found++
			}
		}
		if found < len(ids) {
			a.doubtThat("`token_ids` are not the artifact's tokens.")
		} else if 0 < found && found < len(a.artifact.positions) {
			a.unchecked[path] = true
		}
	}
}

// joinIDs gives NaN for whatever is no number.
func joinIDs(lists ...jsondoc.Value) (ids []float64) {
	for _, list := range lists {
		if list.Kind() != jsondoc.Array {
			return []float64{math.NaN()}
		}
		for _, id := range list.Items() {
			ids = append(ids, id.Float())
		}
	}
	return ids
}

func allAre(values []jsondoc.Value, text string) bool {
	for _, value := range values {
		if value.Kind() != jsondoc.String || value.Text() != text {
			return false
		}
	}
	return true
}

func (s *survey) uncheckedPaths() (paths []string) {
	for path := range s.unchecked {
		paths = append(paths, path)
	}
	sort.Strings(paths)
	return paths
}
