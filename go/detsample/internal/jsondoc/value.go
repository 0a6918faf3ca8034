// SPDX-License-Identifier: Apache-2.0

package jsondoc

import (
	"math"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// Kind is the type of a JSON value.
type Kind uint8

// The kinds. A missing value is Null.
const (
	Null Kind = iota
	Bool
	Number
	String
	Array
	Object
)

// MaxNumberLength is where a number starts to read as NaN, because parsers disagree
// on very long ones.
const MaxNumberLength = 400

// Value is a part of a parsed document. The zero value is a missing one.
type Value struct {
	doc   *document
	index uint32
}

// Exists tells a null from a missing value.
func (v Value) Exists() bool { return v.doc != nil }

// Kind returns the type of v.
func (v Value) Kind() Kind {
	if v.doc == nil {
		return Null
	}
	return v.doc.nodes[v.index].kind
}

// IsNull reports whether v is null or missing.
func (v Value) IsNull() bool { return v.Kind() == Null }

// IsTrue reports whether v is the value true.
func (v Value) IsTrue() bool { return v.Kind() == Bool && v.Literal() == "true" }

// IsEmpty reports whether v is missing, null, "", [] or {}.
func (v Value) IsEmpty() bool {
	switch v.Kind() {
	case String:
		return v.Literal() == ""
	case Array, Object:
		return v.doc.nodes[v.index].next == v.index+1
	}
	return v.IsNull()
}

// Literal returns v as it was written, without the quotes of a string.
func (v Value) Literal() string {
	n := v.doc.nodes[v.index]
	return v.doc.text[n.start:n.end]
}

// Text returns the contents of a string, and "" for any other value.
func (v Value) Text() string {
	if v.Kind() != String {
		return ""
	}
	if v.doc.nodes[v.index].escaped {
		return unescape(v.Literal())
	}
	return v.Literal()
}

// Float returns the binary64 nearest to a number, and NaN for any other value.
func (v Value) Float() float64 {
	if v.Kind() != Number || len(v.Literal()) > MaxNumberLength {
		return math.NaN()
	}
	f, _ := strconv.ParseFloat(v.Literal(), 64) // Out of range gives an infinity.
	return f
}

// Items returns the elements of an array, and nil for any other value.
func (v Value) Items() []Value {
	if v.Kind() != Array {
		return nil
	}
	nodes, count := v.doc.nodes, 0
	for i := v.index + 1; i < nodes[v.index].next; i = nodes[i].next {
		count++
	}
	items := make([]Value, 0, count)
	for i := v.index + 1; len(items) < count; i = nodes[i].next {
		items = append(items, Value{v.doc, i})
	}
	return items
}

// Members visits an object as it was written, repeated names included, until
// visit returns false. It does nothing for any other value.
func (v Value) Members(visit func(name string, value Value) bool) {
	if v.Kind() == Object {
		nodes := v.doc.nodes
		for i := v.index + 1; i < nodes[v.index].next; i = nodes[i+1].next {
			if !visit(Value{v.doc, i}.Text(), Value{v.doc, i + 1}) {
				return
			}
		}
	}
}

// LastMembers visits the last member of each name, and reports whether any name repeats.
func (v Value) LastMembers(visit func(name string, value Value)) (repeats bool) {
	last := map[string]uint32{}
	v.Members(func(name string, value Value) bool {
		last[name] = value.index
		return true
	})
	v.Members(func(name string, value Value) bool {
		if last[name] == value.index {
			visit(name, value)
		} else {
			repeats = true
		}
		return true
	})
	return repeats
}

// Get returns the last member with this name, or a missing value.
func (v Value) Get(name string) (found Value) {
	v.Members(func(key string, value Value) bool {
		if key == name {
			found = value
		}
		return true
	})
	return found
}

func unescape(text string) string {
	out := make([]byte, 0, len(text))
	for {
		plain := strings.IndexByte(text, '\\')
		if plain < 0 {
			return string(append(out, text...))
		}
		unit, size := readEscape(text[plain:])
		out, text = append(out, text[:plain]...), text[plain+size:]
		if !utf16.IsSurrogate(unit) {
			out = utf8.AppendRune(out, unit)
			continue
		}
		second, size := readEscape(text)
		if pair := utf16.DecodeRune(unit, second); pair != utf8.RuneError {
			out, text = utf8.AppendRune(out, pair), text[size:]
		} else {
			out = append(out, 0xe0|byte(unit>>12), 0x80|byte(unit>>6)&0x3f, 0x80|byte(unit)&0x3f)
		}
	}
}
