// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"detsample/internal/decimal"
	"detsample/internal/jsondoc"
)

// The chat route takes " .7", "007" and "1_000" for numbers, and even "0-7" for -7.
var (
	padding     = regexp.MustCompile(`^\+?0+(-(0|[1-9][0-9]*)(\.0+)?)$`)
	wholeNumber = regexp.MustCompile(`^([+-]?[0-9]+)(\.0+)?$`)
	anyNumber   = regexp.MustCompile(`^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$`)
)

// numberIn gives the number that a string spells, or "".
func numberIn(value jsondoc.Value) string {
	text := value.Text()
	if utf8.RuneCountInString(text) > jsondoc.MaxNumberLength {
		return ""
	}
	text = padding.ReplaceAllString(strings.TrimSpace(strings.ReplaceAll(text, "_", "")), "$1")
	if !anyNumber.MatchString(text) {
		return ""
	}
	return wholeNumber.ReplaceAllString(text, "$1")
}

func readNumber(sent jsondoc.Value, name string) (number float64, set bool, err error) {
	value := sent.Get(name)
	if text := numberIn(value); text != "" {
		number, _ = strconv.ParseFloat(text, 64) // Out of range gives an infinity.
		return number, true, nil
	}
	switch {
	case value.IsTrue():
		return 1, true, nil
	case value.Kind() == jsondoc.Bool:
		return 0, true, nil
	case !value.IsNull() && value.Kind() != jsondoc.Number:
		err = fmt.Errorf("`%s` must be a number.", name)
	}
	return value.Float(), !value.IsNull(), err
}

func readInteger(sent jsondoc.Value, name string) (number float64, set bool, err error) {
	if number, set, err = readNumber(sent, name); set && err == nil && !isInteger(number) {
		err = fmt.Errorf("`%s` must be an integer.", name)
	}
	return number, set, err
}

// readSeed reads the one number that is exact beyond 2^53.
func readSeed(sent jsondoc.Value) (int64, error) {
	rounded, set, err := readInteger(sent, "seed")
	if !set || err != nil {
		return 0, err
	}
	value := sent.Get("seed")
	text := numberIn(value)
	if value.Kind() == jsondoc.Number {
		text = value.Literal()
	}
	if text != "" && !strings.ContainsAny(text, ".eE") {
		if seed, err := strconv.ParseInt(text, 10, 64); err == nil {
			return seed, nil
		}
	} else if -(1<<63) <= rounded && rounded < 1<<63 {
		return int64(rounded), nil
	}
	return 0, errors.New("seed must be a signed 64-bit integer.")
}

func isInteger(f float64) bool { return f == math.Trunc(f) && !math.IsInf(f, 0) }

func decimalToFloat(text string) (f float64, ok bool) {
	if _, ok = decimal.Parse(text); ok {
		f, _ = strconv.ParseFloat(text, 64) // Out of range gives an infinity.
	}
	return f, ok
}
