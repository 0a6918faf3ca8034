// SPDX-License-Identifier: Apache-2.0

package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
)

// conformance runs a vector file. Any section may be left out, but one that is
// not known is an error: skipping it would pass vectors that never ran.
func conformance(input []byte, stdout io.Writer) (int, error) {
	var file vectorFile
	decoder := json.NewDecoder(bytes.NewReader(input))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&file); err != nil {
		return 0, fmt.Errorf("not a vector file: %w", err)
	}
	if _, err := decoder.Token(); err != io.EOF {
		return 0, errors.New("not a vector file: more follows the first object")
	}
	t := tally{out: stdout}
	file.run(&t)
	if t.passed+t.failed == 0 {
		return 0, errors.New("the file holds no vectors")
	}
	fmt.Fprintf(stdout, "%d passed, %d failed\n", t.passed, t.failed)
	if t.failed > 0 {
		return exitFailed, nil
	}
	return exitPassed, nil
}

type tally struct {
	out            io.Writer
	passed, failed int
}

func (t *tally) compare(section string, name, got, want any) {
	if reflect.DeepEqual(got, want) {
		t.passed++
		return
	}
	t.failed++
	fmt.Fprintf(t.out, "FAIL %s %#v\n  got  %+v\n  want %+v\n", section, name, got, want)
}
