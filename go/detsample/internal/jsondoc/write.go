// SPDX-License-Identifier: Apache-2.0

package jsondoc

import (
	"sort"
	"strconv"
	"strings"
)

// Changes maps plain names to JSON text. An empty text removes the member.
type Changes map[string]string

// JSON returns v as it was written, and null for a missing value.
func (v Value) JSON() string {
	switch v.Kind() {
	case Null:
		return "null"
	case String:
		return `"` + v.Literal() + `"`
	}
	return v.Literal()
}

// With returns the JSON text of an object, with some of its members changed.
func (v Value) With(changes Changes) string {
	var members []string
	for name, text := range changes {
		if text != "" {
			members = append(members, strconv.Quote(name)+":"+text)
		}
	}
	sort.Strings(members)
	v.Members(func(name string, value Value) bool {
		if _, isChanged := changes[name]; !isChanged {
			members = append(members, Value{v.doc, value.index - 1}.JSON()+":"+value.JSON())
		}
		return true
	})
	return "{" + strings.Join(members, ",") + "}"
}

// ArrayOf returns the JSON text of an array.
func ArrayOf(items ...string) string { return "[" + strings.Join(items, ",") + "]" }
