// SPDX-License-Identifier: Apache-2.0

package jsondoc

import "fmt"

// The limits of docs/reference/contract.md.
const (
	MaxBytes      = 384 << 20
	MaxDepth      = 128
	MaxValues     = 1 << 24
	MaxContainers = 1 << 21
)

// LimitError says that a document is larger than any real answer needs.
type LimitError struct {
	Limit int
	Unit  string
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("The body is over the limit of %d %s.", e.Limit, e.Unit)
}

// CheckLimits returns a *LimitError if text is over a limit, whether or not it is JSON.
func CheckLimits(text []byte) error {
	_, err := countNodes(text)
	return err
}

// countNodes checks the limits without allocating, and returns how many values and
// keys a well-formed text holds at most.
func countNodes(text []byte) (nodes int, err error) {
	if len(text) > MaxBytes {
		return 0, &LimitError{MaxBytes, "bytes"}
	}
	var commas, colons, containers, depth int
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '"':
			for i++; i < len(text) && text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
		case '\\': // Not JSON, but it must count as it does in Python.
			if i+1 < len(text) && (text[i+1] == '"' || text[i+1] == '\\') {
				i++
			}
		case ',':
			if commas++; commas > MaxValues {
				return 0, &LimitError{MaxValues, "values"}
			}
		case ':':
			colons++
		case ']', '}':
			depth--
		case '[', '{':
			if depth++; depth > MaxDepth {
				return 0, &LimitError{MaxDepth, "levels of nesting"}
			}
			if containers++; containers > MaxContainers {
				return 0, &LimitError{MaxContainers, "arrays and objects"}
			}
		}
	}
	values := commas + containers
	if values > MaxValues {
		return 0, &LimitError{MaxValues, "values"}
	}
	if colons > values {
		colons = values
	}
	return 1 + values + colons, nil
}
