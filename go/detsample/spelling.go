// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"fmt"
	"regexp"
	"strings"

	"detsample/internal/jsondoc"
)

// Those of the endpoint. Stage 1 reads only some of them.
var bodyOptions = strings.Fields("stages signature public_key draw sampler fallback profile model " +
	"per_position record policy reference suspects")

var (
	shortASCII = regexp.MustCompile(`^[[:ascii:]]{0,20}$`)
	notALetter = regexp.MustCompile(`[^a-z]`)
)

// refuseMisspelt passes a name that is not close to an option, such as "executor".
func refuseMisspelt(body jsondoc.Value) (err error) {
	body.LastMembers(func(name string, _ jsondoc.Value) {
		if err != nil || contains(bodyOptions, name) || !shortASCII.MatchString(name) {
			return
		}
		own := lessALetter(name)
		for _, option := range bodyOptions {
			for _, shared := range lessALetter(option) {
				if contains(own, shared) && !body.Get(option).Exists() {
					err = fmt.Errorf("`%s` is no option. Did you mean `%s`?", name, option)
				}
			}
		}
	})
	return err
}

// Two names share one of these if a letter is added, lost, changed or moved.
func lessALetter(name string) []string {
	letters := notALetter.ReplaceAllString(strings.ToLower(name), "")
	found := []string{letters}
	for at := range letters {
		found = append(found, letters[:at]+letters[at+1:])
	}
	return found
}
