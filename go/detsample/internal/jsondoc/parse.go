// SPDX-License-Identifier: Apache-2.0

// Package jsondoc reads JSON exactly as the Python validator does.
//
// encoding/json cannot: it ignores the case of field names, merges repeated
// ones, replaces lone surrogates and refuses NaN. Here names match exactly, the
// last of a repeated name counts, and a lone surrogate keeps its three bytes.
package jsondoc

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"
)

// node is a value or a key. A container's contents follow it in the list.
type node struct {
	start, end uint32 // its text, without the quotes of a string
	next       uint32 // the first node after its contents
	kind       Kind
	escaped    bool
}

type document struct {
	text  string
	nodes []node
}

type parser struct {
	document
	at int
}

// Parse reads UTF-8 JSON. The error is a *LimitError if data is over a limit.
func Parse(data []byte) (Value, error) {
	nodes, err := countNodes(data)
	if err != nil {
		return Value{}, err
	}
	if !utf8.Valid(data) {
		return Value{}, errors.New("The body is not UTF-8.")
	}
	text := string(bytes.TrimPrefix(data, []byte("\ufeff")))
	p := parser{document: document{text, make([]node, 0, nodes)}}
	if !p.value() || p.skipSpace() < len(text) {
		return Value{}, fmt.Errorf("The body is not valid JSON, at byte %d.", p.at)
	}
	return Value{&p.document, 0}, nil
}

func (p *parser) skipSpace() int {
	for c := p.peek(); c == ' ' || c == '\n' || c == '\r' || c == '\t'; c = p.peek() {
		p.at++
	}
	return p.at
}

func (p *parser) peek() byte {
	if p.at < len(p.text) {
		return p.text[p.at]
	}
	return 0
}

func (p *parser) take(c byte) bool {
	if p.peek() != c {
		return false
	}
	p.at++
	return true
}

func (p *parser) punctuation(c byte) bool {
	p.skipSpace()
	return p.take(c)
}

func (p *parser) add(kind Kind, start int, escaped bool) {
	p.nodes = append(p.nodes, node{uint32(start), uint32(p.at), uint32(len(p.nodes) + 1), kind, escaped})
}

var words = []struct {
	text string
	kind Kind
}{
	{"null", Null}, {"true", Bool}, {"false", Bool},
	{"NaN", Number}, {"Infinity", Number}, {"-Infinity", Number},
}

func (p *parser) value() bool {
	start := p.skipSpace()
	switch {
	case p.take('"'):
		return p.string()
	case p.take('{'):
		return p.container(Object, '}')
	case p.take('['):
		return p.container(Array, ']')
	}
	for _, word := range words {
		if strings.HasPrefix(p.text[start:], word.text) {
			p.at += len(word.text)
			p.add(word.kind, start, false)
			return true
		}
	}
	return p.number()
}

func (p *parser) container(kind Kind, closer byte) bool {
	self := len(p.nodes)
	p.add(kind, p.at-1, false)
	for first := true; !p.punctuation(closer); first = false {
		if !first && !p.take(',') {
			return false
		}
		if kind == Object && !(p.punctuation('"') && p.string() && p.punctuation(':')) {
			return false
		}
		if !p.value() {
			return false
		}
	}
	p.nodes[self].next, p.nodes[self].end = uint32(len(p.nodes)), uint32(p.at)
	return true
}

// string reads on from just after the opening quote.
func (p *parser) string() bool {
	start, escaped := p.at, false
	for c := p.peek(); c != '"'; c = p.peek() {
		if c < ' ' {
			return false
		}
		if c == '\\' {
			_, size := readEscape(p.text[p.at:])
			if size == 0 {
				return false
			}
			p.at, escaped = p.at+size-1, true
		}
		p.at++
	}
	p.add(String, start, escaped)
	return p.take('"')
}

// readEscape returns the UTF-16 unit that starts text, and its size, or size 0.
func readEscape(text string) (unit rune, size int) {
	if len(text) < 2 || text[0] != '\\' {
		return 0, 0
	}
	if i := strings.IndexByte(`"\/bfnrt`, text[1]); i >= 0 {
		return rune("\"\\/\b\f\n\r\t"[i]), 2
	}
	if len(text) >= 6 && text[1] == 'u' {
		if code, err := strconv.ParseUint(text[2:6], 16, 16); err == nil {
			return rune(code), 6
		}
	}
	return 0, 0
}

func (p *parser) number() bool {
	start := p.at
	p.take('-')
	if !p.take('0') && !p.digits() {
		return false
	}
	if p.take('.') && !p.digits() {
		return false
	}
	if p.take('e') || p.take('E') {
		if !p.take('+') {
			p.take('-')
		}
		if !p.digits() {
			return false
		}
	}
	p.add(Number, start, false)
	return true
}

func (p *parser) digits() bool {
	start := p.at
	for p.peek()-'0' <= 9 {
		p.at++
	}
	return p.at > start
}
