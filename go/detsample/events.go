// SPDX-License-Identifier: Apache-2.0

package detsample

import (
	"errors"
	"regexp"
	"strings"

	"detsample/internal/jsondoc"
)

// MaxEventLines is the most lines that a stream's server-sent events may have.
const MaxEventLines = 8 * MaxPositions

const done = "[DONE]"

var (
	eventsStart = regexp.MustCompile(`^[ \t\r\n\x{feff}]*(data|event|id|retry|):`)
	plainRetry  = regexp.MustCompile(`^retry: ?[0-9]{1,9}$`)
	// One JSON value cannot hold this, so a store has dropped the blank lines.
	runTogether = regexp.MustCompile(`\}[ \t]*\n[ \t]*[{\[]`)
)

type event struct{ kind, data string }

// readEvents finds the JSON text of each chunk, where a client would. isRaw says that
// the line ends are the executor's own, and not those of a store that keeps a list of lines.
func (s *survey) readEvents(text string, isRaw bool, prefix string) ([]string, error) {
	text = strings.ReplaceAll(strings.ReplaceAll(text, "\r\n", "\n"), "\r", "\n")
	if strings.Count(text, "\n") >= MaxEventLines {
		return nil, &LimitError{Limit: MaxEventLines, Unit: "lines of events"}
	}
	events := s.parseEvents(text)
	chunks := s.eventData(events, prefix)
	for i, chunk := range chunks {
		if strings.HasPrefix(chunk, done) {
			for _, later := range chunks[i:] {
				if !strings.HasPrefix(later, done) {
					s.doubtThat("The stream goes on after `[DONE]`.")
				}
			}
			return chunks[:i], nil
		}
	}
	isEnded := !isRaw || len(events) < 2 || strings.HasSuffix(text, "\n\n")
	if last := len(chunks) - 1; last >= 0 {
		if _, err := jsondoc.Parse([]byte(chunks[last])); isOverLimit(err) {
			return nil, err
		} else if err != nil {
			chunks, isEnded = chunks[:last], false
		}
	}
	if !isEnded {
		s.doubtThat("The stream's last event is not complete.")
	}
	return chunks, nil
}

func (s *survey) eventData(events []event, prefix string) (chunks []string) {
	for _, e := range events {
		if e.kind != "" && e.kind != "message" && (prefix == "" || !strings.HasPrefix(e.kind, prefix)) {
			s.doubtThat("The stream has an event of another type than `message`.")
			continue
		}
		parts := []string{e.data}
		if strings.Contains(e.data, "\n") && runTogether.MatchString(e.data) {
			if parts = strings.Split(e.data, "\n"); len(events) > 1 {
				s.doubtThat("Some events lack the blank line between them.")
			}
		}
		for _, part := range parts {
			if part == "" {
				s.doubtThat("The stream has an event with no data.")
			} else {
				chunks = append(chunks, part)
			}
		}
	}
	return chunks
}

// parseEvents follows the HTML standard, but like the openai client it also gives
// the events that have no data.
func (s *survey) parseEvents(text string) (events []event) {
	var kind string
	var data []string
	pending := false
	for _, line := range append(strings.Split(text, "\n"), "") {
		if line == "" {
			if pending {
				events = append(events, event{kind, strings.Join(data, "\n")})
			}
			kind, data, pending = "", data[:0], false
			continue
		}
		name, value, isKnown := strings.Cut(line, ":")
		value = strings.TrimPrefix(value, " ")
		switch name {
		case "": // a comment
		case "event":
			kind, pending = value, true
		case "data":
			data, pending = append(data, value), true
		case "id":
			pending = pending || !strings.Contains(value, "\x00")
		default:
			isKnown = plainRetry.MatchString(line)
			pending = pending || isKnown
		}
		// The standard says to ignore such a line, but a lenient client would not.
		if !isKnown {
			s.doubtThat("A line of the stream is not part of an event.")
		}
	}
	return events
}

func isOverLimit(err error) bool {
	var limit *LimitError
	return errors.As(err, &limit)
}
